"""The command line."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from moec.backends.cuda.libcuda import driver_release
from moec.cli import common, main
from moec.ir.parse import parse_graph
from moec.ir.schedule import FAMILIES
from moec.runtime.compiled import CompiledLayer
from moec.spec.presets import PRESETS
from moec.version import VERSION
from tests.support import ROOT, SUPPORT
from tests.support.machines import slow

LATENT = SUPPORT / "latent.mlir"
SMALL = "hidden = 64\nintermediate = 32\nexperts = 6\ntop_k = 2\n"
COMPILE = ("compile", "small.toml", "--target", "h100", "--tokens")


@pytest.fixture
def moec(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder that holds small.toml, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    Path("small.toml").write_text(SMALL)

    def run(*arguments):
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def imports_of(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "moec", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_help_imports_nothing_slow():
    found = imports_of("--help")
    assert "typer" in found and not found & {"torch", "triton", "tvm", "numpy", "moec.spec", "moec.ir"}


@slow
def test_compiling_for_a_named_gpu_needs_no_torch():
    found = imports_of("compile", "deepseek-v3", "--target", "h200", "--tokens", 1)
    assert "moec.pipeline" in found and "torch" not in found


@pytest.mark.skipif(driver_release() is not None, reason="a machine with a CUDA driver has to ask torch for its GPU")
def test_nor_does_finding_that_there_is_no_gpu():
    assert "torch" not in imports_of("compile", "mixtral-8x7b", "--tokens", 1)


def test_no_arguments_lists_the_commands(moec):
    status, out, _ = moec()
    assert status == 0 and "compile" in out and "check" in out


def test_compile_reports_each_kernel(moec, no_gpu):
    status, out, _ = moec("compile", "small.toml", "--tokens", 13, "--json")
    result = json.loads(out)
    assert (status, result["target"], result["bucket"]) == (0, "h100", 16)
    assert result["schedule"]["family"] in FAMILIES and result["schedule"]["origin"] == "cost model"

    status, out, _ = moec(*COMPILE, 13)
    assert status == 0 and f"{result['schedule']['family']} schedule (cost model)" in out
    assert "top-2 of 6 experts, hidden 64, width 32" in out and "registers" not in out
    assert result["weight_bytes"] == 2 * (6 * 64 + 6 * 3 * 64 * 32) and "74.5 kB" in out
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line.strip()}
    counts = [line.split() for line in moec(*COMPILE, 13, "--verbose")[1].splitlines()]
    for kernel in result["kernels"]:
        name = kernel["name"].removeprefix("moec_")
        assert rows[name][-3:] == [f"{kernel['predicted_us']:.1f}", f"{kernel['floor_us']:.1f}", "latency"]
        shown = ("backend", "blocks", "warps", "registers", "shared", "stack")
        assert [name, *(str(kernel[key]) for key in shown)] in counts
        assert {"spills", "matrix_instructions", "tma_loads", "pipelined"} <= set(kernel)


def test_compile_reports_every_token_count_within_100_columns(moec):
    command = "compile", "deepseek-v3", "--target", "h100", "--tokens", 4, "--tokens", 1, "--tokens", 4
    result, (_, out, _) = json.loads(moec(*command, "--json")[1]), moec(*command, "--verbose")
    one, four = result["calls"]
    assert (one["tokens"], four["tokens"]) == (1, 4) and four.items() <= result.items()
    assert "\n1 token: " in out and "\n4 tokens: " in out and max(map(len, out.splitlines())) <= 100
    assert one["floor_us"] == pytest.approx(9 * 3 * 7168 * 2048 / 3e6, rel=0.02)  # eight experts and the shared one
    assert one["kernels"][-1]["bound"] == "memory" and 0 < one["scratch_bytes"] < four["scratch_bytes"]


def test_a_spill_is_a_warning(moec, monkeypatch):
    assert "warning" not in moec(*COMPILE, 1)[1]
    monkeypatch.setattr("moec.backends.cuda.audit.SPILL_FREE_STACK", -1)
    assert "warning: moec_gather_gemm spills registers" in moec(*COMPILE, 1)[1]


def test_version(moec):
    assert moec("--version") == (0, f"moec {VERSION}\n", "")


def test_presets(moec):
    specs, lines = json.loads(moec("presets", "--json")[1])["presets"], moec("presets")[1].splitlines()
    assert set(specs) == set(PRESETS) and specs["olmoe"]["experts"] == 64
    assert ["gpt-oss-20b", "2880", "2880", "32", "4", "-", "-", "softmax", "mxfp4"] in [line.split() for line in lines]


@pytest.mark.parametrize("command", ["bench", "tune"])
def test_progress_begins_before_torch_is_loaded(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "moec", command, "no-such-model"]
    errors = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True).stderr
    assert "s  loading torch\n" in errors and "torch._C" not in errors


def test_bench_has_a_baseline_and_one_line_of_absent_peers(moec, no_gpu):
    status, out, err = moec("bench", "small.toml", "--target", "h100", "--tokens", 2, "--peers", "vllm,liger")
    sides = [line.split()[0] for line in out.splitlines() if " layer " in line]
    assert (status, sides) == (0, ["moec", "torch"]) and out.endswith("\nNot run: vllm, liger (no GPU)\n")
    assert "[1/1] 2 tokens, uniform, inference: checking torch" in err


@slow
def test_tune_ends_with_before_and_after(moec, monkeypatch, tmp_path):
    pytest.importorskip("tvm")
    monkeypatch.setenv("MOEC_SCHEDULE_DIR", str(tmp_path / "tuned"))
    status, out, err = moec("tune", "small.toml", "--target", "cpu", "--tokens", 1, "--budget", 5)
    (row,) = [line.split() for line in out.splitlines() if line.split()[:1] == ["1"]]
    before, after, gain = (float(cell.strip("×").replace(",", "")) for cell in row[-3:])
    assert status == 0 and gain == pytest.approx(before / after, rel=0.03) and f"{gain:.2f}× as fast" in out
    assert "building the first candidates" in err


def test_a_graph_compiles_and_prints_its_levels(moec):
    status, out, _ = moec("compile", LATENT, "--target", "h100", "--tokens", 1, "--print-ir", "--json")
    levels = json.loads(out)["ir"]
    assert status == 0 and list(levels) == ["graph", "kernel", "tile"]
    assert "narrow" in parse_graph(levels["graph"]).inputs
    assert levels["tile"] in moec("compile", LATENT, "--target", "h100", "--tokens", 1, "--print-ir")[1]


def test_out_holds_one_runs_files_beside_the_users(moec):
    folder = Path("new/[red]kernels")
    assert moec(*COMPILE, 13, "--min-tokens", 13, "--out", folder)[1].endswith(f"files to {folder}\n")
    (folder / "mine.py").write_text("mine")
    result = json.loads(moec(*COMPILE, 1, "--out", folder, "--json")[1])
    assert {str(path) for path in folder.glob("[!.]*")} == {*result["files"], str(folder / "mine.py")}
    cubins = [path.read_bytes() for path in folder.glob("*.cubin")]
    assert len(cubins) == len(result["kernels"]) and all(cubin.startswith(b"\x7fELF") for cubin in cubins)
    assert (folder / "mine.py").read_text() == "mine"


@pytest.mark.parametrize(
    ("tokens", "forget", "message"), [(13, False, "has changed"), (1, True, "not written by moec")]
)
def test_out_never_destroys_a_users_file(moec, tokens, forget, message):
    moec(*COMPILE, 1, "--out", "out")
    max(Path("out").glob("*.py")).write_text("my edits")
    if forget:
        next(Path("out").glob(".*")).unlink()
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    status, _, err = moec(*COMPILE, tokens, "--min-tokens", tokens, "--out", "out")
    assert status == 1 and message in err
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["frobnicate"], "frobnicate"),
        (["compile"], "SPEC"),
        (["compile", "small.toml", "--fast"], "--fast"),
        (["compile", "small.toml", "--tokens", "0"], "--tokens"),
        (["check", "small.toml", "--tokens", "many"], "--tokens"),
        (["compile", "deepseek-v33"], "deepseek-v3"),
        (["compile", "[bold]x[red]"], "[bold]x[red]"),
        (["check", "two\nlines\x1b.mlir"], r"two lines\x1b.mlir: cannot read"),
        (["compile", "deepseek-v3", "--layer", "999"], "999"),
        (["compile", "small.toml", "--target", "v100"], "unknown target 'v100'"),
        (["check", "small.toml", "--target", "v100"], "unknown target 'v100'"),
        (["compile", "small.toml", "--backend", "cutlass"], "no back end 'cutlass'"),
        (["compile", "small.toml", "--dtype", "fp8"], "unknown dtype 'fp8'"),
        ([*COMPILE, "1", "--out", "small.toml"], "is not a folder"),
        ([*COMPILE, "1", "--out", "small.toml/below"], "Not a directory"),
        ([*COMPILE, "1", "--entry", "experts"], "need --out"),
        ([*COMPILE, "1", "--out", "out", "--entry", "expert"], "unknown entry point 'expert'"),
        ([*COMPILE, "1", "--out", "out", "--min-tokens", "2"], "is above the greatest"),
        (["compile", "broken.mlir"], "broken.mlir: line 2: "),
        (["check", "renamed.mlir"], "input must be %x"),
        (["compile", "binary.mlir"], "not UTF-8"),
        (["compile", LATENT, "--layer", "1"], "takes no --layer"),
        (["check", "large.mlir", "--target", "h100"], "too large to simulate"),
        (["check", "small.toml", "--target", "h100", "--tokens", "1000000"], "takes at most"),
    ],
)
def test_a_mistake_is_one_line(moec, no_gpu, arguments, message):
    Path("broken.mlir").write_text("graph(\n%x tensor")
    Path("renamed.mlir").write_text(LATENT.read_text().replace("%x", "%tokens"))
    Path("binary.mlir").write_bytes(b"\xff\xfe\x00")
    Path("large.mlir").write_text(LATENT.read_text().replace("inner:48", "inner:48000"))
    status, out, err = moec(*arguments)
    assert status != 0 and not out
    assert err.startswith("moec: ") and err.count("\n") == 1 and message in err


def test_an_interrupt_is_quiet(moec, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(common, "load_layer", interrupt)
    status, out, err = moec("check", "small.toml")
    assert (status, out, err.strip()) == (130, "", "")


def test_check(moec, machine, monkeypatch):
    if machine.simulate:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, _ = moec("check", "small.toml", "--target", machine.target, "--json")
    result = json.loads(out)
    assert (status, result["passed"], result["simulated"], result["shrunk"]) == (0, True, machine.simulate, None)
    assert all(0 < call["error"] < 1e-2 for call in result["calls"])
    assert len({call["family"] for call in result["calls"]}) >= 2


def test_check_says_when_it_shrinks(moec, no_gpu):
    status, out, _ = moec("check", "deepseek-v3", "--target", "h100", "--tokens", 9, "--dtype", "float32")
    assert status == 0 and "simulated" in out and "shrunk" in out and "hidden 128" in out


@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_check_fails_on_a_mismatch(moec, no_gpu, monkeypatch, factor):
    run = CompiledLayer._run

    def spoilt(self, entry, given):
        return [y * factor if entry == "forward" else y for y in run(self, entry, given)]

    monkeypatch.setattr(CompiledLayer, "_run", spoilt)
    status, out, err = moec("check", "small.toml", "--target", "h100", "--tokens", 3, "--tokens", 9, "--json")
    assert status == 1 and "do not match the reference at 3, 9 tokens" in err
    assert json.loads(out, parse_constant=pytest.fail)["passed"] is False
