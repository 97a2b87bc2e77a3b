"""The benchmark's method, rehearsed in simulation and on the CPU. Nothing here asserts a speed."""

import dataclasses
import importlib
import json

import pytest
import torch

import moec
from moec.benchmark import floors, report
from moec.benchmark.measure import Benchmark
from moec.benchmark.peers import Peer, select
from moec.benchmark.peers.base import Bound, Unsupported, interleaved
from moec.benchmark.result import Kernel, Rates, Result, Row, Timing, Work, append, load
from moec.benchmark.verify import Verifier
from moec.cli import main
from moec.errors import TargetError
from moec.ir.interpret import interpret
from moec.runtime.check import graph_inputs, random_inputs
from moec.tuning.worker import JobError
from tests.support import ROOT

SPEC = moec.LayerSpec(hidden=64, intermediate=32, experts=8, top_k=2)
CPU = torch.device("cpu")


def simulated(peers, spec=SPEC):
    return Benchmark("toy", moec.compile(spec, simulate=True), peers, torch.bfloat16, CPU)


def fake(name, choose=lambda logits: logits.topk(2).indices, spoil=lambda y: y, seen=None):
    """The layer in plain torch, with its logits rounded as a peer's are."""

    def bind(call):
        x = call["x"]
        logits = (x @ call["router"].T).float()
        ids = choose(logits)

        def run():
            if seen is not None:
                seen.append(x)
            g, u = torch.einsum("tknh,th->tkn", call["gate_up"][ids].float(), x.float()).chunk(2, -1)
            out = torch.einsum("tkhn,tkn->tkh", call["down"][ids].float(), torch.nn.functional.silu(g) * u)
            return spoil((out * logits.gather(1, ids).softmax(-1)[..., None]).sum(1)).to(x.dtype)

        return Bound(run, lambda: ids)

    return Peer(name, "layer", "torch", lambda setting: bind)


def raising(name, error):
    def adapt(setting):
        raise error

    return Peer(name, "layer", "", adapt)


@pytest.fixture(autouse=True)
def one_thread():
    """Beside other busy processes, torch's spinning threads make small operations a hundred times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def grid(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("bench.grid")


def test_a_bad_peer_is_a_row_and_is_never_timed():
    good, wrong = [], []
    peers = [
        fake("scaled", spoil=lambda y: 1.05 * y, seen=wrong),
        fake("last-token", spoil=lambda y: torch.cat([y[:-1], 0 * y[-1:]])),
        fake("nan", spoil=lambda y: y / 0 * 0),
        fake("misrouted", choose=lambda logits: logits.topk(3).indices[:, 1:]),
        raising("absent", ModuleNotFoundError("No module named 'absent'")),
        raising("picky", Unsupported("needs FP8")),
        raising("broken", RuntimeError("out of\nmemory")),
        fake("good", seen=good),
    ]
    result = simulated(peers).measure(5)
    assert [row.status for row in result.rows] == ["ok", *["wrong"] * 4, "missing", "unsupported", "failed", "ok"]
    assert len(wrong) == 1 < len(good)
    assert torch.equal(wrong[0], good[0])
    assert "5 tokens are misrouted" in result.rows[4].notes[0]
    assert "RuntimeError: out of memory" in report.notes([result]).text()
    assert result.rates is None and not any(row.times for row in result.rows)
    assert "µs" not in report.heading(result) + report.sides(result).text() + report.provenance(result)
    json.dumps(result.to_dict(), allow_nan=False)


def test_a_peer_may_round_its_logits_and_moec_may_not():
    graph = moec.compile(SPEC.replace(experts=128)).definition.graph()
    call = random_inputs(graph, 1000, torch.bfloat16)
    bound = fake("rounded").adapt(None)(call)
    as_peer, as_moec = (Verifier(graph, call).check(bound.run(), bound.route(), peer) for peer in (True, False))
    assert as_peer.passed
    assert as_moec.misrouted > 0


@pytest.mark.parametrize("preset", ["olmoe", "qwen1.5-moe", "deepseek-v3", "gpt-oss-20b"])
def test_transformers_runs_the_same_layer(preset):
    pytest.importorskip("transformers")
    spec = moec.LayerSpec.load(preset, weights="model").shrunk()
    result, entrants = simulated(select([]), spec).check(1, "skewed")
    assert [(it.row.side, it.row.scope) for it in entrants] == [
        ("moec", "layer"),
        *((f"transformers-{kind}", "layer") for kind in ("eager", "grouped_mm", "batched_mm")),
    ]
    assert next(row for row in result.rows if row.side == "vllm").notes == ["needs a GPU"]
    assert "transformers" in result.versions and "vllm" not in result.versions


@pytest.mark.parametrize("preset", ["gpt-oss-20b", "deepseek-v3", "kimi-k3", "llama-4-maverick"])
def test_plain_torch_runs_any_layer(preset):
    op = moec.compile(moec.LayerSpec.load(preset).shrunk(), simulate=True)
    _, row = Benchmark("toy", op, [], torch.bfloat16, CPU, with_baseline=True).check(2)[0].rows
    assert (row.side, row.status, row.dequantized) == ("torch", "ok", preset != "llama-4-maverick")


def test_plain_torch_keeps_weights_packed_where_memory_is_short(monkeypatch):
    monkeypatch.setattr("moec.benchmark.probes.free_bytes", lambda _: 1000)
    op = moec.compile(SPEC.quantized("fp8", "fp8"), simulate=True)
    _, row = Benchmark("toy", op, [], torch.bfloat16, CPU, with_baseline=True).check(2)[0].rows
    assert (row.status, row.dequantized) == ("ok", False) and "in every call" in row.notes[-1]


def test_a_very_slow_peer_gets_few_calls(monkeypatch):
    pytest.importorskip("tvm")
    slow, quick = [], []

    def seconds(self, work):
        before = len(slow)
        work()
        return 10.0 if len(slow) > before else 1e-3

    monkeypatch.setattr("moec.tuning.timing.Timer.seconds", seconds)
    monkeypatch.setattr("moec.benchmark.measure.measure_rates", lambda *_: Rates(1, 1, 0))
    peers = [fake("slow", seen=slow), fake("quick", seen=quick)]
    rows = Benchmark("toy", moec.compile(SPEC, "cpu"), peers, torch.bfloat16, CPU, 1e-3).measure(2).rows
    assert [row.times["eager"].samples for row in rows] == [5, 3, 5] and "very slow" in rows[1].notes[0]
    assert len(slow) == 4 < len(quick) and rows[1].times["eager"].median == 10


def test_experts_alone_are_set_beside_moecs_on_one_routing():
    graph = moec.compile(SPEC).definition.graph("experts")

    def bind(call):
        return Bound(lambda: interpret(graph, graph_inputs(graph, call))["y"].bfloat16())

    result, entrants = simulated([Peer("reference", "experts", "torch", lambda setting: bind)]).check(1)
    assert [(it.row.side, it.row.scope) for it in entrants[1:]] == [("reference", "experts"), ("moec", "experts")]
    assert entrants[1].calls is entrants[2].calls
    assert result.work["experts"].bytes < result.work["layer"].bytes


def test_a_rule_that_an_adapter_lacks_is_named():
    pytest.importorskip("transformers")
    result, _ = simulated(select(["transformers-eager"]), SPEC.replace(scale=2.0)).check(1)
    assert (result.rows[1].status, result.rows[1].notes) == ("unsupported", ["its adapter has no scale=2.0"])


def test_interleaving_pairs_each_gate_row_with_its_up_row():
    assert interleaved(torch.arange(6)[None]).tolist() == [[0, 3, 1, 4, 2, 5]]


def test_the_floor_counts_only_the_experts_that_are_hit():
    spec, ids = SPEC.replace(shared=16), torch.tensor([[0, 1], [1, 5], [5, 0]])
    alone, whole = (floors.count_work(spec, scope, [ids], 2) for scope in ("experts", "layer"))
    assert alone == Work(6 * 3 * 2 * 64 * 32, 2 * (3 * 3 * 64 * 32 + 2 * 3 * 64), 2 * 2 * 6 * (32 + 64), 3)
    assert whole.bytes - alone.bytes == 2 * (8 * 64 + 3 * 64 * 16)
    assert whole.flops - alone.flops == 6 * 3 * 64 * 16
    assert alone.floor(Rates(1, 1e9, 0), intermediates=True) == alone.bytes + alone.intermediates
    assert alone.floor(Rates(1e9, 1, 0)) == alone.flops


def invented(layer, tokens, own, peer):
    """A result as a GPU would give one, with times in µs."""

    def row(side, scope, **times):
        timings = {mode: Timing.of([it * 0.9e-6, it * 1e-6, it * 1.1e-6]) for mode, it in times.items()}
        return Row(side, scope, "ok", [], 1e-3, timings, 2**20, [Kernel("up", 2, 4e-6), Kernel("down", 1, 3e-6)])

    rows = [
        row("moec", "layer", graph=own, eager=50),
        row("vllm", "layer", graph=peer, eager=400),
        row("moec", "experts", graph=own - 2, eager=40),
        row("liger", "experts", eager=300),
    ]
    work = dict.fromkeys(("layer", "experts"), Work(1e6, 3e7, 1e5, 8))
    return Result(
        layer, [1, 2, 3, 4], tokens, "bfloat16", "uniform", "GPU", {}, "", "", Rates(3e12, 8e14, 1e-6), work, rows
    )


def test_ratios_compare_like_with_like():
    result = invented("layer", 1, 20, 30)
    assert [result.ratio(row) for row in result.rows] == pytest.approx([1, 1.5, 1, 7.5])
    assert report.sides(result).rows[1][3:8] == ["30.0 ±5.0%", "1.50×", "400.0 ±5.0%", "8.00×", "3.00×"]
    assert report.kernels(result, most=1).rows[1] == ["moec", "layer", "1 more", "1", "3.0"]


def test_stored_results_render_with_their_verdicts(grid, tmp_path, capsys):
    path = tmp_path / "results.jsonl"
    results = [invented("4096x192x128x8", 1, 20, 30), invented("mixtral-8x7b", 1, 13, 12)]
    for result in (dataclasses.replace(results[0], rows=[]), *results):
        append(path, result)
    assert load([path]) == results
    assert grid.main(["render", str(path), "--kernels"]) == 0
    text = capsys.readouterr().out
    assert "lead 1.5 (≥ 2: MISSED); launches 3 (≤ 3: met)" in text
    assert "less 3 launches ÷ floor 1 (≤ 1.1: met); lead 0.923 (≥ 1: MISSED)" in text
    assert "| liger | experts | down | 1 | 3.0 |" in text


def test_training_results_have_their_own_goals(grid, tmp_path, capsys):
    path, inference = tmp_path / "results.jsonl", invented("1536x256x128x8", 10, 20, 30)
    inference.rows[1].side = "transformers-grouped_mm"
    append(path, inference)
    inference.rows[0].saved_bytes = 10 * (2 * 1 + 4 * 4 * 2 + 8 * 4)
    append(path, dataclasses.replace(inference, phase="forward"))
    assert grid.main(["render", str(path)]) == 0
    text = capsys.readouterr().out
    assert text.count("lead over grouped_mm 1.5 (≥ 2: MISSED); lead over SonicMoE: not run") == 1
    assert "saved ÷ (2TH + 4TkI + ids) 1 (≤ 1: met)" in text and "1536x256x128x8, training forward" in text


def test_a_side_with_a_wrong_gradient_is_not_timed():
    steep = fake("steep", spoil=lambda y: y + 0.2 * (y - y.detach()))
    op = moec.compile(SPEC, simulate=True)
    benchmark = Benchmark("toy", op, [fake("good"), steep], torch.bfloat16, CPU, train=True)
    found = [[row.status for row in benchmark.check(13, phase=phase)[0].rows] for phase in benchmark.phases]
    assert found == [["ok", "ok", "ok"], ["ok", "ok", "wrong"]]


def test_the_grid_rehearses_and_keeps_to_its_budget(grid, tmp_path, capsys):
    path = tmp_path / "results.jsonl"
    command = ["run", str(path), "--toy", "--peers", "none", "--layers", "4096x192x128x8"]
    assert grid.main([*command, "--budget", "1e-9"]) == 0
    assert "left out 2 workloads" in capsys.readouterr().out and not path.exists()
    assert grid.main(command) == 0
    assert [(result.routing, result.own().status) for result in load([path])] == [("uniform", "ok"), ("skewed", "ok")]


@pytest.mark.parametrize(("culprit", "status", "stored"), [("liger", 0, 2), ("moec", 1, 1)])
def test_a_cuda_fault_costs_the_grid_one_side_or_one_workload(grid, tmp_path, monkeypatch, culprit, status, stored):
    def fault():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def adapt(setting):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "synchronize", fault)
        raise ValueError("a side's own error, which is not the cause")

    benchmark = simulated([dataclasses.replace(fake(culprit), adapt=adapt)])
    with pytest.raises(TargetError, match=f"^{culprit} broke the device: CUDA error") as caught:
        benchmark.check(1)
    asked = []

    def call(self, job, contest, *_, timeout):
        asked.append(contest.peers)
        if len(asked) == 1:
            raise JobError(str(caught.value))
        return invented("4096x192x128x8", 1, 15, 30)

    monkeypatch.setattr(grid.Worker, "call", call)
    monkeypatch.setattr(grid.Run, "profile", lambda self: None)
    path = tmp_path / "results.jsonl"
    assert grid.main(["run", str(path), "--toy", "--peers", "liger", "--layers", "4096x192x128x8"]) == status
    assert len(path.read_text().splitlines()) == stored and ("liger" in asked[-1]) == (culprit == "moec")


def test_the_command_times_the_cpu_target(tmp_path, capsys, monkeypatch):
    pytest.importorskip("tvm")
    pytest.importorskip("transformers")
    monkeypatch.setitem(floors._PROBES, "cpu", (2**20, 128))
    spec, plot = tmp_path / "layer.toml", tmp_path / "plot.svg"
    SPEC.save(spec)
    options = ["--target", "cpu", "--tokens", "2", "--peers", "transformers-eager", "--json", "--plot", str(plot)]
    assert main(["bench", str(spec), *options]) == 0
    (stored,) = json.loads(capsys.readouterr().out)["results"]
    assert [(row["side"], list(row["times"])) for row in stored["rows"]] == [
        ("moec", ["eager"]),
        ("torch", ["eager"]),
        ("transformers-eager", ["eager"]),
    ]
    assert all(row["times"]["eager"]["samples"] >= 5 for row in stored["rows"])
    assert stored["floor"]["layer"] > 0 and "torch" in stored["versions"]
    assert "transformers-eager" in plot.read_text()


@pytest.mark.parametrize(
    "options, cause",
    [
        (["--peers", "vlm"], "unknown peer 'vlm'"),
        (["--routing", "even"], "unknown routing"),
        (["--plot", "a.b"], "plot"),
    ],
)
def test_a_mistake_is_one_line(options, cause, capsys):
    assert main(["bench", "olmoe", "--target", "h100", *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.gpu
def test_a_gpu_gives_graph_times_memory_and_kernels():
    spec = moec.LayerSpec(hidden=512, intermediate=256, experts=16, top_k=2)
    benchmark = Benchmark(
        "toy", moec.compile(spec), select(["transformers"]), torch.bfloat16, torch.device("cuda"), 0.1
    )
    result = benchmark.measure(2)
    benchmark.profile(result)
    own, eager = result.rows[:2]
    assert set(own.times) == {"graph", "eager"} and set(eager.times) == {"eager"}
    assert own.peak_bytes > 0 and 0 < own.launches < eager.launches
