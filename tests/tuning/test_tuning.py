"""The schedule store, the tuner and warmup."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import moec
from moec.errors import InputError
from moec.ir.dtype import BF16
from moec.ir.schedule import TritonTiling
from moec.ir.target import data_folder, load_target
from moec.runtime import call
from moec.runtime.check import random_inputs
from moec.runtime.definition import Definition
from moec.runtime.entry import full_backward
from moec.scheduling import choose as choosing
from moec.scheduling import cpu, gpu_space, store
from moec.tuning import candidates, search, tune, worker
from moec.tuning.workload import Workload
from tests.support import SUPPORT, layers
from tests.support.machines import SMALL, assert_exact, slow
from tests.support.planted_worker import PLANTED

H100, LAYER, COMBINE = load_target("h100"), Definition(SMALL), "combine-64"
WORK, KEY = LAYER.work(BF16, H100), LAYER.record_key(BF16, H100)

# A record as the first release wrote it. Later releases must keep reading this.
VERSION_1 = """{"version": 1, "device": "NVIDIA H100 80GB HBM3", "toolchain": "triton 3.6", "kernel_version": 1,
 "layer": "h64-i32x2-e6-k2-c6-s0-bf16", "buckets": {"16": {"us": 12.5, "routing": "uniform", "date": "2027-01-02",
 "torch": "2.11.0", "family": "stream", "chunk": 16, "fuse_logits": false, "dependent": true, "kernels": {
 "logits": {"rows": 16, "cols": 16, "depth": 64, "split": 2, "done_by_us": 3.0, "tried": 4}, "select": {"rows": 4},
 "count": {"cols": 16, "depth": 16}, "scan": {}, "scatter": {"rows": 16, "cols": 16, "depth": 16, "unroll": 2},
 "up": {"rows": 16, "cols": 64, "depth": 64, "stages": 4, "swap": true, "resident": 1, "flatten": true, "group": 8},
 "down": {"rows": 16, "cols": 64, "depth": 32, "slices": 2, "box_store": true},
 "combine": {"cols": 64, "warps": 1}}}}}"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEC_SCHEDULE_DIR", str(tmp_path / "mine"))
    yield tmp_path / "mine"
    call.forget()


def record(chunk=16):
    return store.Record(
        replace(gpu_space.outlines(WORK, H100, 16)[0], chunk=chunk), 1e-5, "uniform", "2027-01-02", "2.11"
    )


def test_own_records_win_over_shipped_ones_which_win_over_the_model(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(choosing, "data_folder", lambda name: tmp_path / name)
    assert LAYER.best_schedule(BF16, H100, 16)[1] == "cost model"
    for place, chunk, origin in ((tmp_path / "schedules", 4, "shipped record"), (folder, 8, "your record")):
        store.write(place, KEY, 16, record(chunk))
        schedule, said = LAYER.best_schedule(BF16, H100, 16)
        assert schedule == record(chunk).schedule and said.startswith(origin)
    assert LAYER.best_schedule(BF16, H100, 32)[1] == "cost model"


@pytest.mark.parametrize("other", [{"device": "NVIDIA H100 PCIe"}, {"toolchain": "triton 2.0"}, {"kernel_version": 0}])
def test_a_record_from_elsewhere_is_not_taken_as_measured(folder, other):
    path = store.write(folder, replace(KEY, **other), 16, record())
    assert LAYER.best_schedule(BF16, H100, 16)[1] == "cost model"
    path.rename(KEY.file(folder))
    with pytest.warns(UserWarning, match=next(iter(other))):
        assert LAYER.best_schedule(BF16, H100, 16)[1] == "cost model"


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_version_1_opens_and_runs(folder, saved):
    key = replace(KEY, toolchain="triton 3.6", kernel_version=1)
    folder.mkdir()
    key.version1_file(folder).write_bytes(saved(VERSION_1))
    found = store.read(folder, key)[16]
    assert (found.seconds, found.tried, found.schedule.tilings["router"].split) == (12.5e-6, {"router": 4}, 2)
    assert (found.schedule.height, found.schedule.tilings["grouped_gemm"].slices) == (16, 2)
    op = moec.compile(SMALL, simulate=True, schedule=found.schedule)
    assert_exact(op, random_inputs(op.definition.graph(), 13, torch.bfloat16))


def test_version_1_serves_calls_and_outlives_new_records(folder):
    folder.mkdir()
    text = VERSION_1.replace("triton 3.6", KEY.toolchain)
    KEY.version1_file(folder).write_text(text)
    store.write(folder, KEY, 32, record())
    schedule, origin = LAYER.best_schedule(BF16, H100, 16)
    assert origin.startswith("your record") and schedule.dependent and schedule.of_kind("gather_gemm").group == 8
    assert KEY.version1_file(folder).read_text() == text


def test_version_1_of_a_graph_that_now_runs_other_kernels_is_named_as_stale(folder):
    definition = Definition(layers.layer("lora"))
    path = definition.record_key(BF16, H100).version1_file(folder)
    folder.mkdir()
    path.write_text(VERSION_1)
    assert definition.best_schedule(BF16, H100, 16)[1].startswith(f"cost model; {path} is stale")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 2', '"version": 3', "version is 3"),
        ('"chunk": 16', '"chunk": "16"', "`chunk` is '16'"),
        ('"family"', '"famly"', "'family' is missing"),
        ('"rows": 16', '"rows": 24', "power of two"),
        ('"rows": 16', '"row": 16', "'row'"),
        ('"rows": 16', '"Rows": 16', "did you mean 'rows'"),
        ('"16": {', '"20": {', "'20' is no power of two"),
        ('"us": ', '"us": NaN, "was": ', "in bucket 16, us must be finite"),
        ("}\n}", "", "line"),
    ],
)
def test_a_damaged_file_is_named_and_never_overwritten(folder, old, new, cause):
    path = store.write(folder, KEY, 16, record())
    path.write_text(damaged := path.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause) as error:
        store.write(folder, KEY, 32, record())
    assert str(path) in str(error.value) and path.read_text() == damaged


def test_writers_at_once_lose_no_bucket(folder):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: store.write(folder, KEY, 1 << n, record()), range(8)))
    assert sorted(store.read(folder, KEY)) == [1 << n for n in range(8)]


def test_shipped_records_open():
    for path in data_folder("schedules").glob("*.json"):
        content = json.loads(path.read_text())
        key = store.Key(*(content[name] for name in KEY.fields))
        assert key.file(path.parent) == path and store.read(path.parent, key)


def only_combines(monkeypatch, rows):
    """Shrink the search space to one outline, and these tilings of the combine."""
    base = next(one for one in gpu_space.outlines(WORK, H100, 16) if one.family == "stream").with_tiling(
        "combine", rows=1
    )
    model = SimpleNamespace(
        outlines=lambda *_: [base],
        tilings=lambda problem, *_: [TritonTiling(n, 64, warps=1) for n in rows] if problem.kind == "combine" else [],
    )
    monkeypatch.setattr(search, "model_of", lambda target: model)


def test_a_wrong_crashing_or_hanging_candidate_costs_only_itself(folder, monkeypatch):
    only_combines(monkeypatch, [*PLANTED.values(), 16])
    monkeypatch.setattr(worker, "COMMAND", [sys.executable, str(SUPPORT / "planted_worker.py")])
    monkeypatch.setattr(search, "RUN_TIMEOUT", 12)
    (found,) = moec.tune(moec.compile(SMALL, backend="triton", simulate=True), 16, budget=600)
    assert sorted(reason.split()[0] for reason in found.dropped) == ["crashed:", "hung", "wrong:"]
    assert found.record.tried[COMBINE] == 4 and found.record.schedule.tilings[COMBINE].rows in (1, 16)
    assert LAYER.best_schedule(BF16, H100, 16)[1] == "cost model"  # a simulation measures nothing


def test_an_interrupted_search_keeps_its_results_and_resumes(folder, monkeypatch):
    only_combines(monkeypatch, [2])
    op = moec.compile(SMALL, backend="triton", simulate=True)

    def interrupt(tokens, stored):
        if stored.tried:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        moec.tune(op, 16, budget=600, progress=interrupt)
    only_combines(monkeypatch, [2, 4])
    (found,) = moec.tune(op, 16, budget=600)
    assert found.record.tried[COMBINE] == 2
    assert found.timed <= 3  # the stored schedule, the one new tiling, and the two together


@pytest.mark.parametrize(("budget", "tried"), [(100, 1), (1e-6, None)])
def test_start_up_costs_a_bucket_nothing_and_a_search_that_tried_nothing_stores_nothing(monkeypatch, budget, tried):
    only_combines(monkeypatch, [2])
    clock = SimpleNamespace(now=0.0)

    def call(self, job, *args, timeout):
        """The worker that times takes 1,000 s to start, and a second for each later job."""
        if job is candidates.build:
            return candidates.Candidate(args[0], (), (tuple(one for one in WORK.sorted if one.key == COMBINE),), b"")
        clock.now += 1 if clock.now else 1000
        return [1.0] * len(args[1]) if job is search.measure.race else 1.0

    monkeypatch.setattr(worker.Worker, "call", call)
    for module in (search, tune):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    (found,) = moec.tune(moec.compile(SMALL, backend="triton", simulate=True), 16, budget=budget)
    assert (found.record and found.record.tried[COMBINE]) == tried
    assert found.file.exists() == bool(tried)


@slow
def test_the_tuner_checks_and_times_a_kernel_from_each_back_end(monkeypatch):
    pytest.importorskip("tvm")
    only_combines(monkeypatch, [2])
    admitted, ask = [], search.Search._ask

    def rigged(self, job, *args):
        """As if TVM's combine were twice as fast."""
        found = ask(self, job, *args)
        if job is search.measure.admit:
            admitted.append(args[0].schedule.tilings[COMBINE].backend == "tvm")
            return 1.0
        return [1 / (1 + (one.schedule.tilings[COMBINE].backend == "tvm")) for one, _ in args[0]] if found else found

    monkeypatch.setattr(search.Search, "_ask", rigged)
    (found,) = moec.tune(moec.compile(SMALL, simulate=True), 16, budget=600)
    assert admitted[:3] == [False, False, True] and not found.dropped
    assert [key for key, tiling in found.record.schedule.tilings.items() if tiling.backend == "tvm"] == [COMBINE]
    assert json.loads(found.file.read_text())["buckets"]["16"]["kernels"][COMBINE]["backend"] == "tvm"


@pytest.mark.parametrize("backward", [False, pytest.param(True, marks=slow)])
def test_a_tuned_schedule_serves_later_calls(folder, monkeypatch, backward):
    outlines = cpu.outlines
    monkeypatch.setattr(cpu, "outlines", lambda *job: outlines(*job)[:2])  # each one is seconds of building
    op = moec.compile(SMALL, "cpu")
    tensors = random_inputs(op.definition.graph(), 3, torch.bfloat16)
    kind = call.kind_of(*op.arguments("forward", tensors))
    op(**tensors)
    assert not folder.exists()  # a call never tunes

    def stop(tokens, stored):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        moec.tune(op, 3, budget=600, routing="skewed", backward=backward, progress=stop)
    entry = full_backward(LAYER.graph(), BF16) if backward else "forward"
    assert LAYER.best_schedule(BF16, kind.target, 4, entry)[1].startswith("your record")
    assert call.cached_plan(kind, 4).origin.startswith("cost model" if backward else "your record")
    assert_exact(op, tensors)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": 0}, "budget"),
        ({"tokens": [0]}, "token counts"),
        ({"routing": "lumpy"}, "lumpy"),
        ({"routing": torch.full((4, 2), 6)}, "outside 0 to 5"),
        ({"dtype": torch.float64}, "float64"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(InputError, match=cause):
        moec.tune(moec.compile(SMALL, simulate=True), **options)


def test_workloads_route_as_asked():
    op = moec.compile(moec.LayerSpec(hidden=512, intermediate=16, experts=32, top_k=4), simulate=True)

    def chosen(routing):
        tensors = Workload(op, 2048, torch.float32, "cpu", routing).calls[0]
        return (tensors["x"] @ tensors["router"].T).topk(4).indices

    busiest = {routing: chosen(routing).flatten().bincount().max() / 256 for routing in ("uniform", "skewed")}
    assert busiest["uniform"] < 1.4 and 2.2 < busiest["skewed"] < 3.6
    assert (chosen(torch.tensor([[3, 9, 20, 31]])).sort().values == torch.tensor([3, 9, 20, 31])).all()


@pytest.mark.parametrize("as_module", [False, True])
def test_no_count_in_a_warmed_range_compiles(machine, monkeypatch, as_module):
    layer = machine.module(SMALL)
    weights = dict(layer.named_parameters())
    call.forget()
    assert moec.warmup(layer if as_module else layer.op, 3, device=machine.device) == 3
    monkeypatch.setattr(Definition, "plan", lambda *_: pytest.fail("a plan was made"))
    monkeypatch.setattr("moec.backends.cuda.build._compile", lambda *_: pytest.fail("a kernel was built"))
    with torch.no_grad():
        for tokens in range(1, 5):
            x = torch.randn(1, tokens, SMALL.hidden, dtype=torch.bfloat16, device=machine.device)
            assert (layer(x) if as_module else layer.op(x, **weights)).isfinite().all()


def test_dependent_launch_and_tvms_products_are_raced_first_and_together(monkeypatch):
    pytest.importorskip("tvm")

    def seconds(candidate):
        schedule = candidate.schedule
        return 4.0 - schedule.dependent - 2 * (schedule.of_kind("grouped_gemm").backend == "tvm")

    def call(self, job, *args, timeout):
        if job is candidates.build:
            return candidates.Candidate(args[0], (), (), b"")
        if job is search.measure.race:
            return [seconds(one) for one, _ in args[1]]
        return seconds(args[1]) if job is search.measure.admit else None

    monkeypatch.setattr(worker.Worker, "call", call)
    (found,) = moec.tune(moec.compile(moec.LayerSpec(2048, 768, 128, 8), simulate=True), 4096, budget=600)
    assert found.record.seconds == 1.0
