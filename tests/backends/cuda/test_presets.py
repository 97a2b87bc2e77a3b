"""Every preset, at full size, built for sm_90a and audited. Nothing here runs a kernel."""

import math
from functools import cache
from itertools import product

import pytest

from moec.ir.dtype import BF16
from moec.ir.expr import walk
from moec.ir.kernel import Axis, Load, Reduce
from moec.ir.target import load_target
from moec.passes.tile.tile import block_size
from moec.runtime.definition import Definition
from moec.runtime.entry import full_backward
from moec.runtime.layout import usual_layouts
from moec.spec import PRESETS, LayerSpec
from tests.support.machines import EVERYTHING, slow

TARGETS = ("h100", "h200")
SPECS = {name: LayerSpec.load(name, weights="model") for name in PRESETS}
SPECS["deepseek-v4-hash"] = LayerSpec.load("deepseek-v4-flash", 0, weights="model")
FINE_GRAINED = [name for name, spec in SPECS.items() if spec.experts >= 32 and not spec.latent]
EXPERT_WEIGHTS = {"gate_up", "down", "shared_gate_up", "shared_down"}
BUSY_SMS = 120
COUNTS = (1, 64, 4096, 32768)


@cache
def built(name, target, tokens, phase=""):
    """The schedule, the fused kernels by name, and what each binary shows."""
    definition, levels = Definition(SPECS[name]), {}
    entry = {"": "forward", "save": "forward:save"}.get(phase) or full_backward(definition.graph(), BF16)
    layouts = usual_layouts(definition.graph(entry), BF16)
    plan = definition.plan(entry, layouts, load_target(target), tokens, observe=levels.__setitem__)
    reports = {report.name.removeprefix("moec_"): report for report in plan.executable.report(tokens)}
    return plan.schedule, {kernel.name: kernel for kernel in levels["pack_launches"].kernels}, reports


def audit(name, target, tokens, phase=""):
    schedule, _, reports = built(name, target, tokens, phase)
    where = f"{target}, {tokens} tokens, {phase}"
    assert [kernel for kernel, report in reports.items() if report.facts["spills"]] == [], where
    products = ("gather_gemm", "grouped_gemm", "outer") if phase == "backward" else ("gather_gemm", "grouped_gemm")
    for stage in products if tokens >= 64 else ():
        facts = reports[stage].facts
        assert all(text.startswith("HGMMA") for text in facts["matrix_instructions"]), (where, stage)
        assert facts["matrix_instructions"] and facts["tma_loads"] and facts["pipelined"], (where, stage)
        if stage != "outer":
            first = "gate_up" if SPECS[name].gated else "up"
            weight = first if (stage == "gather_gemm") != (phase == "backward") else "down"
            assert f" {weight}_map.load(" in reports[stage].files[".py"].decode(), (where, stage)
    if tokens == 32768:
        for stage in products:
            halves = 2 if stage == "gather_gemm" and phase != "backward" and SPECS[name].gated else 1
            assert min(schedule.of_kind(stage).rows, schedule.of_kind(stage).cols * halves) >= 128, (where, stage)
        idle = [kernel for kernel, report in reports.items() if report.blocks < BUSY_SMS and "sum" not in kernel]
        assert idle == [], where
    return reports


SAMPLE = [
    ("deepseek-v3", "h100", 1),
    ("nemotron-3-super", "h100", 1),
    ("gpt-oss-120b", "h200", 64),
    ("qwen3-30b-a3b", "h100", 32768),
]


@pytest.mark.parametrize(("name", "target", "tokens"), list(product(SPECS, TARGETS, COUNTS)) if EVERYTHING else SAMPLE)
def test_a_preset_builds_well(name, target, tokens):
    # A latent layer's dense products take three launches of their own.
    assert len(audit(name, target, tokens)) <= (9 if SPECS[name].latent else 6)


@slow
@pytest.mark.parametrize("name", SPECS if EVERYTHING else ["qwen1.5-moe"])
def test_a_preset_builds_well_for_training(name):
    for target in TARGETS if EVERYTHING else TARGETS[:1]:
        for tokens in COUNTS if EVERYTHING else (4096,):
            if EVERYTHING:  # saving adds one store to the forward kernels
                audit(name, target, tokens, "save")
            audit(name, target, tokens, "backward")


def weight_loads(kernel, tiling):
    """For each nest: its blocks, and the bytes of expert weights that they load in all, and each has in flight."""
    for nest in kernel.nests:
        nodes = list(walk(*nest.exprs()))
        axes = [item.axis for item in nest.ranges]
        blocks = {axis: -(-axis.limit // block_size(axis, tiling)) for axis in axes}
        total = in_flight = 0
        for load in (node for node in nodes if isinstance(node, Load) and node.buffer.name in EXPERT_WEIGHTS):
            used = [axis for axis in load.free if isinstance(axis, Axis)]
            repeats = math.prod(count for axis, count in blocks.items() if axis not in used)
            total += 2 * repeats * math.prod(axis.limit for axis in used)
            (depth,) = {n.var for n in nodes if isinstance(n, Reduce) and n.var in used and n.var.role == "depth"}
            ahead = max(tiling.unroll, tiling.stages - 1)
            sizes = [min(block_size(axis, tiling) * (ahead if axis is depth else 1), axis.limit) for axis in used]
            in_flight = max(in_flight, 2 * math.prod(sizes) * (2 if "gate_up" in load.buffer.name else 1))
        yield math.prod(blocks.values()), total, in_flight


@pytest.mark.parametrize("name", FINE_GRAINED if EVERYTHING else ["deepseek-v3", "qwen3-30b-a3b"])
def test_decode_takes_three_launches_and_reads_each_weight_once(name):
    spec = SPECS[name]
    for target in TARGETS if EVERYTHING else TARGETS[:1]:
        for tokens in (1, 2, 4) if EVERYTHING else (1,) if spec.shared else (1, 4):
            schedule, kernels, reports = built(name, target, tokens)
            where = f"{target}, {tokens} tokens"
            assert len(reports) <= 3, where
            assert not any(report.facts["spills"] for report in reports.values()), where
            loaded = 0
            for stage in ("gather_gemm", "grouped_gemm"):
                facts, tiling = reports[stage].facts, schedule.of_kind(stage)
                assert reports[stage].blocks >= BUSY_SMS, (where, stage)
                nests = list(weight_loads(kernels[stage], tiling))
                resident = min(
                    65536 // (32 * facts["warps"] * -(-facts["registers"] // 8) * 8),
                    232448 // (facts["shared"] + 1024),
                    64 // facts["warps"],
                    tiling.resident or 32,
                )
                blocks, total, in_flight = max(nests, key=lambda nest: nest[1])
                on_each = in_flight * min(resident, sum(nest[0] for nest in nests) / 132)
                assert on_each >= 32768 or (in_flight * blocks >= total and blocks <= resident * 132), (where, stage)
                loaded += sum(nest[1] for nest in nests)
            needed = 2 * 3 * spec.hidden * (tokens * spec.top_k * spec.intermediate + spec.shared)
            assert needed <= loaded <= 1.05 * needed, where


def test_the_cost_model_tells_the_targets_apart():
    from moec.scheduling.gpu_space import outlines

    pairs = (
        [
            outlines(Definition(spec).work(BF16, load_target(target)), load_target(target), 1 << n)[0]
            for target in TARGETS
        ]
        for n in reversed(range(14))
        for spec in list(SPECS.values())[:6]
    )
    assert any(h100 != h200 for h100, h200 in pairs)
