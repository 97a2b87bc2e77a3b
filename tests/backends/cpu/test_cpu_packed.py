"""Packed weights in each form of the CPU back end: every code, through each way that a product decodes."""

import itertools
from functools import partial

import pytest
import torch

pytest.importorskip("tvm")

import moec
from moec.backends.cpu import decode, instruction_sets
from moec.ir import graph as g
from moec.ir.dtype import F8
from moec.ir.formats import FORMATS
from moec.ir.interpret import code_values, dequantize
from moec.ir.problem import Kind
from moec.ir.schedule import Schedule, Tiling
from tests.support.cpu_isas import runnable
from tests.support.machines import EVERYTHING, assert_exact, offset

# A row's last span overlaps the one before it, in a chunk of its own. FP8's rows end in part of a run too.
OUT, GROUPS = 134, 9
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
VALUES = {
    "fp8": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float(),
    "mxfp4": torch.tensor(E2M1 + [-value for value in E2M1]),
    "nvfp4": torch.tensor(E2M1 + [-value for value in E2M1]),
    "int4": torch.arange(-8.0, 8.0),
}


def packed(name):
    """The op's tensors, and the weights that they stand for. Each code is at each position, and two rows hold a NaN."""
    form, values = FORMATS[name], VALUES[name.partition("_")[0]]
    group = form.block[1] if form.per_byte > 1 else 32
    generator, width = (
        torch.Generator().manual_seed(0),
        {16: 19, 32: GROUPS, 64: 5, 128: 3}[group] * group + 5 * (form.dtype == F8),
    )
    finite = values.isfinite().nonzero()[:, 0]
    codes = finite[(torch.randint(256, (width,), generator=generator) + torch.arange(OUT)[:, None]) % len(finite)]
    shape, tensors = form.scale_shape(OUT, width), {}
    if form.scale_dtype == F8:
        stored = torch.randint(0x7F, shape, generator=generator, dtype=torch.uint8)
        stored[3, 1] = stored[-1, -1] = 0x7F
        stored, tensors["weight_scale_2"] = stored.view(torch.float8_e4m3fn), torch.tensor([[0.375]])
        scales = stored.float() * 0.375
    elif form.scale_dtype:
        stored = torch.randint(110, 130, shape, generator=generator, dtype=torch.uint8)
        stored[3, 1] = stored[-1, -1] = 255
        scales = stored.view(torch.float8_e8m0fnu).float()
    else:
        stored = scales = torch.rand(shape, generator=generator).add(0.5).bfloat16()
    if form.dtype == F8:
        codes[3, 40], codes[-1, -1] = 0x7F, 0xFF
    weights, (rows, columns) = values[codes], form.parts[0].block_of(OUT, width)
    if form.zero_points:
        tensors["weight_zero"] = torch.randint(16, shape, generator=generator, dtype=torch.uint8)
        weights = codes.float() - tensors["weight_zero"].repeat_interleave(columns, 1)
    weights = weights * scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:OUT, :width]
    codes = codes if form.per_byte == 1 else codes[:, 0::2] | codes[:, 1::2] << 4
    return tensors | dict(weight=codes.to(torch.uint8).view(form.dtype.to_torch()), weight_scale=stored), weights


def product(name, width, **tiling):
    hidden = g.Dim("hidden", width)
    codes = g.tensor("weight", g.Dim("out", OUT), hidden, element=g.Element(name))
    parts = [g.Input((), kind, name=f"weight{end}") for end, kind in g.part_types(codes.type).items()]
    weight = g.Decode((codes, *parts))
    y = g.elementwise(lambda y: y, g.Linear((g.tensor("x", g.TOKEN, hidden), weight)), element=g.Element.model)
    tiling = Tiling(**{"rows": 16, "cols": 128, "depth": 256} | tiling)
    return moec.compile(g.Graph({"y": y}), "cpu", schedule=Schedule("stream", dict.fromkeys(Kind, tiling), tiling.rows))


def assert_same(out, weights):
    """As the product of an identity and the weights, where a NaN spreads along its sum."""
    expected = weights.masked_fill(weights.isnan().any(0), torch.nan).to(out.dtype)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


def assert_decodes(name, dtype, arrange=lambda tensor: tensor, shares=(16, 5, 6, 7), backward=False, **tiling):
    tensors, weights = packed(name)
    op = partial(product(name, weights.shape[1], **tiling), **{key: arrange(it) for key, it in tensors.items()})
    rows = torch.eye(weights.shape[1], dtype=dtype)
    for share in shares:  # many rows share a panel, and few decode as they go
        padded = torch.cat([rows, rows[: -len(rows) % share]])
        assert_same(torch.cat([op(part) for part in padded.split(share)])[: len(rows)], weights.T)
    if backward:
        x = rows[:OUT].requires_grad_()
        assert_same(torch.autograd.grad(op(x), x, rows[:OUT, :OUT].contiguous())[0], weights)


# Only bf16 takes a way of its own, and only where the form multiplies pairs.
SAMPLE = [(form, name, torch.float32) for form in instruction_sets.INSTRUCTION_SETS for name in VALUES]
SAMPLE += [
    ("avx512", "int4", torch.bfloat16),
    ("avx512", "fp8_32", torch.bfloat16),
    ("avx512", "int4_128_zp", torch.bfloat16),
    ("avx2", "int4_zp", torch.float32),
    ("avx2", "fp8_channel", torch.float16),
]
BACKWARD = [("avx2", "fp8", torch.float32), ("avx512", "int4", torch.bfloat16)]
CASES = itertools.product(instruction_sets.INSTRUCTION_SETS, FORMATS, [torch.bfloat16, torch.float16, torch.float32])


@pytest.mark.parametrize(("form", "name", "dtype"), list(CASES) if EVERYTHING else SAMPLE, ids=str)
def test_every_code_is_exact_in_each_form(form, name, dtype, use_isa):
    use_isa(runnable(form))
    assert_decodes(name, dtype, backward=EVERYTHING or (form, name, dtype) in BACKWARD)


@pytest.mark.parametrize("arrange", [offset, lambda tensor: tensor.T.contiguous().T], ids=["unaligned", "transposed"])
def test_codes_and_scales_are_read_where_they_lie(arrange):
    assert_decodes("mxfp4", torch.float32, arrange)


@pytest.mark.parametrize("tiling", [{"cols": 1}, {"depth": 1}], ids=str)
def test_a_thin_tile_decodes_the_same(tiling):
    assert_decodes("int4", torch.float32, shares=[16], **tiling)


@pytest.mark.parametrize("name", ["int4", "transposed"])
def test_batch_invariance_holds_where_few_rows_would_round_differently(name, use_isa):
    use_isa(runnable("avx512"))
    hidden = g.Dim("hidden", 32 * GROUPS)
    if name in FORMATS:
        weights = packed(name)[0]
        graph = product(name, hidden.size).definition.layer
    else:
        weights = {"weight": torch.randn(hidden.size, OUT, dtype=torch.bfloat16).T}
        graph = g.Graph(
            {"y": g.Linear((g.tensor("x", g.TOKEN, hidden), g.tensor("weight", g.Dim("out", OUT), hidden)))}
        )
    op, x = moec.compile(graph, "cpu", batch_invariant=True), torch.randn(12, hidden.size, dtype=torch.bfloat16)
    assert_exact(op, {"x": x, **weights})
    assert torch.equal(torch.cat([op(row, **weights) for row in x.split(1)]), op(x, **weights))


@pytest.mark.parametrize("name", ["int4", "mxfp4"])
def test_codes_keep_their_values_where_subnormals_are_flushed(name):
    codes = torch.tensor([[0x10 + 0x22 * n for n in range(8)] * 2], dtype=torch.uint8)
    scale = torch.tensor([[127]], dtype=torch.uint8) if name == "mxfp4" else torch.ones(1, 1)
    code_values.cache_clear()
    decode._values.cache_clear()
    torch.set_flush_denormal(True)
    try:
        reference, table = dequantize(name, codes, scale), decode._values(FORMATS[name])
        assert not torch.tensor(1e-40) * 2  # they are still flushed
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(reference[0, :16], VALUES[name]) and torch.equal(table[:32:2], VALUES[name])
