"""Whole layers written in torch: their kernels, and what else a spec's layer can do."""

import collections
import copy
import pickle
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import moec
from moec import ops
from moec.ir.dtype import BF16
from moec.ir.formats import SUFFIXES
from moec.ir.interpret import dequantize
from moec.ir.target import load_target
from moec.runtime import call, loaded
from moec.runtime.check import TOLERANCE, distance
from moec.runtime.definition import Definition
from moec.runtime.entry import full_backward
from moec.runtime.layout import usual_layouts
from tests.support import SUPPORT
from tests.support.machines import EVERYTHING, MACHINES, SIMULATED, SIMULATED_TVM, SMALL, assert_close, assert_exact
from tests.support.torch_layers import LAYERS, PLAIN, Block, E, H, K, experts, qwen3, weights

CPU = MACHINES[1]
# Each layer costs TVM seconds, so the default run samples them.
NATIVE = {SIMULATED_TVM: ("norm_inside", "square_and_interleaved"), CPU: ("norm_inside",)}


def call_of(shapes, tokens, dtype=torch.float32):
    x = torch.randn(tokens, H, generator=torch.Generator().manual_seed(tokens))
    return {"x": x.to(dtype), **weights(shapes, dtype)}


@pytest.mark.parametrize("tokens", [1, 50])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("where", [SIMULATED, SIMULATED_TVM, CPU], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_the_contract_holds_against_the_codes_own_float64_run(name, where, dtype, tokens, monkeypatch):
    usual = where is SIMULATED and (dtype == torch.float32) == (tokens == 1)
    if not (EVERYTHING or usual or (name in NATIVE.get(where, ()) and (dtype, tokens) == (torch.bfloat16, 50))):
        pytest.skip("set MOEC_TEST_ALL=1")
    function, shapes = LAYERS[name]
    op, tensors = where.compile(function), call_of(shapes, tokens, dtype)
    wide = {key: tensor.double().requires_grad_() for key, tensor in tensors.items()}
    inferred, ids = op.with_routing(**tensors)
    # The contract is on the op's own ids. A token that rounding routes otherwise, if there is one, is left out.
    sorted_ids, sort = [], ops.sort
    with monkeypatch.context() as patch:
        patch.setattr(ops, "sort", lambda ids, experts: sorted_ids.append(ids) or sort(ids, experts))
        expected = function(**wide)
    same = (sorted_ids[0] == ids).all(-1)
    assert same.float().mean() >= (1 if dtype == torch.float32 else 0.95)
    y = op(**{key: tensor.requires_grad_() for key, tensor in tensors.items()})
    for out in (inferred, y):
        assert_close(out[same], expected[same])
    seed = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(dtype) * same[:, None]
    found = torch.autograd.grad(y, list(tensors.values()), seed)
    for key, got, wanted in zip(
        wide, found, torch.autograd.grad(expected, list(wide.values()), seed.double()), strict=True
    ):
        overall, worst = distance(
            got.reshape(len(wanted) if key == "x" else 1, -1), wanted.reshape(len(wanted) if key == "x" else 1, -1)
        )
        assert got.dtype == dtype and max(overall, worst) <= 2 * TOLERANCE[dtype], key


@pytest.mark.parametrize("tokens", [1, 64, 4096])
@pytest.mark.parametrize("target", ["h100", "cpu"])
def test_qwen3_gets_its_presets_launches_and_tilings(target, tokens):
    spec = moec.LayerSpec.load("qwen3-30b-a3b")
    shapes = {"x": (2, 2048), "router": (128, 2048), "gate_up": (128, 1536, 2048), "down": (128, 2048, 768)}
    example = {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in shapes.items()}
    written = moec.compile(qwen3, example=example | {"k": 8}).definition

    def launches(definition, backward):
        entry = full_backward(definition.graph(), BF16) if backward else "forward"
        plan = definition.plan(entry, usual_layouts(definition.graph(entry), BF16), load_target(target), tokens)
        return plan.problems, [kernel.name for kernel in plan.program.kernels], plan.schedule

    for backward in (False, True)[: 1 + (tokens == 4096)]:
        assert launches(written, backward) == launches(Definition(spec), backward)


def test_one_trace_serves_every_token_count_even_that_of_the_experts(simulated):
    runs = collections.deque()  # which, unlike a list, is not watched

    def layer(tokens, residual, router, gate_up, down, k=K):
        runs.append(k)
        return residual + qwen3(tokens, router, gate_up, down, k)

    op, given = simulated.compile(layer), weights(PLAIN)
    for count, k in ((3, 2), (0, 2), (4, 2), (E, 2), (1, 2), (3, 1)):
        x, residual = torch.randn(2, count, H)
        expected = residual + qwen3(x, **given, k=k)
        torch.testing.assert_close(op(x, residual, **given, k=k), expected)
        assert len(runs) == 2 or k == 1 or count == E  # there, a weight's shape begins as the tokens' does
        while len(runs) > 2:
            runs.pop()


def test_a_module_shares_everything_with_its_original(simulated):
    block, x = Block(), torch.randn(2, 5, H)
    fast = simulated.compile(block)
    assert list(fast.state_dict()) == list(block.state_dict()) and fast.gate_up is block.gate_up
    for change in (
        lambda: None,
        lambda: setattr(block, "k", 3),
        lambda: setattr(fast, "k", 1),
        lambda: setattr(block.norm, "eps", 9.0),
        lambda: setattr(fast, "norm", nn.Tanh()),
        fast.eval,
    ):
        change()
        found, expected = (
            torch.autograd.grad(run(x).square().sum(), list(block.parameters())) for run in (fast, block)
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert block.k == 1 and not block.training
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        twin.down.data.zero_()
        assert torch.equal(twin(x), x) and not torch.equal(fast(x), x)
    assert fast.bfloat16()(x.bfloat16()).dtype == block.down.dtype == torch.bfloat16


SLOPE = 2.0


def sloped(x):
    return x * SLOPE


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "torch.compile"])
def test_a_changed_python_value_is_followed(simulated, monkeypatch, compiled):
    class Config:
        scale = 2.0

    factor, config, table, x = 2.0, SimpleNamespace(inner=Config()), {"shift": [1.0]}, torch.randn(3, H)

    def layer(x):
        return sloped(x) * factor * config.inner.scale + table["shift"][0]

    op = simulated.compile(layer)
    torch._dynamo.reset()
    run = torch.compile(lambda x: op(x), fullgraph=True, backend="eager") if compiled else op
    torch.testing.assert_close(run(x), layer(x))
    factor = 3.0
    changes = [
        (Config, "scale", 5.0),
        (config.inner, "scale", 7.0),
        (sys.modules[__name__], "SLOPE", 11.0),
        (config, "inner", SimpleNamespace(scale=0.5)),
    ]
    for change in (None, *changes):
        change and monkeypatch.setattr(*change)
        torch.testing.assert_close(run(x), layer(x))
    table["shift"][0] = 13.0
    torch.testing.assert_close(run(x), layer(x))


def test_a_module_that_does_more_than_compute_is_refused(simulated):
    class Keeps(Block):
        def forward(self, x):
            self.last = y = super().forward(x)
            return y

    block, x = Keeps(), torch.randn(1, 2, H)
    with pytest.raises(moec.IRError, match="sets the attribute `last`"):
        simulated.compile(block)(x)
    assert not hasattr(block, "last")
    fast = simulated.compile(block := Block())
    fast(x)
    block.router.register_forward_hook(print)
    with pytest.raises(moec.IRError, match="`router` has a hook"):
        fast(x)


def test_load_is_counted_and_balanced(simulated):
    fast, x = simulated.compile(Block()), torch.randn(2, 5, H)
    model = nn.Sequential(fast)
    model(x)
    with torch.no_grad():
        model(x)
    counts = moec.count_load(fast.router(fast.norm(x)).topk(K).indices, E)
    assert torch.equal(moec.update_bias(model, 0.5)["0"].counts, counts)
    assert torch.equal(fast.balance, 0.5 * (counts.float().mean() - counts).sign())


@pytest.mark.parametrize("form", ["int4", "fp8", "nvfp4"])
def test_a_packed_module_is_the_module_of_its_decoded_weights(simulated, form):
    block, x = Block(), torch.randn(1, 3, H, requires_grad=True)
    plain, state = copy.deepcopy(block), copy.deepcopy(block.state_dict())
    fast = moec.quantize(nn.Sequential(simulated.compile(block)), form)[0]
    assert fast.gate_up.itemsize == fast.down.itemsize == 1 and fast.router.weight.requires_grad
    parts = {
        name: [getattr(fast, name + end) for end in ("", *SUFFIXES) if hasattr(fast, name + end)]
        for name in ("gate_up", "down")
    }
    plain.down.data = dequantize(form, *parts["down"])
    plain.gate_up.data = dequantize(form, *(one.unflatten(1, (2, -1)) for one in parts["gate_up"])).flatten(1, 2)
    found, expected = (
        [y := run(x), *torch.autograd.grad(y.square().sum(), [x, run.norm.weight])] for run in (fast, plain)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)

    twin = moec.quantize(simulated.compile(Block()), form).bfloat16().float()
    twin.load_state_dict(fast.state_dict())
    assert torch.equal(twin(x), fast(x)) and torch.equal(copy.deepcopy(fast)(x), fast(x))
    for layer, other in ((fast, state), (simulated.compile(plain), fast.state_dict())):
        with pytest.raises(moec.InputError, match="in the state dict"):
            layer.load_state_dict(other)
    with pytest.raises(moec.InputError, match="packed already"):
        moec.quantize(fast, form)


def test_a_function_and_a_graph_take_packed_weights_as_a_spec_does(simulated):
    reference = simulated.compile(SMALL.quantized("mxfp4"))
    tensors = simulated.inputs(reference, 3)
    op = moec.quantize(simulated.compile(qwen3), "mxfp4")
    assert_exact(reference, tensors, op(**tensors))
    op = moec.quantize(simulated.compile(Definition(SMALL).graph()), "mxfp4")
    assert_exact(reference, tensors, op(**tensors))
    with pytest.raises(moec.InputError, match="`down` cannot be packed as int4"):
        moec.quantize(simulated.compile(SUPPORT / "latent.mlir"), "int4")


def test_autocast(simulated):
    function, shapes = LAYERS["norm_before"]
    op, tensors = simulated.compile(function), call_of(shapes, 3)
    with torch.autocast("cpu"):
        y = op(**tensors | {"down": tensors["down"].requires_grad_()})
    assert torch.equal(y, op(**{name: one if name == "norm" else one.bfloat16() for name, one in tensors.items()}))
    assert torch.autograd.grad(y.sum(), tensors["down"])[0].dtype == torch.float32
    with pytest.raises(moec.InputError, match=r"`down` is torch\.bfloat16, but `x` is torch\.float32"):
        op(**tensors | {"down": tensors["down"].bfloat16()})


@pytest.mark.parametrize("kind", ["function", "module"])
def test_torch_compile_and_export(simulated, kind):
    block, given = Block(), weights(PLAIN)
    run = simulated.compile(block) if kind == "module" else partial(simulated.compile(qwen3), **given)
    eager = block if kind == "module" else partial(qwen3, **given)
    torch._dynamo.reset()
    compiled = torch.compile(lambda x: run(x) * 2, fullgraph=True, backend=(counter := CompileCounter()))
    for length in (3, 4, 5, 7):
        x = torch.randn(2, length, H, requires_grad=True)
        found, expected = (torch.autograd.grad(y.square().sum(), x) for y in (compiled(x), eager(x) * 2))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert counter.frame_count <= 2
    if kind == "module":
        for name, owner, value in (
            ("k", block, 1),
            ("eps", block.norm, 4.0),
            ("eps", block.norm, 9.0),
            ("norm", block, nn.Tanh()),
        ):
            setattr(owner, name, value)
            torch.testing.assert_close(compiled(x), block(x) * 2)
        program = torch.export.export(simulated.compile(block).eval(), (x,)).module()
        torch.testing.assert_close(program(x), block(x))


@pytest.mark.parametrize("kind", ["function", "module"])
def test_a_bundle_serves_the_same_code_in_another_op(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(loaded, "_loaded", {})
    code = Block().eval() if kind == "module" else qwen3
    x, given = torch.randn(1, 3, H), {} if kind == "module" else weights(PLAIN)
    moec.export(moec.compile(code), tmp_path, 4, min_tokens=3, **given | ({"x": x} if given else {}))
    monkeypatch.setattr(call, "_calls", {})
    monkeypatch.setattr(call, "cached_plan", lambda *_: pytest.fail("this call went to the compiler"))
    op = moec.load(tmp_path)
    with torch.no_grad():
        assert_close(moec.compile(code)(x, **given), code(x, **given))
        if given:
            assert_close(op(x, **given), code(x, **given))


def test_a_token_past_a_table_of_ids_is_nan(simulated):
    def hashed(x, tokens, table, gate_up, down):
        order = ops.sort(table[tokens], E)
        return ops.combine(experts(x, gate_up, down, order), order)

    given = {"table": torch.randint(E, (2**17 + 5, K)), **weights(PLAIN)}
    del given["router"]
    x, tokens = torch.randn(3, H), torch.tensor([2**17 + 4, -1, 2**17 + 5])
    y = simulated.compile(hashed)(x, tokens, **given)
    assert_close(y[:2], hashed(x[:2], tokens[:2], **given))
    assert y[2].isnan().all()


def test_a_text_graph_by_its_path(simulated):
    op = simulated.compile(SUPPORT / "latent.mlir")
    tensors = simulated.inputs(op, 3, torch.float32)
    y, ids = op.with_routing(**tensors)
    assert_exact(op, tensors, y)
    assert torch.equal(ids, (tensors["x"] @ tensors["router"].T).topk(2).indices)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: moec.compile(Block), "is a class"),
        (lambda: moec.compile(moec.compile(Block())), "already"),
        (lambda: moec.compile("layer.toml"), "see LayerSpec.load"),
        (lambda: moec.compile(qwen3, backend="cuda"), "unknown back end"),
        (lambda: moec.compile(qwen3)(router=torch.ones(1)), "`x` is the layer's input"),
        (lambda: moec.compile(lambda x, w: x)(torch.ones(1, 2), [1]), "`w` is list"),
        (lambda: moec.compile(lambda x, m: x)(torch.ones(1, 2), torch.ones(1) > 0), "`m` is torch.bool"),
        (lambda: moec.tune(moec.compile(qwen3)), "sizes come from a call"),
        (lambda: moec.compile(lambda x: x * 2).with_routing(torch.ones(1, 2)), "never calls moec.ops.sort"),
        (lambda: ops.sort(torch.ones(2, 2), 4), r"needs ids \[\.\.\., k\], and got torch.float32"),
        (lambda: qwen3(**call_of(PLAIN | {"down": (E, 32, H)}, 2)), r"needs a weight \[6, out, 32\]"),
    ],
)
def test_a_mistake_names_its_cause(action, message):
    with pytest.raises(moec.InputError, match=message):
        action()
