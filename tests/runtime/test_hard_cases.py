"""Kinds of fault that users have reported against other MoE kernels. Most run in each family, on each machine."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

from moec import LayerSpec
from moec.errors import InputError
from moec.ir.dtype import BF16, I64
from moec.ir.expr import Const, is_call, walk
from moec.ir.target import load_target
from moec.ir.tile import Pointer, exprs
from moec.runtime.call import cached_plan
from moec.runtime.definition import Definition
from moec.runtime.layout import usual_layouts
from moec.scheduling.buckets import MAX_TOKENS
from tests.support.machines import SMALL, TOKENS, assert_close, assert_exact, offset, only

GROUPED = SMALL.replace(score="sigmoid", selection_bias=True, groups=(2, 1))
WIDE = LayerSpec(hidden=4224, intermediate=64, experts=8, top_k=8)  # at MAX_TOKENS, its rows pass 2**31 elements


def prepared(machine, family, spec=SMALL, entry="forward", dtype=torch.bfloat16):
    op = machine.compile(spec, family, dtype)
    return op, machine.inputs(op, TOKENS[family], dtype, entry)


def set_logits(tensors, *logits):
    """Give every token these logits. Further lists add to the first, so that a sum need not be a bfloat16."""
    tensors["x"][:, : len(logits)] = 1
    tensors["router"].zero_()[:, : len(logits)] = torch.tensor(logits).T


def chosen(op, tensors):
    """The distinct rows of ids."""
    return {tuple(row) for row in op.route(**only(tensors, op, "route"))[0].tolist()}


@pytest.mark.parametrize("leading", [(0,), (3, 0)])
def test_no_tokens(machine, leading):
    op = machine.compile(SMALL)
    tensors = machine.inputs(op, 0)
    x = tensors["x"] = tensors["x"].view(*leading, SMALL.hidden)
    ids, gates = op.route(**only(tensors, op, "route"))
    assert ids.shape == gates.shape == (*leading, SMALL.top_k)
    for y in (op(**tensors), op.experts(ids=ids, gates=gates, **only(tensors, op, "experts"))):
        assert (y.shape, y.dtype, y.device) == (x.shape, x.dtype, x.device)


def test_an_idle_expert_is_never_read(machine, family):
    op = machine.compile(SMALL.replace(experts=2, top_k=1), family)
    tensors = machine.inputs(op, 1)
    ((busy,),) = chosen(op, tensors)
    tensors["gate_up"][1 - busy] = tensors["down"][1 - busy] = torch.nan
    assert_exact(op, tensors)


def test_every_token_to_the_same_experts(machine, family):
    op, _ = prepared(machine, family)
    tensors = machine.inputs(op, {"decode": 4, "stream": 70, "tile": 150}[family])  # several tiles an expert
    set_logits(tensors, [0, 0, 1, 0, 0, 2])
    assert chosen(op, tensors) == {(5, 2)}
    assert_exact(op, tensors)


@pytest.mark.parametrize("hidden", [96, 511])
def test_sizes_that_no_tile_divides(machine, family, hidden):
    assert_exact(*prepared(machine, family, LayerSpec(hidden=hidden, intermediate=96, experts=5, top_k=3)))


@pytest.mark.parametrize("spec", [SMALL, GROUPED], ids=["softmax", "grouped"])
def test_a_nan_row_stays_in_its_row(machine, family, spec):
    op, tensors = prepared(machine, family, spec)
    clean = op(**tensors)
    tensors["x"][1] = torch.nan
    y, ids = op(**tensors), op.route(**only(tensors, op, "route"))[0][1].tolist()
    assert len(set(ids)) == spec.top_k and set(ids) <= set(range(spec.experts))
    assert y[1].isnan().all()
    assert torch.equal(y[:1], clean[:1]) and torch.equal(y[2:], clean[2:])


def test_a_tie_goes_to_the_lower_id(machine, family):
    op, tensors = prepared(machine, family)
    set_logits(tensors, [0, 1, 0, 1, 2, 1])
    assert chosen(op, tensors) == {(4, 1)}
    assert_exact(op, tensors)
    x, router = tensors["x"].requires_grad_(), tensors["router"]
    ids, _ = checkpoint(lambda x: op.route(x, router=router), x, use_reentrant=False)
    assert ids.tolist() == [[4, 1]] * len(x)


def test_logits_are_not_rounded_to_bfloat16(machine, family):
    op, tensors = prepared(machine, family)
    set_logits(tensors, [1, 1, 0, 0, 0, 2], [0, 0.001, 0, 0, 0, 0])
    assert chosen(op, tensors) == {(5, 1)}
    assert_exact(op, tensors)


def test_selection_biases_survive_conversion(machine, family):
    layer = machine.module(GROUPED, torch.float32).requires_grad_(False)
    layer.op = machine.compile(GROUPED, family)
    layer.router.zero_()
    layer.selection_bias.copy_(torch.tensor([7.00, 7.01, 8, 0, 0, 0]))
    x = machine.inputs(layer.op, TOKENS[family])["x"]
    assert layer.to(torch.bfloat16).route(x)[0].tolist() == [[2, 1]] * len(x)


def test_negative_keys_stay_within_the_kept_group(machine, family):
    op, tensors = prepared(machine, family, GROUPED)
    tensors["selection_bias"].fill_(-2)
    assert all(first // 3 == second // 3 for first, second in chosen(op, tensors))
    assert_exact(op, tensors)


def test_gates_are_finite_when_every_score_underflows(machine, family):
    op, tensors = prepared(machine, family, GROUPED)
    set_logits(tensors, [-200] * 6)
    assert op.route(**only(tensors, op, "route"))[1].isfinite().all()
    assert op(**tensors).isfinite().all()


def test_unused_slots_add_nothing(machine, family):
    op, tensors = prepared(machine, family, entry="experts")
    ids, gates = tensors["ids"], tensors["gates"]
    ids[0, 0], ids[1, 1], ids[2, 0] = -1, SMALL.experts, 2**32 + 1
    gates[0, 0] = torch.nan
    assert_exact(op, tensors, entry="experts")
    ids[:, 0], ids[:, 1] = -1, SMALL.experts
    assert op.experts(**tensors).eq(0).all()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_ids_sliced_from_a_wider_tensor(machine, family, dtype):
    op, tensors = prepared(machine, family, entry="experts")
    wider = tensors["ids"].new_zeros(len(tensors["ids"]), 5, dtype=dtype)
    sliced = wider[:, 1::2].copy_(tensors["ids"])
    assert_exact(op, tensors, op.experts(**tensors | {"ids": sliced}), "experts")


def test_weights_one_element_into_a_buffer(machine, family):
    op, tensors = prepared(machine, family)
    assert_exact(op, tensors, op(**{name: offset(tensor) for name, tensor in tensors.items()}))


def test_weights_past_32_bit_offsets(machine, family):
    op, tensors = prepared(machine, family, entry="experts")
    tensors["ids"][0, 0], tensors["ids"][0, 1] = SMALL.experts - 1, 0
    stride = 2**31 // (SMALL.experts - 1) // 1024 * 1024 + 1024
    count = stride * (SMALL.experts - 1) + 2**16
    # Mapped pages take no memory until they are touched.
    on_host = machine.device == "cpu"
    flat = (
        torch.frombuffer(mmap.mmap(-1, 2 * count), dtype=torch.bfloat16) if on_host else tensors["x"].new_empty(count)
    )
    far = {
        name: flat.as_strided(tensors[name].shape, (stride, *tensors[name].stride()[1:]), start).copy_(tensors[name])
        for name, start in (("gate_up", 0), ("down", 2**15))
    }
    assert_exact(op, tensors, op.experts(**tensors | far), "experts")


def test_rows_past_32_bit_offsets_get_wide_indices():
    definition, programs = Definition(WIDE), []
    layouts = usual_layouts(definition.graph(), BF16)
    definition.plan("forward", layouts, load_target("h100"), MAX_TOKENS, observe=lambda _, ir: programs.append(ir))
    nodes = walk(*(expr for kernel in programs[-1].kernels for expr in exprs(kernel.body)))
    offsets = [node.args[0] for node in nodes if isinstance(node, Pointer) and node.buffer.extent(MAX_TOKENS) > 2**31]
    products = [node for node in walk(*offsets) if is_call(node, "mul")]
    by_row = [node for node in products if any(isinstance(a, Const) and a.value == WIDE.hidden for a in node.args)]
    assert by_row and {node.dtype for node in (*offsets, *by_row)} == {I64}


def test_rows_past_32_bit_offsets(gpu):
    op = gpu.compile(WIDE)
    tensors = gpu.inputs(op, 256, entry="experts")
    per_token = ("x", "ids", "gates")
    repeated = {name: tensors[name].repeat(MAX_TOKENS // 256, 1) for name in per_token}
    y = op.experts(**tensors | repeated).view(-1, 256, WIDE.hidden)
    assert_exact(op, tensors, y[-1], "experts")
    assert (y == y[-1]).all()


def test_the_clamp_holds_in_both_kinds_of_expert(machine, family):
    spec = SMALL.replace(activation="silu(clamp(g, max=7)) * clamp(u, -7, 7)", shared=32)
    op, tensors = prepared(machine, family, spec)
    tensors["x"][:, 0] = 1
    for name in ("gate_up", "shared_gate_up"):
        tensors[name][..., 0] = 50 * tensors[name][..., 0].sign()
    assert_exact(op, tensors)


def test_fp32_input_with_bfloat16_weights(machine, family):
    op, tensors = prepared(machine, family)
    mixed = tensors | {"x": tensors["x"].float()}
    with torch.autocast(machine.device, torch.bfloat16):
        y = op(**mixed)
    assert y.dtype == torch.bfloat16 and torch.equal(y, op(**tensors))
    with pytest.raises(InputError, match=r"bfloat16.*float32"):
        op(**mixed)


def test_ten_token_counts_under_torch_compile(machine):
    torch._dynamo.reset()
    op, counter = machine.compile(SMALL), CompileCounter()
    tensors = machine.inputs(op, 16)
    x = tensors.pop("x")
    compiled = torch.compile(lambda x: op(x, **tensors), backend=counter, fullgraph=True)
    whole, _ = op(x, **tensors), op(x[:8], **tensors)
    plans = cached_plan.cache_info().misses
    for tokens in range(6, 16):
        assert_close(compiled(x[:tokens].clone()), whole[:tokens])
    assert counter.frame_count <= 2
    assert cached_plan.cache_info().misses == plans


def check_around(machine, op, edge):
    for tokens in (edge - 1, edge, edge + 1):
        assert_exact(op, machine.inputs(op, tokens))


@pytest.mark.parametrize("edge", [2, 4, 8, 16, 32, 64])
def test_bucket_edges(machine, edge):
    check_around(machine, machine.compile(SMALL), edge)


@pytest.mark.parametrize("edges", [(1 << n, 2 << n) for n in range(7, 17, 2)], ids=str)
def test_large_bucket_edges(gpu, edges):
    for edge in edges:
        check_around(gpu, gpu.compile(SMALL), edge)


def test_replay_after_a_larger_call(gpu, family):
    op, tensors = prepared(gpu, family)
    op(**tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which also refuses any read by the host
        y = op(**tensors)
    larger = gpu.inputs(op, 150, seed=1)
    assert_exact(op, larger)
    tensors["x"].copy_(larger["x"][: len(y)])
    graph.replay()
    assert_exact(op, tensors, y)


def test_two_threads_at_once(machine, family):
    op, _ = prepared(machine, family)
    calls = [machine.inputs(op, TOKENS[family], seed=seed) for seed in (0, 1)]
    repeats = 1 if machine.simulate else 50
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda tensors: [op(**tensors) for _ in range(repeats)], calls))
    for tensors, outputs in zip(calls, results, strict=True):
        assert_exact(op, tensors, outputs[0])
        assert all(torch.equal(y, outputs[0]) for y in outputs)


def test_two_streams_at_once(gpu, family):
    op, _ = prepared(gpu, family)
    calls = [gpu.inputs(op, TOKENS[family], seed=seed) for seed in (0, 1)]
    expected = [op(**tensors) for tensors in calls]
    streams, gate, outputs = [torch.cuda.Stream() for _ in calls], torch.cuda.Event(), []
    # Both queues fill while the GPU waits, so that they then drain side by side.
    torch.cuda._sleep(200_000_000)
    gate.record()
    for stream, tensors in zip(streams, calls, strict=True):
        stream.wait_event(gate)
        with torch.cuda.stream(stream):
            outputs.append([op(**tensors) for _ in range(40)])
    torch.cuda.synchronize()
    for tensors, wanted, found in zip(calls, expected, outputs, strict=True):
        assert_exact(op, tensors, wanted)
        assert all(torch.equal(y, wanted) for y in found)
