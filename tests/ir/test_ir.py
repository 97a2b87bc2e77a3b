"""The IR's types, verifiers and text."""

import re
from dataclasses import fields, replace
from functools import cache, reduce

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moec
from moec import ir
from moec.errors import IRError
from moec.frontend.from_spec import ENTRIES, build
from moec.ir import TOKEN, Dim, Element, Graph, elementwise, tensor
from moec.ir import tile as t
from moec.ir.dtype import BF16, F32, I32, DType
from moec.ir.expr import ARITY, Var, call, cast, const
from moec.ir.graph import Map, argument
from moec.ir.kernel import Store
from moec.ir.parse import MAX_DEPTH, MAX_LENGTH, MAX_NESTING, parse_graph
from moec.ir.target import load_target
from moec.ir.text import to_text
from moec.ir.verify import verify
from moec.runtime.definition import Definition
from moec.runtime.layout import usual_layouts
from moec.spec import PRESETS
from moec.spec.expression import FUNCTIONS
from tests.support import SUPPORT
from tests.support.machines import SMALL, TOKENS, assert_close, assert_exact, schedule_in

LATENT = (SUPPORT / "latent.mlir").read_text()

HIDDEN, EXPERT, INNER = Dim("hidden", 64), Dim("expert", 6), Dim("inner", 32)
X, UP = tensor("x", TOKEN, HIDDEN), tensor("up", EXPERT, INNER, HIDDEN)
LOGITS = ir.Router((X, tensor("router", Dim("choice", 6), HIDDEN)))
IDS = ir.TopK((LOGITS,), 2)
ORDER = ir.Sort((IDS,), 6)
ROWS = ir.Permute((X, ORDER))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ir.GroupedGemm((X, UP, ORDER)), r"grouped_gemm needs \[row, a\].*tensor<token x hidden:64 x model>"),
        (lambda: ir.GroupedGemm((ROWS, UP, ir.Sort((IDS,), 5))), "weights for 5 experts"),
        (lambda: ir.Linear((ROWS, tensor("w", INNER, HIDDEN))), "linear needs"),
        (lambda: ir.Linear((X, tensor("w", INNER, Dim("other", 64)))), "linear needs"),
        (lambda: elementwise(lambda a, b: a + b, X, ROWS), "one operand with every dimension"),
        (lambda: elementwise(lambda a: a / 2, IDS, element=Element.index), "map needs"),
        (lambda: ir.Combine((ROWS, ORDER, LOGITS)), "one gate for each slot"),
        (lambda: ir.Sort((LOGITS,), 6), "kind `index`"),
        (lambda: ir.TopK((LOGITS,), 7), "enough choices"),
        (lambda: ir.TopK((LOGITS,), 2, (4, 1, 1)), "groups that divide"),
        (lambda: ir.Take((LOGITS, IDS), "expert"), "fixed dimension `expert`"),
        (lambda: tensor("import os", TOKEN), "is not a name"),
    ],
)
def test_ill_typed_ops_are_refused(make, message):
    with pytest.raises(IRError, match=message):
        make()


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ({"y": ORDER}, "is an order"),
        ({"y": X}, "also an input"),
        ({"y": LOGITS, "z": LOGITS}, "each given once"),
        ({"y": elementwise(lambda a, b: a + b, X, tensor("x", TOKEN, HIDDEN))}, "share a name"),
        ({"y": ir.Linear((X, tensor("w", Dim("slot", 3), HIDDEN))), "ids": IDS}, "elsewhere it is slot:"),
        ({"y": ir.Combine((ROWS, ir.Sort((IDS,), 6)))}, "sorts at most once"),
    ],
)
def test_the_graph_verifier(results, message):
    with pytest.raises(IRError, match=message):
        moec.compile(Graph(results))


@cache
def lowered(family):
    """The IR after each pass."""
    steps = {}
    definition = Definition(SMALL, schedule=schedule_in(family, SMALL, "h100"))
    definition.plan(
        "forward", usual_layouts(definition.graph(), BF16), load_target("h100"), 64, observe=steps.setdefault
    )
    return steps


def with_last_store(program, change):
    def edit(body):
        *rest, last = body
        return (*rest, change(last) if isinstance(last, Store) else replace(last, body=edit(last.body)))

    *rest, kernel = program.kernels
    part = "body" if isinstance(kernel, t.TileKernel) else "nests"
    return replace(program, kernels=(*rest, replace(kernel, **{part: edit(getattr(kernel, part))})))


def storing(value):
    return lambda program: with_last_store(program, lambda store: replace(store, value=value))


def test_a_buffer_with_two_slots_is_not_taken_for_a_stacked_one():
    program = lowered("decode")["pack_launches"]
    with pytest.raises(IRError, match="it overwrites act, chosen"):
        verify(replace(program, kernels=(*program.kernels[:2], *program.kernels[1:])))


@pytest.mark.parametrize("step", ["pack_launches", "tile"])
@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (lambda p: replace(p, kernels=p.kernels[::-1]), "is read before it is written"),
        (lambda p: replace(p, kernels=p.kernels[:-1]), "nothing writes y"),
        (lambda p: replace(p, kernels=p.kernels + p.kernels[-1:]), "it overwrites y"),
        (storing(const(0.0)), "y holds bf16, and is given f32"),
        (storing(cast(Var("stray", F32), BF16)), "nothing binds stray"),
    ],
)
def test_the_program_verifiers(step, plant, message):
    with pytest.raises(IRError, match=f"after a test: .*{message}"):
        verify(plant(lowered("stream")[step]), "after a test")


A, B = t.Lane("a", I32, 16, 0), t.Lane("b", I32, 16, 1)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (A, "still varies along a"),
        (t.LaneReduce("add", A, (const(1.0),)), "lacks the lane a"),
        (t.LaneReduce("add", A.replace(size=12), (A.replace(size=12),)), "has size 12"),
        (t.Dot(A, (cast(A, BF16), cast(A, F32))), "mixes bf16 and f32"),
        (t.LaneReduce("add", B, (t.Dot(A, (cast(A + B, F32), cast(A + B, F32))),)), "share just its lane"),
    ],
)
def test_the_tile_verifier_checks_lanes(value, message):
    with pytest.raises(IRError, match=message):
        verify(storing(cast(value, BF16))(lowered("stream")["tile"]))


def structure(graph):
    """All that a graph means. Expressions are interned, so bodies are equal only if every constant is."""
    return list(graph.results), [
        (
            type(op),
            graph.names[op],
            [graph.names[x] for x in op.operands],
            [getattr(op, f.name) for f in fields(op)[2:]],
        )
        for op in graph.ops
    ]


def assert_round_trip(graph):
    text = to_text(graph)
    assert structure(parse_graph(text)) == structure(graph)
    assert to_text(parse_graph(text)) == text


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_round_trip(preset):
    for entry in ENTRIES:
        assert_round_trip(build(moec.LayerSpec.load(preset), entry, ["residual"]))


def applied(op, operands):
    try:
        return call(op, *operands[: ARITY[op]])
    except (IRError, ZeroDivisionError):
        return operands[0]


OPERANDS = (LOGITS, LOGITS, tensor("places", TOKEN, element=Element.index))
BODIES = st.recursive(
    st.sampled_from([argument(*pair) for pair in enumerate(OPERANDS)])
    | (st.floats() | st.integers(-(2**31), 2**31) | st.booleans()).map(const),
    lambda inner: (
        st.builds(applied, st.sampled_from([op for op in ARITY if "cast" not in op]), st.tuples(inner, inner, inner))
        | st.builds(cast, inner, st.sampled_from(DType))
        | inner.map(lambda shared: shared - shared * shared / 3)
    ),
    max_leaves=12,
)


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(BODIES)
def test_any_body_round_trips(body):
    assert_round_trip(Graph({"y": Map(OPERANDS, body, Element.f32)}))


def test_a_shared_node_is_printed_once():
    graph = Graph({"y": elementwise(lambda x: reduce(lambda z, _: z * z, range(100), x), X)})
    assert to_text(graph).count("*") == 100
    assert_round_trip(graph)


def test_every_level_prints(family):
    texts = {name: to_text(step) for name, step in lowered(family).items()}
    assert "grouped_gemm(" in texts["simplify"]
    assert re.search(r"reduce add %hidden in \[0, 64\) \{", texts["pack_launches"])
    assert "output @y : memref<%tokens x 64 x bf16" in texts["tile"]
    *_, (name, last) = lowered(family).items()
    names = [item.name for kernel in last.kernels for item in t.statements(kernel.body) if isinstance(item, t.Let)]
    assert names and all(f"%{let} = " in texts[name] for let in names)
    for text in texts.values():
        assert set(re.findall(r"%\d+", text)) == set(re.findall(r"(%\d+) = ", text))


def one_map(body):
    return f"graph(%x: tensor<token x h:8 x model>) {{\n%y = map(%a = %x) {{\n{body}\n}}\nreturn %y }}"


def test_operators_bind_as_usual():
    a = argument(0, X)
    parsed = parse_graph(one_map("where(%a>1 | %a <= -2 & %a*2 >= .5e1, -%a - 1 - 2.5, %a / 2 * 3 + -(%a-1))"))
    assert parsed.results["y"].body is ir.where(
        (a > 1) | (a <= -2) & (a * 2 >= 5.0), -a - 1 - 2.5, a / 2 * 3 + -(a - 1)
    )


def test_a_bom_and_crlf_change_nothing():
    windows = "\ufeff" + LATENT.replace("\n", "\r\n").replace("  ", "\t")
    assert structure(parse_graph(windows, FUNCTIONS)) == structure(parse_graph(LATENT, FUNCTIONS))


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("slot:2 x index", "slot:3 x index", 12, "declared as tensor<token x slot:3 x index>, but top_k gives"),
        ("linear(%x, %narrow)", "linear(%x, %narrow) : model", 16, "but linear gives"),
        ("linear(%x, %narrow)", "linear(%x, %gate)", 16, r"linear needs \[token, a\]"),
        ("linear(%x, %narrow)", "matmul(%x, %narrow)", 16, "unknown op `matmul`"),
        ("linear(%x, %narrow)", "linear(%x %narrow)", 16, r"expected '\)', found '%narrow"),
        ("permute(%latent", "permute(%later", 19, "%later is not defined"),
        ("%u = ", "%g = ", 21, "%g is defined twice"),
        ("{k = 2}", "", 12, "needs the attribute `k`"),
        ("{k = 2}", '{k = "2"}', 12, "`k` must be given once, as an integer"),
        ("{k = 2}", "{k = 2, top = 1}", 12, "unknown attribute of top_k `top`"),
        ("choice:6 x hidden:64 x f32", "choice:6 x hidden:64 x f64", 4, "unknown element `f64`"),
        ("tanh(%u / 4)", "tanh(%x / 4)", 23, "%x is not defined in this map"),
        ("tanh(%u / 4)", "tanh(u / 4)", 23, "begin with %"),
        ("tanh(%u / 4)", "tanh(%u, 4)", 23, "takes 2 operands"),
        ("tanh(%u / 4)", "mod(4, 0)", 23, "by zero"),
        ("tanh(%u / 4)", "(9999999999 * 9999999999)", 23, "64 bits"),
        ("silu(%g)", "swish(%g)", 24, "unknown function `swish`"),
        ("silu(%g)", "silu(%g, 1)", 24, "does not take 2 operands"),
        ("silu(%g) * %soft", "silu(%g) * * %soft", 24, "expected an expression"),
        ("return %y", "return %order", 32, "is an order"),
        ("return %y\n}", "return %y", 33, "found the end"),
    ],
)
def test_errors_give_the_line_and_the_cause(old, new, line, message):
    with pytest.raises(IRError, match=f"^line {line}: .*{message}"):
        parse_graph(LATENT.replace(old, new), FUNCTIONS)


def test_limits():
    deepest = "exp(" * MAX_NESTING + "%a" + ")" * MAX_NESTING
    assert_round_trip(parse_graph(one_map(deepest)))
    assert_round_trip(parse_graph(one_map("%a" + " + 1" * MAX_DEPTH)))
    for text, message in [
        (one_map(f"({deepest})"), "line 3: brackets nest"),
        (one_map("%a" + " + 1" * (MAX_DEPTH + 1)), "line 3: .* operations deep"),
        (LATENT + " " * MAX_LENGTH, "the limit is"),
        ("", "line 1: expected 'graph'"),
    ]:
        with pytest.raises(IRError, match=message):
            parse_graph(text)


def test_a_hand_written_graph_runs(machine, family):
    op = machine.compile(parse_graph(LATENT, FUNCTIONS), family, torch.float32)
    tensors = machine.inputs(op, TOKENS[family], torch.float32)
    y = op(**tensors)
    assert_exact(op, tensors, y)

    # The same layer in plain torch, which holds the interpreter and the parser to what the text says.
    x, router, narrow, gate_up, down, widen = (
        tensors[name].double() for name in ("x", "router", "narrow", "gate_up", "down", "widen")
    )
    picked, ids = (x @ router.T).topk(2)
    g, u = torch.einsum("tl,tkil->tki", x @ narrow.T, gate_up[ids]).chunk(2, -1)
    act = torch.nn.functional.silu(g) * 4 * torch.tanh(u / 4)
    assert_close(y, x + torch.einsum("tk,tki,tkli->tl", 2 * picked.sigmoid(), act, down[ids]) @ widen.T)


def test_a_graph_from_python_may_have_several_results(simulated):
    y = elementwise(lambda z: z, ir.Combine((ir.GroupedGemm((ROWS, UP, ORDER)), ORDER)), element=Element.model)
    op = simulated.compile(Graph({"y": y, "ids": IDS}))
    tensors = simulated.inputs(op, 13)
    out, ids = op(**tensors)
    assert torch.equal(ids, (tensors["x"].double() @ tensors["router"].double().T).topk(2).indices)
    assert_exact(op, tensors, out)


@pytest.mark.parametrize("tokens", [2, 13])
def test_rows_leave_a_graph_sorted_at_any_token_count(simulated, tokens):
    op = simulated.compile(Graph({"rows": ir.GroupedGemm((ROWS, UP, ORDER))}))
    tensors = simulated.inputs(op, tokens, torch.float32)
    ids = (tensors["x"] @ tensors["router"].T).topk(2).indices.flatten()
    experts, slots = ids.sort(stable=True)
    expected = torch.einsum("rh,rih->ri", tensors["x"][slots // 2], tensors[UP.name][experts])
    assert_close(op(**tensors).flatten(0, 1), expected)
