"""An elementwise torch function as the text of a spec's expression."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moec.errors import SpecError
from moec.ir.dtype import BOOL
from moec.ir.expr import Call, Const, Expr, is_call, walk
from moec.ir.functions import FUNCTIONS
from moec.ir.text_expr import INFIX
from moec.tracing.layer import apart, place_of
from moec.tracing.nodes import Notes, Refusal, Value
from moec.tracing.rules import RULES
from moec.tracing.tracer import Tracer, Unsupported

_NAMED = ("relu", "silu", "gelu", "gelu_tanh", "softplus")  # written by name, wherever an expression is one
_LONGEST = 10_000  # text repeats a shared value, so it can double with each step


def activation_text(function: Callable[..., Any]) -> str:
    """Of a function of `g` and `u`, or of `u` alone."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:  # one of torch's built-in functions
        return expression_text(function, ["u"])
    needed = [one for one in parameters if one.default is one.empty and one.kind <= one.POSITIONAL_OR_KEYWORD]
    return expression_text(function, ["g", "u"] if len(needed) > 1 else ["u"])


def expression_text(function: Callable[..., Any], names: Sequence[str]) -> str:
    """Of a function that takes a tensor for each name. A softmax of its one argument is "softmax"."""
    try:
        return apart(_traced_text, function, names)
    except Unsupported as error:
        raise SpecError(str(error)) from None


def _traced_text(function: Callable[..., Any], names: Sequence[str]) -> str:
    tracer = Tracer(Notes([3], merges=True), RULES, torch.float32, place_of(function))
    first = tracer.value(tracer.argument(names[0], [8], torch.float32, True))
    others = [
        tracer.notes.add("input", (), tracer.notes.node(first.expr).dims, first.expr.dtype).var for _ in names[1:]
    ]
    variables = dict(zip((first.expr, *others), names, strict=True))
    result = tracer.run(lambda: function(*(tracer.holding(Value(var, first.axes), torch.float32) for var in variables)))
    try:
        value = tracer.value(result) if isinstance(result, Tensor) else None
    except Refusal as refusal:
        raise Unsupported(f"{tracer.home}: it {refusal}") from None
    if value and value.axes == first.axes and tracer.softmaxes.get(value.expr) is first.expr:
        return "softmax"
    if not value or value.axes != first.axes or not value.expr.free <= variables.keys():
        sites = [node.site for node in tracer.notes.nodes.values() if node.kind not in ("input", "map")]
        raise Unsupported(
            f"{(sites or [tracer.home])[0]}: a spec's function works on each element alone; "
            "for anything else, write the layer in torch and pass it to moec.compile"
        )
    return ast.unparse(ast.parse(_spelled(value.expr * 1.0, variables)))  # which drops needless brackets


def _spelled(root: Expr, variables: Mapping[Expr, str]) -> str:
    texts, named = dict(variables), dict[Expr, str]()
    for node in walk(root):
        if node.dtype == BOOL:
            continue
        texts[node] = text = texts.get(node) or named.get(node) or _text(node, texts)
        if len(text) > _LONGEST:
            raise SpecError("the function is too long for an expression; write the layer in torch, for moec.compile")
        if node.free and node.dtype.floating:
            named |= {FUNCTIONS[name](node): f"{name}({text})" for name in _NAMED}
    return texts[root]


def _text(node: Expr, texts: Mapping[Expr, str]) -> str:
    if isinstance(node, Const):
        return f"({float(node.value)!r})"
    assert isinstance(node, Call)
    if node.op == "where":
        return _chosen(node.args[0], texts[node.args[1]], texts[node.args[2]], texts)
    if node.op == "cast":
        return _chosen(node.args[0], "1.0", "0.0", texts) if node.args[0].dtype == BOOL else texts[node.args[0]]
    args = [texts[arg] for arg in node.args]
    if node.op in INFIX:
        return f"({args[0]} {INFIX[node.op][0]} {args[1]})"
    return f"(-{args[0]})" if node.op == "neg" else f"{node.op}({', '.join(args)})"


def _chosen(condition: Expr, then: str, otherwise: str, texts: Mapping[Expr, str]) -> str:
    """An expression's `where` takes one comparison, so other conditions become nested ones."""
    if not isinstance(condition, Call) or condition.op in ("xor", "where") or len(then + otherwise) > _LONGEST:
        raise SpecError("the function has a condition that expressions lack; they compare, and join with & | ~")
    first, second = condition.args[0], condition.args[-1]
    if is_call(condition, "not"):
        return _chosen(first, otherwise, then, texts)
    if is_call(condition, "and"):
        return _chosen(first, _chosen(second, then, otherwise, texts), otherwise, texts)
    if is_call(condition, "or"):
        return _chosen(first, then, _chosen(second, then, otherwise, texts), texts)
    return f"where({texts[first]} {INFIX[condition.op][0]} {texts[second]}, {then}, {otherwise})"
