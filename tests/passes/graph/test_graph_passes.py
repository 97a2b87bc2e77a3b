"""Each pass over graphs, on printed IR."""

import pytest

from moec.ir.dtype import BF16, F16
from moec.ir.graph import Graph
from moec.passes.graph.autodiff import differentiate
from moec.passes.graph.fold_norms import fold_norms
from moec.passes.graph.shard import shard
from moec.passes.graph.simplify import simplify
from moec.passes.graph.sink_scales import sink_scales
from tests.support.passes import EXPERTS, graph, ops


def kinds(value):
    return [line.split(" = ")[1].split("(")[0] for line in ops(value)[:-1]]


def test_simplify():
    body = (
        "%a = map(%x) { %x } : model\n%b = linear(%a, %w)\n%c = linear(%x, %w)\n%y = map(%b, %c) { %b * %c }\nreturn %y"
    )
    assert ops(simplify(graph(body))) == [
        "%b = linear(%x, %w)",
        "%y = map(%a0 = %b, %a1 = %b) { %a0 * %a1 }",
        "return %y",
    ]


def test_sink_scales():
    before = graph(EXPERTS)
    assert ops(Graph({"y": sink_scales(before)[before.results["y"]]}))[-5:] == [
        "%row_gates = permute(%gates, %order)",
        "%weighted = map(%act, %row_gates) { %act * %row_gates }",
        "%product = grouped_gemm(%weighted, %down, %order)",
        "%y = combine(%product, %order)",
        "return %y",
    ]


def normed(source, weight, result="%y = linear(%n, %back)"):
    return graph(f"""
        %z = {source}
        %squares = map(%z) {{ %z * %z }}
        %total = reduce(%squares) {{kind = "sum"}}
        %n = map(%z, %total, %scale) {{ %z / sqrt(%total){" * %scale * %z" * weight} }} : model
        {result}
        return %y""")


def test_a_norms_scale_moves_behind_the_next_product():
    assert ops(fold_norms(normed("linear(%x, %w)", False), BF16)) == [
        "%z = linear(%x, %w)",
        "%n = map(%z) { %z }",
        "%y2 = linear(%n, %back)",
        "%squares = map(%z) { %z * %z }",
        '%total = reduce(%squares) {kind = "sum"}',
        "%row_scale = map(%total) { 1.0 / sqrt(%total) }",
        "%y = map(%y2, %row_scale) { %y2 * %row_scale }",
        "return %y",
    ]


@pytest.mark.parametrize(
    ("before", "dtype"),
    [
        (normed("linear(%x, %w)", False), F16),  # the rows might overflow before they are normalised
        (normed("linear(%x, %w)", False, "%t = map(%n) { tanh(%n) } : model\n%y = linear(%t, %back)"), BF16),
        (normed("linear(%x, %w)", False, "%t = map(%n) { %n + 1 } : model\n%y = linear(%t, %back)"), BF16),
        (normed("map(%x) { %x } : model", True, "%y = linear(%n, %w)"), BF16),  # it would take a pass all the same
    ],
)
def test_a_norm_stays_where_moving_it_is_wrong_or_gains_nothing(before, dtype):
    assert ops(fold_norms(before, dtype)) == ops(before)


def test_a_product_is_saved_and_its_gradients_are_products():
    found = differentiate(graph("%z = linear(%x, %w)\n%y = map(%z) { tanh(%z) }\nreturn %y"))
    assert list(found.saved) == ["saved_z"]
    lines = ops(Graph({"d_x": found.gradients["x"], "d_w": found.gradients["w"]}))
    assert any(line.startswith("%d_x = linear(%d_z") and line.endswith("%w)") for line in lines)
    assert any(line.startswith("%d_w = outer(%d_z") and line.endswith("%x)") for line in lines)


@pytest.mark.parametrize(
    ("name", "sums"), [("norm", ["grouped_outer", "reduce"]), ("scale", ["reduce", "grouped_outer", "reduce"])]
)
def test_a_broadcast_over_rows_sums_each_experts_rows_first(name, sums):
    body = f"""%order = sort(%ids) {{experts = 4}}
        %rows = permute(%x, %order)
        %out = map(%rows, %{name}) {{ %rows + %{name} }}
        %y = combine(%out, %order)
        return %y"""
    assert kinds(Graph({"d": differentiate(graph(body)).gradients[name]})) == ["sort", "permute", *sums]


def test_ids_that_depend_on_floats_are_saved():
    body = "%kept = map(%ids, %gates) { where(%gates > 0.5, %ids, -1) } : index" + EXPERTS.replace("%ids", "%kept")
    assert "saved_kept" in differentiate(graph(body)).saved


def test_shard():
    found = kinds(shard(graph(EXPERTS), 2))
    assert found.count("dispatch") == 3 and found[0] == "assign" and found[-3:] == ["combine", "map", "return"]
