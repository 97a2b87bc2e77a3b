"""What is stored, what runs together, and how it is described."""

import pytest

from moec.ir import graph as g
from moec.ir.dtype import BF16, F32
from moec.passes.fusion.fuse import fuse
from moec.passes.fusion.materialise import MOST_INLINED_DEPTH, Materialised
from moec.passes.graph.simplify import simplify
from tests.support.graphs import random_graph
from tests.support.passes import EXPERTS, ROUTED, graph

NORM = """
  %squares = map(%z) { %z * %z }
  %total = reduce(%squares) {kind = "sum"}
  %n = map(%z, %total) { %z / sqrt(%total) + 1 } : model
"""
ACTIVATED = "%p = linear(%x, %w)\n%z = map(%p) { tanh(%p) } : model"


def fused(body, sorts=True, dtypes=None):
    """Each group as `problem: members`."""
    fusion = fuse(graph(body), sorts, not sorts, BF16, dtypes or {})
    names = fusion.values.graph.names
    return [
        f"{problem.key}: {' '.join(names[op] for op in group.members)}"
        + "".join(f" +{names[op]}" for op in group.recomputed)
        for group, problem in fusion.groups.items()
    ]


@pytest.mark.parametrize(("sorts", "stored"), [(True, {"act", "out", "y"}), (False, {"act", "y"})])
def test_materialise(sorts, stored):
    assert {op.name for op in Materialised(graph(EXPERTS), sorts).stored} == stored


def test_the_plain_layer():
    router, up, down = "router-4-k128-bf16: logits", "gather_gemm-64x2-k128-bf16:", "grouped_gemm-128-k64-bf16:"
    assert fused(ROUTED) == [router, "select: chosen", f"{up} act", f"{down} out", "combine-128: y"]
    assert fused(ROUTED, sorts=False) == [router, f"{up} chosen act", f"{down} y"]


def test_a_router_in_another_dtype_is_an_fp32_product():
    assert fused(ROUTED, dtypes={"router": F32})[0] == "router-4-k128-f32: logits"


def test_a_product_with_two_readers_is_stored_at_its_narrowest():
    assert fused(f"{ACTIVATED}{NORM}return %n") == ["gemm-64-k128-bf16: z", "row-64: total n"]


def test_a_sum_runs_in_its_products_epilogue():
    assert fused(f"{ACTIVATED}{NORM}return %z, %total") == ["gemm-64-k128-bf16: z total"]


def test_a_few_tokens_norm_is_its_readers_prologue():
    body = f"%z = map(%x, %norm) {{ %x * %norm }}{NORM}%y = linear(%n, %w)\nreturn %y"
    assert fused(body, sorts=False) == ["row-128: total n", "gemm-64-k128-bf16: y +total +n"]
    assert fused(body)[1] == "gemm-64-k128-bf16: y"


@pytest.mark.parametrize(("join", "key"), [("+", "gemm-64-k256-bf16"), ("*", "gemm-64x2-k128-bf16")])
def test_products_that_are_added_share_an_accumulator(join, key):
    assert fused(f"%a = linear(%x, %w)\n%b = linear(%x, %v)\n%y = map(%a, %b) {{ %a {join} %b }}\nreturn %y") == [
        f"{key}: y"
    ]


def test_a_dense_product_runs_in_the_launch_that_is_shaped_like_it():
    shared = "%s = linear(%x, %w)\n%t = map(%s) { tanh(%s) } : model\n%z = linear(%t, %back)\nreturn %y, %z"
    found = fused(EXPERTS.replace("return %y", shared))
    assert {"gather_gemm-64x2-k128-bf16: t", "grouped_gemm-128-k64-bf16: z"} <= set(found)


def test_a_long_chain_is_cut():
    count = 470
    chain = "\n".join(f"%m{n + 1} = map(%m{n}) {{ tanh(%m{n}) }}" for n in range(count))
    assert len(fused(f"%m0 = map(%x) {{ %x }}\n{chain}\nreturn %m{count}")) == count // (MOST_INLINED_DEPTH + 1) + 1


@pytest.mark.parametrize("sorts", [True, False])
def test_no_product_is_computed_twice(sorts):
    for seed in range(100):
        layer = simplify(random_graph(seed))
        groups = fuse(layer, sorts, not sorts, BF16, {}).groups
        for op in (op for op in layer.ops if isinstance(op, g.Linear | g.GroupedGemm | g.Combine)):
            assert sum(op in group.work for group in groups) == 1, seed
