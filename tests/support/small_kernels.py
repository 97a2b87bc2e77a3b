"""Hand-written kernels for testing the builder, the simulator and the launcher."""

import textwrap

from moec.backends.cuda.launch import IntParam, Launch, PointerParam, Region, Source, TensorMap, TensorMapParam
from moec.ir.dtype import BF16, F32, I32

HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n\n\n@triton.jit\n"


def kernel(body, *params, name="probe", warps=4, stages=3, dependent=False):
    signature = f"def {name}({', '.join(param.name for param in params)}):\n"
    text = HEADER + signature + textwrap.indent(textwrap.dedent(body).strip(), "    ") + "\n"
    return Source(name, text, params, warps, stages, dependent)


def pointer(name, dtype=F32, aligned=True):
    return PointerParam(name, dtype, aligned)


def whole(slot, tensor):
    return Region(slot, 0, tensor.nbytes)


ADD_ONE = kernel(
    """
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(y + i, tl.load(x + i, mask=i < n) + 1, mask=i < n)
    """,
    pointer("x"),
    pointer("y"),
    IntParam("n"),
    name="add_one",
)


def gemm(rows=128, columns=128, depth=512, flatten=True, loops=1, step="", aligned=True, **options):
    """A persistent `y = x[picks] @ w.T`, whose TMA store clips the last tile's rows. `step` ends each K step."""
    loop = f"""
    for tile in tl.range(tl.program_id(0), tl.cdiv(count, {rows}), tl.num_programs(0), flatten={flatten}):
        row = tile * {rows} + tl.arange(0, {rows})
        pick = tl.load(picks + row, mask=row < count, other=0)
        total = tl.zeros(({rows}, {columns}), tl.float32)
        for k in range(0, {depth}, 64):
            a = tl.load(x + pick[:, None].to(tl.int64) * {depth} + k + tl.arange(0, 64)[None, :])
            total = tl.dot(a, w.load([0, k]).T, total)
            {step}
        valid = tl.minimum(count - tile * {rows}, {rows})
        y.store([tile * {rows} + valid, {rows} - valid, 0], total.to(tl.bfloat16).reshape(1, {rows}, {columns}))
    """
    return kernel(
        "\n    tl.extra.cuda.gdc_wait()" * options.get("dependent", False) + loop * loops,
        pointer("x", BF16, aligned),
        TensorMapParam("w", BF16, (columns, 64)),
        IntParam("count"),
        TensorMapParam("y", BF16, (1, rows, columns)),
        pointer("picks", I32),
        name="gemm",
        **options,
    )


def gemm_launch(source, count, tokens, depth=512, blocks=2):
    """Slots: x, w, y and picks."""
    _, rows, columns = source.params[3].box
    w = TensorMap(Region(1, 0, columns * depth * 2), 0, (columns, depth), (depth, 1))
    y = TensorMap(Region(2, 0, count * columns * 2), -rows * columns, (count + 1, rows, columns), (columns, columns, 1))
    return Launch(source, blocks, (Region(0, 0, tokens * depth * 2), w, count, y, Region(3, 0, count * 4)))
