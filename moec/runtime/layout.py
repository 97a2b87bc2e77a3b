"""How a call's tensors stand for a graph's inputs, and what is wrong when they do not."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import replace

from moec.errors import InputError
from moec.ir.dtype import F8, F32, I32, I64, U8, DType
from moec.ir.expr import Expr, const
from moec.ir.formats import FORMATS, SUFFIXES, weight_of
from moec.ir.graph import ROW, Decode, Graph, Input, Op
from moec.ir.kernel import Buffer, View, dense, token_count
from moec.ir.layout import Layout


def supplied(graph: Graph, keyword: str) -> list[Input]:
    """The inputs that a keyword supplies."""
    return [graph.inputs[keyword]] if keyword in graph.inputs else graph.stacks.get(keyword, [])


def stack_axis(graph: Graph, keyword: str) -> int | None:
    """The dimension along which a keyword holds two inputs, if it does."""
    halves = supplied(graph, keyword)
    return halves[0].axis if len(halves) == 2 else None


def pairs(graph: Graph) -> list[tuple[str, str]]:
    """The names of the inputs that may come as one tensor."""
    return [(halves[0].name, halves[1].name) for halves in graph.stacks.values() if len(halves) == 2]


def keywords(graph: Graph) -> list[str]:
    """The usual keywords of a call."""
    stacked = {name: graph.inputs[name].stack or name for pair in pairs(graph) for name in pair}
    return list(dict.fromkeys(stacked.get(name, name) for name in graph.inputs))


def check_keywords(graph: Graph, given: list[str]) -> None:
    usual = keywords(graph)
    sources: dict[str, str] = {}
    for keyword in given:
        if not supplied(graph, keyword):
            close = difflib.get_close_matches(keyword, [name for name in usual if name not in given], 1)
            hint = f"; did you mean `{close[0]}`?" if close else f"; it takes {', '.join(usual)}"
            if keyword.endswith(SUFFIXES) and supplied(graph, weight_of(keyword)):
                hint = "; its spec has to name the weights' format, as `spec.quantized(format)` does"
            raise InputError(f"this layer has no use for `{keyword}`{hint}")
        for op in supplied(graph, keyword):
            if sources.setdefault(op.name, keyword) != keyword:
                raise InputError(f"`{sources[op.name]}` and `{keyword}` both supply `{op.name}`; pass one of them")
    missing = [op.name for op in graph.inputs.values() if op.name not in sources]
    if missing:
        whole = [key for key in usual if {op.name for op in supplied(graph, key)} <= set(missing)]
        covered = {op.name for key in whole for op in supplied(graph, key)}
        raise InputError(f"this layer also needs {', '.join(f'`{n}`' for n in whole + sorted(set(missing) - covered))}")


def expected_shape(graph: Graph, keyword: str) -> tuple[int | None, ...]:
    at, sizes = stack_axis(graph, keyword), tensor_shape(graph, supplied(graph, keyword)[0])
    return tuple(size and size * (2 if position == at else 1) for position, size in enumerate(sizes))


def tensor_shape(graph: Graph, op: Op) -> tuple[int | None, ...]:
    """Outside the kernels, rows are [token, slot]: the same number of them, in their sorted order. A scalar is [1]."""
    dims = (*graph.sort.operands[0].dims, *op.dims[1:]) if graph.sort and ROW in op.dims else op.dims
    *outer, last = [dim.size for dim in dims] or [1]
    form = FORMATS.get(op.type.element)
    return *outer, last // form.per_byte if form and last else last


def has_tokens(graph: Graph, keyword: str) -> bool:
    return supplied(graph, keyword)[0].type.per_token


def usual_dtype(graph: Graph, keyword: str, model: DType) -> DType:
    op = supplied(graph, keyword)[0]
    element = op.type.element
    if element == "index":
        return I64
    if packed := _packed_dtype(element):
        return packed
    if weight := next((user for user in graph.users[op] if isinstance(user, Decode)), None):
        return weight.format.parts[weight.operands.index(op) - 1].usual_dtype
    return F32 if op.usual else model


def _packed_dtype(element: str) -> DType | None:
    return FORMATS[element].dtype if element in FORMATS else {"e8m0": U8, "e4m3": F8, "u8": U8}.get(element)


def usual_layouts(graph: Graph, model: DType, table_rows: int = 2**17) -> dict[str, Layout]:
    """Contiguous, aligned tensors, for building kernels before any call. A lookup table gets `table_rows` rows."""
    layouts = {}
    for keyword in keywords(graph):
        first, *rest = expected_shape(graph, keyword)
        strides = dense(keyword, model, 1, *(size or 1 for size in rest)).strides
        shape = (None if has_tokens(graph, keyword) else first or table_rows, *rest)
        layouts[keyword] = normalized(Layout(usual_dtype(graph, keyword, model), shape, strides))
    return layouts


def normalized(layout: Layout) -> Layout:
    """A dimension of size 1 may have any stride. Give it the contiguous one, so that equal layouts share kernels."""
    strides, dense_stride = [], 1
    for size, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        strides.append(dense_stride if size == 1 else stride)
        dense_stride *= size or 1
    return replace(layout, strides=tuple(reversed(strides)))


def is_dense(layout: Layout) -> bool:
    """Whether a normalised layout is contiguous and aligned."""
    rest = (size or 1 for size in layout.shape[1:])
    return layout.aligned and layout.strides == dense("like", layout.dtype, 1, *rest).strides


def check_dtypes(graph: Graph, dtypes: Mapping[str, DType | None], names: Mapping[str, str]) -> DType:
    """The model's dtype. `names` spells each tensor's dtype as the caller knows it."""
    lead = next(iter(dtypes))
    model = dtypes[lead]
    if model is None or not model.computes:
        raise InputError(f"`{lead}` is {names[lead]}; moec computes in bfloat16, float16 or float32")
    for keyword, dtype in dtypes.items():
        element = supplied(graph, keyword)[0].type.element
        if (packed := _packed_dtype(element)) and dtype != packed:
            raise InputError(f"`{keyword}` is {names[keyword]}, but {element} is stored as {packed.name}")
        if element == "model" and dtype in (F8, U8):
            raise InputError(f"`{keyword}` is packed, so it needs `{keyword}_scale` and a spec that names its format")
        if element == "model" and dtype != model:
            raise InputError(
                f"`{keyword}` is {names[keyword]}, but `{lead}` is {names[lead]}; convert one, or use autocast"
            )
        if element == "index" and dtype not in (I32, I64):
            raise InputError(f"`{keyword}` is {names[keyword]}, and must be int32 or int64")
        if element == "f32" and not (dtype and dtype.computes):
            raise InputError(f"`{keyword}` is {names[keyword]}, and must be bfloat16, float16 or float32")
    return model


def _in_words(codes: Buffer) -> Buffer:
    """4-bit codes are decoded eight to a register, where their strides allow."""
    *outer, inner = codes.strides
    if codes.dtype != U8 or not codes.aligned or inner != 1 or any(stride % 4 for stride in outer):
        return codes
    shape, strides = (*codes.shape[:-1], codes.shape[-1] // 4), (*(stride // 4 for stride in outer), 1)
    return replace(codes, dtype=I32, shape=shape, strides=strides)


def views(graph: Graph, layouts: Mapping[str, Layout], max_tokens: int) -> tuple[dict[str, View], list[str]]:
    """Where each input lies, and the keyword whose tensor each distinct buffer starts in."""
    found: dict[str, View] = {}
    owners = []
    for keyword, layout in sorted(layouts.items(), key=lambda item: not item[1].twin):
        ops = supplied(graph, keyword)
        if ops[0].name in found:
            continue
        shape: list[Expr] = [token_count(max_tokens) if size is None else const(size) for size in layout.shape]
        strides, name, pair, at = list(layout.strides), keyword, [op.name for op in ops], None
        if ROW in ops[0].dims:
            shape[:2], strides[:2] = [shape[0] * shape[1]], [strides[1]]
        elif (at := stack_axis(graph, keyword)) is not None:
            shape[at : at + 1] = const(2), shape[at] // 2
            strides.insert(at, strides[at] * (ops[0].dims[at].size or 1))
        elif layout.twin:
            name, at = ops[0].stack or name, ops[0].axis or 0
            pair = [op.name for op in graph.stacks[name]]
            shape.insert(at, const(2))
            strides.insert(at, layout.twin)
        buffer = Buffer(name, layout.dtype, tuple(shape), tuple(strides), "input", layout.aligned, at)
        if ops[0].type.element in FORMATS:
            buffer = _in_words(buffer)
        found |= {input_name: View(buffer, half) for half, input_name in enumerate(pair)}
        owners.append(keyword)
    return found, owners
