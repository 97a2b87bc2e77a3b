"""`bench.cells`, on made-up times."""

import csv

import pytest

from bench import cells

TIMES = """gpu,weights,hidden,intermediate,experts,top_k,tokens,engine,kernel,us,floor_us
h100,bf16,2048,768,128,8,1,slow,triton,900,25
h100,bf16,2048,768,128,8,1,fast,triton,400,25
h200,mxfp4,2880,360,128,4,64,only,other,10,49
"""


def test_each_cell_stands_beside_its_fastest_engine(tmp_path, capsys):
    (tmp_path / "times.csv").write_text(TIMES)
    cells.main(["compare", str(tmp_path / "times.csv"), str(tmp_path / "out")])
    with (tmp_path / "out" / "cells.csv").open(encoding="utf-8") as file:
        ahead, behind = csv.DictReader(file)
    assert (ahead["peer"], ahead["family"], behind["peer"], behind["family"]) == ("fast", "decode", "only", "stream")
    for row in ahead, behind:
        assert float(row["moec_us"]) > float(row["floor_us"])
        assert float(row["ratio"]) == pytest.approx(float(row["peer_us"]) / float(row["moec_us"]), abs=0.03)
    assert (tmp_path / "out" / "cells.png").read_bytes().startswith(b"\x89PNG")
    shown = capsys.readouterr().out
    assert "predicted" in shown and shown.index("only") < shown.index("fast ")


def test_measured_times_stand_in_place_of_predictions(tmp_path, capsys):
    (tmp_path / "times.csv").write_text(TIMES)
    (tmp_path / "own.csv").write_text(",".join(cells.OWN_COLUMNS) + "\nh100,bf16,2048,768,128,8,1,50,decode,2\n")
    cells.main(["compare", str(tmp_path / "times.csv"), str(tmp_path / "out"), "--own", str(tmp_path / "own.csv")])
    with (tmp_path / "out" / "cells.csv").open(encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    assert (row["moec_us"], row["ratio"], row["launches"]) == ("50.0", "8.00", "2")
    assert "measured" in capsys.readouterr().out
