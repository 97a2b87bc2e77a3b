"""Parsed expressions against torch: values, derivatives at kinks, NaN, and what is refused."""

import pytest
import torch
import torch.nn.functional as F

from moec.errors import SpecError
from moec.ir.dtype import F32
from moec.ir.expr import Const, Var
from moec.spec.expression import FUNCTIONS, MAX_DEPTH, MAX_LENGTH, parse

X = Var("x", F32)
POINTS = [-200.0, -50.0, -7.0, -2.0, -0.5, 0.0, 0.5, 1.0, 2.0, 7.0, 20.0, 25.0, 40.0, 200.0]
OFF_EDGES = [point for point in POINTS if point not in (-7, -2, 7)]  # where torch's releases differ on `clamp`
POSITIVE = [point for point in POINTS if 0 < point < 80]


def in_torch(expr, x):
    if isinstance(expr, Var):
        return x
    if isinstance(expr, Const):
        return torch.tensor(expr.value, dtype=x.dtype)
    function = getattr(torch, {"min": "minimum", "max": "maximum"}.get(expr.op, expr.op))
    return function(*(in_torch(arg, x) for arg in expr.args))


CASES = [
    ("exp(x)", torch.exp, POINTS),
    ("log(x)", torch.log, POSITIVE),
    ("log1p(x)", torch.log1p, POSITIVE),
    ("sqrt(x)", torch.sqrt, POSITIVE),
    ("rsqrt(x)", torch.rsqrt, POSITIVE),
    ("tanh(x)", torch.tanh, POINTS),
    ("erf(x)", torch.erf, POINTS),
    ("sigmoid(x)", torch.sigmoid, POINTS),
    ("abs(x)", torch.abs, POINTS),
    ("min(x, 7)", lambda x: torch.minimum(x, torch.tensor(7.0)), POINTS),
    ("max(x, 7)", lambda x: torch.maximum(x, torch.tensor(7.0)), POINTS),
    ("clamp(x, -7, 7)", lambda x: x.clamp(-7, 7), OFF_EDGES),
    ("clamp(x, max=7)", lambda x: x.clamp(max=7), OFF_EDGES),
    ("clamp(x, min=-2)", lambda x: x.clamp(min=-2), OFF_EDGES),
    ("relu(x)", F.relu, POINTS),
    ("silu(x)", F.silu, POINTS),
    ("gelu(x)", F.gelu, POINTS),
    ("gelu_tanh(x)", lambda x: F.gelu(x, approximate="tanh"), POINTS),
    ("softplus(x)", F.softplus, POINTS),
    ("square(x)", torch.square, POINTS),
    ("where(x > 0, x, 0.1 * x)", lambda x: F.leaky_relu(x, 0.1), POINTS),
    ("where(x >= 1, x, -x)", lambda x: torch.where(x >= 1, x, -x), POINTS),
    ("where(x < 1, x, -x)", lambda x: torch.where(x < 1, x, -x), POINTS),
    ("where(x <= 1, x, -x)", lambda x: torch.where(x <= 1, x, -x), POINTS),
    ("where(x == 1, x, -x)", lambda x: torch.where(x == 1, x, -x), POINTS),
    ("where(x != 1, x, -x)", lambda x: torch.where(x != 1, x, -x), POINTS),
    ("-x ** 2 + 1 / 2 * +x - 3", lambda x: -(x**2) + x / 2 - 3, POINTS),
    ("x ** 0.5 + x ** -0.5 + x ** -3", lambda x: x**0.5 + x**-0.5 + x**-3, POSITIVE),
    ("  x *\n\t2 ", lambda x: x * 2, POINTS),
]


@pytest.mark.parametrize(("text", "reference", "points"), CASES, ids=[case[0] for case in CASES])
def test_values_and_derivatives_are_torchs(text, reference, points):
    expr = parse(text, {"x": X})
    x = torch.tensor(points, dtype=torch.float64, requires_grad=True)
    ours, theirs = in_torch(expr, x), reference(x)
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-12)
    gradients = [torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-12)
    assert in_torch(expr, torch.tensor(torch.nan)).isnan()


def test_a_clamp_passes_the_gradient_at_its_edges():
    x = torch.tensor([-7.0, 7.0], requires_grad=True)
    assert torch.autograd.grad(in_torch(parse("clamp(x, -7, 7)", {"x": X}), x).sum(), x)[0].tolist() == [1, 1]


def test_every_function_is_compared():
    assert {text.split("(")[0] for text, _, _ in CASES} >= set(FUNCTIONS)


def test_softplus_keeps_its_relative_accuracy_in_fp32():
    x = torch.tensor([-80.0, -30.0, -10.0, 19.0, 100.0, 1e30], requires_grad=True)
    y = in_torch(parse("softplus(x)", {"x": X}), x)
    torch.testing.assert_close(y.double(), F.softplus(x.double()), rtol=1e-6, atol=0)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x.sigmoid(), rtol=1e-6, atol=0)


def test_numbers_are_fp32():
    assert parse("2", {}) is Const(2.0, F32)
    assert parse("-3.4028235e38", {}) is Const(-3.4028235e38, F32)


def test_variables_stand_for_expressions():
    assert parse("a * b", {"a": X + 1.0, "b": X}) is (X + 1.0) * X


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("x +", "does not parse"),
        ("x\0", "does not parse"),
        ("x; x", "does not parse"),
        ("x  # gate\n * 2", "comment"),
        ("y", "unknown variable 'y'"),
        ("sillu(x)", "did you mean 'silu'"),
        ("SiLU(x)", "did you mean 'silu'"),
        ("silu * x", "is a function"),
        ("torch.tanh(x)", r"as in tanh\("),
        ("open('file')", "unknown function 'open'"),
        ("x.real", "not allowed"),
        ("x[0]", "not allowed"),
        ("x % 2", "not allowed"),
        ("silu(*x)", "not allowed"),
        ("lambda: x", "not allowed"),
        ("x ^ 2", r"\*\*"),
        ("x ** x", "constant exponent"),
        ("x ** 9", "constant exponent"),
        ("x ** 1.5", "constant exponent"),
        ("x * (x > 0)", "where"),
        ("x if x > 0 else 0", "where"),
        ("where(x, 1, 0)", "not a condition"),
        ("where(0 < x < 1, 1, 0)", "not a condition"),
        ("min(x)", r"does not fit min\(a, b\)"),
        ("clamp(x, hi=1)", r"does not fit clamp\(x, min, max\)"),
        ("clamp(x, max=1, max=2)", "repeat"),
        ("clamp(x)", "needs a bound"),
        ("clamp(x, 7, -7)", "above its upper bound"),
        ("x * 1e39", "finite in fp32"),
        ("x * " + "9" * 400, "finite in fp32"),
        ("x * True", "must be a number"),
        ("x * '2'", "must be a number"),
        ("x * 1j", "must be a number"),
        ("x" + " " * MAX_LENGTH, "characters"),
        ("-" * (MAX_LENGTH - 1) + "x", "deep"),
        ("x" + "+x" * (MAX_DEPTH + 1), "deep"),
        ("gelu(" * 40 + "x" + ")" * 40, "deep"),
        ("(" * 900 + "x" + ")" * 900, "does not parse"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_refusals_name_their_cause(text, message):
    with pytest.raises(SpecError, match=message) as error:
        parse(text, {"x": X})
    assert "\n" not in str(error.value) and len(str(error.value)) < 300


def test_the_deepest_expression_is_usable():
    expr = parse("x" + "+x" * MAX_DEPTH, {"x": X})
    assert expr.free == {X}
    assert in_torch(expr, torch.tensor(1.0)) == MAX_DEPTH + 1
