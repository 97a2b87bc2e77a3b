"""A graph from its text.

    graph(
      %x: tensor<token x hidden:64 x model>,            // a comment runs to the end of its line
      %w: tensor<inner:32 x hidden:64 x model>,
    ) {
      %z = linear(%x, %w) : tensor<token x inner:32 x f32>
      %top = reduce(%z) {kind = "max"}
      %y = map(%z, %m = %top) {
        %d = %z - %m
        yield %d * sigmoid(%d)
      } : model
      return %y
    }

A result's type may be left out, or cut down to its element; whatever is given is checked. A `map` gives f32 unless
its type says otherwise. Its body reads the operands by name, with + - * / < <= > >= == != & | and calls of the scalar
operations; a dtype such as `f32(...)` casts. Text is held to `MAX_LENGTH` characters, `MAX_NESTING` open brackets and
`MAX_DEPTH` operations in a chain.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING
from functools import cache, partial
from typing import Any

import pyparsing as pp

from moec.errors import IRError, MoecError
from moec.ir import graph as g
from moec.ir.dtype import DType
from moec.ir.exchange import EXCHANGE_OPS
from moec.ir.expr import ARITY, Const, Expr, bitcast, call, cast, const
from moec.ir.text import attributes
from moec.ir.text_expr import INFIX
from moec.ir.verify import verify

MAX_LENGTH, MAX_NESTING, MAX_DEPTH = 100_000, 24, 128

Functions = Mapping[str, Callable[..., Expr]]

_OPS = {g.mnemonic(kind): kind for kind in (*g.OPS, *EXCHANGE_OPS)}
_WORDS = {"true": True, "false": False, "inf": float("inf"), "nan": float("nan")}
_SYMBOLS = {symbol: (op, binding) for op, (symbol, binding) in INFIX.items()}
_MIRRORED = {">": "<", ">=": "<="}
_PRIMITIVES: Functions = {
    **{op: partial(call, op) for op in ARITY if not op.endswith("cast")},
    **{str(dtype): lambda x, /, dtype=dtype: cast(x, dtype) for dtype in DType},
    **{f"bitcast_{dtype}": lambda x, /, dtype=dtype: bitcast(x, dtype) for dtype in DType},
}
_ATTRIBUTE_FORMS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "int": ("an integer", lambda value: isinstance(value, int)),
    "int | None": ("an integer", lambda value: isinstance(value, int)),
    "str": ("a quoted string", lambda value: isinstance(value, str)),
    "str | None": ("a quoted string", lambda value: isinstance(value, str)),
    "tuple[int, int, int] | None": ("three integers, as in [8, 4, 2]", lambda v: isinstance(v, tuple) and len(v) == 3),
}


def parse_graph(text: str, functions: Functions | None = None) -> g.Graph:
    """The verified graph. Its maps may also call `functions`, such as `moec.spec.expression.FUNCTIONS`."""
    text = _prepared(text)
    try:
        inputs, ops, results = _grammar().parse_string(text, parse_all=True)
    except pp.ParseBaseException as error:
        found = text[error.loc :].split(maxsplit=1)[:1]
        what = f"{error.msg[0].lower()}{error.msg[1:]}, found {repr(found[0][:20]) if found else 'the end'}"
        raise IRError(f"line {error.lineno}: {what}") from None
    reader = _Reader(text, {**(functions or {}), **_PRIMITIVES})
    values: dict[str, g.Op] = {}
    for item in (*inputs, *ops):
        with reader.at(item):
            _define(values, item.name, reader.op(item, values) if item.kind else _input(item))
    with reader.at(results):
        if len(set(results)) < len(results):
            raise IRError("a result is returned twice")
        graph = g.Graph({name: _lookup(values, name) for name in results})
        verify(graph)
    return graph


def _prepared(text: str) -> str:
    """The text with no comments, once it is known to be within the limits."""
    if len(text) > MAX_LENGTH:
        raise IRError(f"the text has {len(text)} characters, and the limit is {MAX_LENGTH}")
    text = re.sub(r"//.*", "", re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))
    nesting = 0
    for bracket in re.finditer(r"[()]", text):
        nesting = nesting + 1 if bracket[0] == "(" else max(0, nesting - 1)
        if nesting > MAX_NESTING:
            raise IRError(f"line {pp.lineno(bracket.start(), text)}: brackets nest more than {MAX_NESTING} deep")
    return text


@cache
def _grammar() -> pp.ParserElement:
    """Only the syntax. After a `-`, a mismatch is reported where it is, and nothing is tried again."""
    skip = pp.Suppress

    def listed(item: pp.ParserElement) -> pp.ParserElement:
        return pp.DelimitedList(item, allow_trailing_delim=True)

    def located(item: pp.ParserElement) -> pp.ParserElement:
        return item.add_parse_action(lambda _, position, found: found[0].__setitem__("position", position))

    word = pp.Regex(r"[A-Za-z_][A-Za-z0-9_]*").set_name("a name")
    name = pp.Regex(r"%[A-Za-z0-9_]+").set_name("a value such as %x").set_parse_action(lambda found: found[0][1:])
    integer = pp.Regex(r"-?[0-9]{1,19}(?![0-9.])").set_name("an integer").set_parse_action(lambda found: int(found[0]))
    equals = skip(pp.Regex("=(?!=)").set_name("'='"))

    dim = pp.Group(word + pp.Opt(skip(":") - integer))
    tensor = skip(pp.Keyword("tensor")) - skip("<") - pp.DelimitedList(dim, pp.Keyword("x")) - skip(">")
    declared = pp.Group((tensor | pp.Group(word)).set_name("a type"))

    # An expression is a flat list of operands and symbols, so that each bracket costs one level of recursion.
    chain = pp.Forward()
    expression = pp.Group(chain)
    number = pp.Regex(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
    applied = word("function") + skip("(") - pp.Group(listed(expression))("arguments") - skip(")")
    bracketed = skip("(") - expression("inner") - skip(")")
    atom = name("value") | applied | word("word") | bracketed
    operand = pp.Group(number("number") | pp.Opt(pp.Literal("-")("negated")) + atom).set_name("an expression")
    chain <<= operand + pp.ZeroOrMore(pp.one_of([*_SYMBOLS, *_MIRRORED]) - operand)
    local = located(pp.Group(name("name") + equals - expression("value")))
    result = located(pp.Group(pp.Opt(skip(pp.Keyword("yield"))) + expression("value")))
    body = skip("{") - pp.Group(pp.ZeroOrMore(local) + result)("body") - skip("}")

    triple = (skip("[") - listed(integer) - skip("]")).set_parse_action(lambda found: [tuple(found)])
    setting = pp.Group(word - equals - (integer | pp.QuotedString('"') | triple).set_name("an attribute's value"))
    settings = skip("{") - pp.Group(listed(setting))("settings") - skip("}")

    def operands(item: pp.ParserElement) -> pp.ParserElement:
        return skip("(") - pp.Group(listed(pp.Group(item)))("operands") - skip(")")

    mapped = pp.Keyword("map")("kind") - operands(name + pp.Opt(equals - name)) - body
    other = word("kind") - operands(name) - pp.Opt(settings)
    op = pp.Group(name("name") - equals - (mapped | other).set_name("an op") - pp.Opt(skip(":") - declared("type")))
    parameter = pp.Group(name("name") - skip(":") - declared("type") - pp.Opt(settings))
    returned = pp.Group(skip(pp.Keyword("return").set_name("an op or 'return'")) - listed(name))
    header = (
        skip(pp.Keyword("graph").set_name("'graph'")) - skip("(") - pp.Group(listed(located(parameter))) - skip(")")
    )
    whole = header - skip("{") - pp.Group(pp.ZeroOrMore(located(op))) - located(returned) - skip("}")
    return whole.parse_with_tabs()


def _define(values: dict[str, Any], name: str, value: Any) -> None:
    if name in values:
        raise IRError(f"%{name} is defined twice")
    values[name] = value


def _lookup(values: Mapping[str, Any], name: str, where: str = "") -> Any:
    if name not in values:
        raise IRError(f"%{name[:50]} is not defined{where}")
    return values[name]


def _choose(what: str, name: str, options: Mapping[str, Any]) -> Any:
    if name not in options:
        known = ", ".join(option for option in options if not option.startswith("bitcast")) or "none"
        raise IRError(f"unknown {what} `{name[:50]}`; the choices are {known}")
    return options[name]


def _element(written: pp.ParseResults) -> g.Element:
    return _choose("element", ":".join(map(str, written[-1])), g.Element.__members__)


def _type(written: pp.ParseResults) -> g.Type:
    return g.Type(tuple(g.Dim(*dim) for dim in written[:-1]), _element(written))


def _input(item: pp.ParseResults) -> g.Input:
    declared = _type(item.type)
    return g.tensor(item.name, *declared.dims, element=declared.element, **_settings(item, g.Input))


def _settings(item: pp.ParseResults, kind: type[g.Op]) -> dict[str, Any]:
    fields, given = {field.name: field for field in attributes(kind)}, {}
    for key, value in item.settings:
        form, fits = _ATTRIBUTE_FORMS[_choose(f"attribute of {g.mnemonic(kind)}", key, fields).type]
        if key in given or not fits(value):
            raise IRError(f"`{key}` must be given once, as {form}")
        given[key] = value
    for key, field in fields.items():
        if key not in given and field.default is MISSING:
            raise IRError(f"{item.kind} needs the attribute `{key}`")
    return given


class _Reader:
    def __init__(self, text: str, functions: Functions) -> None:
        self.text, self.functions = text, functions
        self.position = 0
        self.depths: dict[Expr, int] = {}

    @contextmanager
    def at(self, item: pp.ParseResults) -> Iterator[None]:
        """Blame the item's line for an error, or the line within it that `position` has moved to."""
        self.position = item.position
        try:
            yield
        except (MoecError, ZeroDivisionError) as error:
            raise IRError(f"line {pp.lineno(self.position, self.text)}: {error}") from None

    def op(self, item: pp.ParseResults, values: Mapping[str, g.Op]) -> g.Op:
        kind = _choose("op", item.kind, _OPS)
        operands = tuple(_lookup(values, names[-1]) for names in item.operands)
        name = "" if item.name.isdigit() else item.name
        if kind is g.Map:
            body = self.body(item, operands)
            op = g.Map(operands, body, _element(item.type) if item.type else g.Element.f32, name=name)
        else:
            op = kind(operands, name=name, **_settings(item, kind))
        if item.type:
            declared = _type(item.type) if len(item.type) > 1 else g.Type(op.dims, _element(item.type))
            if declared != op.type:
                raise IRError(f"%{item.name} is declared as {declared}, but {item.kind} gives {op.type}")
        return op

    def body(self, item: pp.ParseResults, operands: tuple[g.Op, ...]) -> Expr:
        scope: dict[str, Expr] = {}
        for position, (names, operand) in enumerate(zip(item.operands, operands, strict=True)):
            _define(scope, names[0], g.argument(position, operand))
        for line in item.body:
            self.position = line.position
            value = self.expression(line.value, scope)
            if line.name:
                _define(scope, line.name, value)
        self.position = item.position
        return value

    def expression(self, parts: pp.ParseResults, scope: Mapping[str, Expr]) -> Expr:
        """Operator precedence, by the shunting-yard method."""
        values: list[Expr] = [self.operand(parts[0], scope)]
        waiting: list[str] = []

        def meaning(symbol: str) -> tuple[str, int]:
            return _SYMBOLS[_MIRRORED.get(symbol, symbol)]

        def apply_down_to(binding: int) -> None:
            while waiting and meaning(waiting[-1])[1] >= binding:
                symbol, b, a = waiting.pop(), values.pop(), values.pop()
                values.append(self.checked(call(meaning(symbol)[0], *((b, a) if symbol in _MIRRORED else (a, b)))))

        for symbol, operand in zip(parts[1::2], parts[2::2], strict=True):
            apply_down_to(meaning(symbol)[1])
            waiting.append(symbol)
            values.append(self.operand(operand, scope))
        apply_down_to(0)
        return values[0]

    def operand(self, item: pp.ParseResults, scope: Mapping[str, Expr]) -> Expr:
        if item.number:
            whole = re.fullmatch(r"-?[0-9]{1,30}", item.number)
            value = const(int(item.number) if whole else float(item.number))
        elif item.function:
            function = _choose("function", item.function, self.functions)
            arguments = [self.expression(argument, scope) for argument in item.arguments]
            try:
                inspect.signature(function).bind(*arguments)
            except TypeError:
                raise IRError(f"{item.function} does not take {len(arguments)} operands") from None
            value = function(*arguments)
        elif item.word:
            if item.word not in _WORDS:
                raise IRError(f"`{item.word[:50]}` is not a value: the names of values begin with %")
            value = const(_WORDS[item.word])
        elif item.value:
            value = _lookup(scope, item.value, " in this map, which reads only its operands")
        else:
            value = self.expression(item.inner, scope)
        return self.checked(-value if item.negated else value)

    def checked(self, value: Expr) -> Expr:
        if isinstance(value, Const) and not value.dtype.floating and not -(2**63) <= value.value < 2**63:
            raise IRError("an integer does not fit in 64 bits")
        if self.depth(value) > MAX_DEPTH:
            raise IRError(f"the expression is more than {MAX_DEPTH} operations deep")
        return value

    def depth(self, value: Expr) -> int:
        if value not in self.depths:
            self.depths[value] = max((self.depth(arg) + 1 for arg in value.args), default=0)
        return self.depths[value]
