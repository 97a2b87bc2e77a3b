"""MLIR-like text for all three levels. `moec.ir.parse` reads a graph's text back."""

from __future__ import annotations

import json
from dataclasses import Field, fields
from typing import Any

from moec.ir import graph as g
from moec.ir import tile as t
from moec.ir.kernel import Buffer, Kernel, Nest, Program, Store
from moec.ir.schedule import GpuTiling
from moec.ir.text_expr import Writer, braced, inline


def to_text(ir: g.Graph | Program[Any]) -> str:
    return "\n".join(_graph(ir) if isinstance(ir, g.Graph) else _program(ir)) + "\n"


def attributes(kind: type[g.Op]) -> list[Field[Any]]:
    """The fields that an op's text gives between braces."""
    return [field for field in fields(kind) if field.name not in ("operands", "name", "declared")]


def _graph(graph: g.Graph) -> list[str]:
    names = {op: f"%{name}" for op, name in graph.names.items()}
    inputs = [f"  {names[op]}: {op.type}{_settings(op)}," for op in graph.inputs.values()]
    body = [line for op in graph.ops if not isinstance(op, g.Input) for line in _op(op, names)]
    return ["graph(", *inputs, *braced(")", [*body, f"return {', '.join(names[op] for op in graph.results.values())}"])]


def _op(op: g.Op, names: dict[g.Op, str]) -> list[str]:
    operands = [names[operand] for operand in op.operands]
    if isinstance(op, g.Map):
        return _map(op, names[op], operands)
    return [f"{names[op]} = {g.mnemonic(type(op))}({', '.join(operands)}){_settings(op)} : {op.type}"]


def _settings(op: g.Op) -> str:
    values = {field.name: getattr(op, field.name) for field in attributes(type(op))}
    given = ", ".join(f"{key} = {json.dumps(value)}" for key, value in values.items() if value is not None)
    return given and f" {{{given}}}"


def _map(op: g.Map, name: str, operands: list[str]) -> list[str]:
    inside = operands
    if len(set(operands)) < len(operands):  # a value given twice needs two names in the body
        inside = [f"%{argument.name}" for argument in op.arguments]
        operands = [f"{alias} = {operand}" for alias, operand in zip(inside, operands, strict=True)]
    writer = Writer([op.body], dict(zip(op.arguments, inside, strict=True)))
    header, result = f"{name} = map({', '.join(operands)})", writer.value(op.body)
    lines = braced(header, [*writer.lines, f"yield {result}"]) if writer.lines else [f"{header} {{ {result} }}"]
    return [*lines[:-1], f"{lines[-1]} : {op.type}"]


def _program(program: Program[Any]) -> list[str]:
    buffers = dict.fromkeys((*program.inputs, *program.outputs))
    body: list[str] = []
    for kernel in program.kernels:
        if isinstance(kernel, Kernel):
            buffers |= dict.fromkeys(store.place.buffer for nest in kernel.nests for store in nest.stores())
            body += _kernel(kernel)
        else:
            buffers |= dict.fromkeys(access.buffer for access in kernel.accesses())
            body += _tile_kernel(kernel)
    return braced(f"program(%tokens <= {program.max_tokens})", [*map(_buffer, buffers), *body])


def _buffer(buffer: Buffer) -> str:
    shape = " x ".join([*map(inline, buffer.shape), buffer.dtype])
    alignment = "" if buffer.aligned else ", unaligned"
    alignment += "" if buffer.stacked is None else f", stacked along {buffer.stacked}"
    return f"{buffer.kind} @{buffer.name} : memref<{shape}, strides {list(buffer.strides)}{alignment}>"


def _kernel(kernel: Kernel) -> list[str]:
    lines: list[str] = []
    for nest in kernel.nests:
        writer = Writer(nest.exprs())
        _nest(nest, writer)
        lines += writer.lines
    return braced(f"kernel @{kernel.name}", lines)


def _nest(nest: Nest, writer: Writer, done: int = 0) -> None:
    """Each range opens a region, since the next one's bounds may depend on it."""
    if done < len(nest.ranges):
        item = nest.ranges[done]
        bounds = f"[{writer.value(item.start)}, {writer.value(item.stop)})"
        problem = f' problem "{nest.problem.key}"' if nest.problem and not done else ""
        with writer.region(f"forall %{item.axis.name} in {bounds} as {item.axis.role}{problem}", item.axis):
            _nest(nest, writer, done + 1)
        return
    for part in nest.body:
        _nest(part, writer) if isinstance(part, Nest) else _store(part, writer)


def _store(store: Store, writer: Writer) -> None:
    writer.lines.append(f"store {writer.place(store.place)} = {writer.value(store.value)}")


def _tile_kernel(kernel: t.TileKernel) -> list[str]:
    writer = Writer(t.exprs(kernel.body))
    _body(kernel.body, writer)
    facts = f"grid {inline(kernel.grid)}"
    if isinstance(kernel.tiling, GpuTiling):
        facts += f" {kernel.tiling.backend} warps {kernel.tiling.warps}{' dependent' if kernel.dependent else ''}"
    return braced(f"kernel @{kernel.name} {facts}", writer.lines)


def _body(body: t.Body, writer: Writer) -> None:
    for item in body:
        match item:
            case t.For():
                start, stop, step = map(writer.value, t.operands(item))
                header = f"for %{item.var.name} in [{start}, {stop}) step {step}"
                with writer.region(f"{header} persistent" if item.persistent else header, item.var):
                    _body(item.body, writer)
            case t.If():
                with writer.region(item.header(writer.value(item.condition))):
                    _body(item.body, writer)
            case t.Accumulate():
                names, folds = ", ".join(f"%{result.name}" for result in item.results), item.folds
                header = f"{names} = fold {', '.join(fold.op for fold in folds)} {writer.fold_header(folds[0])}"
                with writer.region(header, folds[0].var):
                    _body(item.body, writer)
                    writer.lines.append(f"yield {', '.join(writer.value(fold.args[0]) for fold in folds)}")
                for result in item.results:
                    writer.call_it(result.name, result.value)
            case t.Let(name=""):  # it only asks for the value here
                writer.lines.append(f"early {writer.value(item.value)}")
            case t.Let():
                writer.define(item.name, item.value)
            case t.Instruction():
                lines = item.lines(writer.value, writer.place)
                writer.lines.extend(lines)
            case t.Sync():
                writer.lines.append(f"sync {item.kind}")
            case Store():
                _store(item, writer)
