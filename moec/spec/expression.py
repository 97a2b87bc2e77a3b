"""Activations and scores, from text to scalar expressions. The text is parsed and never evaluated."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Mapping
from functools import partial, reduce
from operator import mul

from moec.errors import SpecError
from moec.ir.expr import Const, Expr, call, const, walk
from moec.ir.functions import FUNCTIONS
from moec.spec.checks import choice, number, show

MAX_LENGTH = 2000
MAX_DEPTH = 100
MAX_POWER = 8

_ARITHMETIC: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
_COMPARISONS: dict[type, Callable[[Expr, Expr], Expr]] = {
    ast.Lt: lambda a, b: a < b,
    ast.LtE: lambda a, b: a <= b,
    ast.Gt: lambda a, b: a > b,
    ast.GtE: lambda a, b: a >= b,
    ast.Eq: partial(call, "eq"),
    ast.NotEq: partial(call, "ne"),
}
_TOO_DEEP = f"the expression is more than {MAX_DEPTH} operations deep"


def parse(text: str, variables: Mapping[str, Expr]) -> Expr:
    """The expression that `text` spells, with `variables` in place of its names."""
    if len(text) > MAX_LENGTH:
        raise SpecError(f"the expression has {len(text)} characters, and the limit is {MAX_LENGTH}")
    if "#" in text:  # once the lines are joined, a comment would swallow all that follow it
        raise SpecError("an expression cannot hold a comment")
    source = " ".join(text.split())
    if not source:
        raise SpecError("the expression is empty")
    try:
        tree = ast.parse(source, mode="eval")
    except (SyntaxError, ValueError) as error:
        raise SpecError(f"the expression does not parse: {error.args[0]}") from None
    except (RecursionError, MemoryError):
        raise SpecError(_TOO_DEEP) from None
    result = _Builder(source, variables).value(tree.body, 0)

    # A function expands to several operations, so the result may be deeper than its text.
    given = set(variables.values())
    depths: dict[Expr, int] = {}
    for node in walk(result):
        depths[node] = 0 if node in given else max((depths[arg] + 1 for arg in node.args), default=0)
    if depths[result] > MAX_DEPTH:
        raise SpecError(_TOO_DEEP)
    return result


class _Builder:
    def __init__(self, source: str, variables: Mapping[str, Expr]) -> None:
        self.source = source
        self.variables = variables

    def refuse(self, node: ast.expr, reason: str) -> SpecError:
        return SpecError(f"{show(ast.get_source_segment(self.source, node))} {reason}")

    def value(self, node: ast.expr, depth: int) -> Expr:
        if depth > MAX_DEPTH:
            raise SpecError(_TOO_DEEP)
        depth += 1
        match node:
            case ast.Constant(value):
                return const(number("a constant", value))
            case ast.Name(name) if name in FUNCTIONS and name not in self.variables:
                raise self.refuse(node, f"is a function: call it, as in {name}({next(iter(self.variables), 'x')})")
            case ast.Name(name):
                return self.variables[choice("variable", name, self.variables)]
            case ast.UnaryOp(ast.USub(), operand):
                return -self.value(operand, depth)
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.value(operand, depth)
            case ast.BinOp(left, ast.Pow(), right):
                return self.power(node, self.value(left, depth), self.value(right, depth))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return call(_ARITHMETIC[type(op)], self.value(left, depth), self.value(right, depth))
            case ast.BinOp(_, ast.BitXor()):
                raise self.refuse(node, "uses ^: write a power with **")
            case ast.Call(ast.Name(name)):
                return self.apply(node, choice("function", name, FUNCTIONS), depth)
            case ast.Call(ast.Attribute(_, name)):
                raise self.refuse(node, f"calls an attribute: write functions bare, as in {name}(...)")
            case ast.Compare() | ast.IfExp():
                raise self.refuse(node, "is not a number: choose between values with where(a < b, then, otherwise)")
        raise self.refuse(node, "is not allowed: use numbers, variables, + - * / ** and calls of functions")

    def condition(self, node: ast.expr, depth: int) -> Expr:
        match node:
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
                return _COMPARISONS[type(op)](self.value(left, depth), self.value(right, depth))
        raise self.refuse(node, "is not a condition: where takes one comparison, with < <= > >= == or !=")

    def apply(self, node: ast.Call, name: str, depth: int) -> Expr:
        signature = inspect.signature(FUNCTIONS[name])
        keywords = {keyword.arg or "**": keyword.value for keyword in node.keywords}
        if len(keywords) < len(node.keywords):
            raise self.refuse(node, "repeats a keyword")
        try:
            bound = signature.bind(*node.args, **keywords)
        except TypeError:
            raise self.refuse(node, f"does not fit {name}({', '.join(signature.parameters)})") from None
        for parameter, argument in bound.arguments.items():
            bound.arguments[parameter] = (self.condition if parameter == "condition" else self.value)(argument, depth)
        return FUNCTIONS[name](*bound.args, **bound.kwargs)

    def power(self, node: ast.expr, base: Expr, exponent: Expr) -> Expr:
        if not isinstance(exponent, Const) or abs(exponent.value) not in (0.5, *range(1, MAX_POWER + 1)):
            raise self.refuse(node, f"needs a constant exponent: ±0.5, or an integer from ±1 to ±{MAX_POWER}")
        size = abs(exponent.value)
        result = call("sqrt", base) if size == 0.5 else reduce(mul, [base] * int(size))
        return result if exponent.value > 0 else 1.0 / result
