"""4-bit codes that are decoded in pairs: the model of their PTX, every code's value, and the counts of their loops."""

import pytest
import torch

import moec
from moec.backends.cuda.audit import _k_steps
from moec.backends.cuda.build import build
from moec.backends.cuda.launch import Launch
from moec.backends.cuda.launcher import Launcher
from moec.backends.cuda.sass import Code, disassemble
from moec.backends.cuda.simulate import simulate
from moec.backends.cuda.triton.registers import PERMUTE
from moec.checkpoints.packing import pack_all
from moec.errors import SimulationError
from moec.ir.dtype import BF16, I32, U8
from moec.ir.formats import FORMATS
from moec.ir.interpret import dequantize
from moec.ir.target import load_target
from moec.runtime.definition import Definition
from moec.runtime.layout import usual_layouts
from tests.support.machines import EVERYTHING, GPU, SIMULATED, assert_exact, schedule_in
from tests.support.small_kernels import kernel, pointer, whole

COUNT = 2**14
FOUR_BIT = [name for name, form in FORMATS.items() if form.per_byte == 2]
WHERE = pytest.mark.parametrize("where", [SIMULATED, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str)


def executed(where, text, *operands):
    names = "abc"[: len(operands)]
    body = f"""
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    args = [{", ".join(f"tl.load({name} + i)" for name in names)}]
    tl.store(y + i, tl.inline_asm_elementwise("{text}", "=r{",r" * len(names)}", args, tl.int32, True, 1))
    """
    source = kernel(body, *(pointer(name, I32) for name in (*names, "y")))
    tensors = [one.view(torch.int32).to(where.device) for one in (*operands, torch.zeros(COUNT, dtype=torch.int32))]
    launch = Launch(source, COUNT // 1024, tuple(whole(*pair) for pair in enumerate(tensors)))
    if where.simulate:
        simulate([launch], tensors)
    else:
        Launcher([launch], [build(source)], 0)([one.data_ptr() for one in tensors], 0)
        torch.cuda.synchronize()
    return tensors[-1].cpu()


def random_bytes(seed):
    return torch.randint(256, (4 * COUNT,), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)


@WHERE
def test_permute_picks_bytes_and_signs(where):
    first, second, selector = map(random_bytes, range(3))
    source = torch.cat([first.view(-1, 4), second.view(-1, 4)], 1)
    nibbles = selector.view(torch.int32)[:, None].long() >> torch.arange(0, 16, 4) & 15
    picked = source.gather(1, nibbles % 8)
    expected = torch.where(nibbles < 8, picked, torch.where(picked < 128, 0, 255).byte())
    assert torch.equal(executed(where, PERMUTE, first, second, selector).view(torch.uint8), expected.flatten())


@WHERE
@pytest.mark.parametrize(("kind", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_packed_arithmetic_rounds_once_and_keeps_subnormals(where, kind, dtype):
    a, b, c = (random_bytes(seed).view(dtype) for seed in range(3))
    a[::4] = (a[::4].view(torch.int16) & 0xFF).view(dtype)
    for text, operands, exact in (
        (f"mul.rn.{kind}x2 $0, $1, $2;", (a, b), a.double() * b.double()),
        (f"fma.rn.{kind}x2 $0, $1, $2, $3;", (a, b, c), a.double() * b.double() + c.double()),
    ):
        found = executed(where, text, *operands).view(dtype)
        assert torch.equal(found.isnan(), exact.isnan()) and torch.equal(found.isinf(), exact.to(dtype).isinf())
        # torch rounds a double twice, so hold each result against its neighbours.
        finite = found.isfinite()
        for step in (-1, 1):
            other = (found.view(torch.int16) + step).view(dtype).double()
            assert not ((other - exact).abs() < (found.double() - exact).abs())[finite].any()


def test_the_simulator_refuses_what_it_cannot_model():
    with pytest.raises(SimulationError, match="no model"):
        executed(SIMULATED, "brev.b32 $0, $1;", random_bytes(0))
    source = kernel(
        "tl.store(y, tl.load(tl.cast(x + 2, tl.pointer_type(tl.int32))))", pointer("x", U8), pointer("y", I32)
    )
    tensors = [random_bytes(0), torch.zeros(1, dtype=torch.int32)]
    with pytest.raises(SimulationError, match="misaligned"):
        simulate([Launch(source, 1, tuple(whole(*pair) for pair in enumerate(tensors)))], tensors)


def compiled(where, spec, dtype, depth):
    schedule = schedule_in("stream", spec, "h100")
    for kind in ("gather_gemm", "grouped_gemm"):
        schedule = schedule.with_tiling(kind, depth=depth, cols=64, warps=4, stages=3)
    return where.compile(spec, dtype=dtype, schedule=schedule)


@WHERE
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("form", "hidden", "depth"),
    [
        *(("mxfp4", 320, depth) for depth in (64, 128, 256)),  # rows of scales that start on two bytes
        ("mxfp4", 288, 128),  # and on one
        ("nvfp4", 288, 128),
        ("int4", 288, 64),
        ("int4", 288, 128),
        ("int4_zp", 288, 128),
        ("int4_128_zp", 384, 64),
    ],
)
def test_each_weight_is_the_decoded_one_rounded_once(where, dtype, form, hidden, depth):
    """Each token picks one column of `up`, which an identity in `down` passes on."""
    width = 128
    spec = moec.LayerSpec(hidden, width, 1, 1, activation="u", weights=form)
    down = torch.eye(hidden, width)[None]
    tensors = pack_all(spec, {"up": torch.zeros(1, width, hidden), "down": down})
    zero, one = {"mxfp4": (0, 2), "nvfp4": (0, 2)}.get(form, (8, 9))
    eye = torch.where(down.bool(), one, zero).byte()
    tensors["down"] = eye[..., ::2] | eye[..., 1::2] << 4
    generator = torch.Generator().manual_seed(0)

    def drawn(name, least, most):
        return torch.randint(least, most, tensors[name].shape, generator=generator).byte()

    tensors["up"] = drawn("up", 0, 256)
    scales = {"mxfp4": drawn("up_scale", 115, 135), "nvfp4": drawn("up_scale", 0, 127).view(torch.float8_e4m3fn)}
    tensors["up_scale"] = scales.get(form, (drawn("up_scale", 0, 256).float() - 128).bfloat16() / 64)
    tensors["down_scale"] = torch.full(tensors["down_scale"].shape, 127 if form == "mxfp4" else 1).to(
        tensors["up_scale"].dtype
    )
    if "up_zero" in tensors:
        tensors["up_zero"], tensors["down_zero"] = drawn("up_zero", 0, 256), drawn("down_zero", 8, 9)
    if form == "nvfp4":
        tensors["up_scale_2"].fill_(0.25), tensors["down_scale_2"].fill_(1)
    parts = [tensors[f"up{part.suffix}"] for part in FORMATS[form].parts]
    routing = {"x": torch.eye(hidden).to(dtype), "ids": torch.zeros(hidden, 1).long(), "gates": torch.ones(hidden, 1)}
    y = compiled(where, spec, dtype, depth).experts(**where.move(routing | tensors))
    assert torch.equal(y[:, :width].cpu(), dequantize(form, tensors["up"], *parts)[0].T.to(dtype))


@WHERE
def test_a_row_takes_nothing_from_the_scales_after_it(where):
    """The last step runs past each row's end, and so past an expert's, into one that no token chose."""
    spec = moec.LayerSpec(320, 96, 2, 1, weights="mxfp4")
    op = compiled(where, spec, torch.bfloat16, 128)
    tensors = where.inputs(op, 5, entry="experts")
    tensors["ids"].zero_()
    clean = op.experts(**tensors)
    assert_exact(op, tensors, clean, "experts")
    tensors["gate_up_scale"][1] = tensors["down_scale"][1] = 255
    assert torch.equal(op.experts(**tensors), clean)


# Instructions for each weight, up to 16 rows an expert.
BUDGETS = {"int4": 3.5, "int4_64": 3.5, "int4_128": 3.5, "int4_128_zp": 4.3, "mxfp4": 4.7, "nvfp4": 5.4}
USUAL = [
    ("gpt-oss-120b", "mxfp4", 4),
    ("kimi-k2.6", "int4", 64),
    ("kimi-k2.6", "int4", 4096),
    ("gpt-oss-120b", "mxfp4", 64),
]
OTHERS = [("qwen3-235b", form, tokens) for form in FOUR_BIT for tokens in (64, 4096)]


@pytest.mark.parametrize(("name", "form", "tokens"), USUAL + OTHERS * EVERYTHING)
def test_weights_stay_in_registers_and_scales_come_ahead(name, form, tokens):
    definition = Definition(moec.LayerSpec.load(name, weights=form))
    executable = definition.plan(
        "forward", usual_layouts(definition.graph(), BF16), load_target("h100"), tokens
    ).executable
    products = [
        pair for pair in zip(executable.report(tokens), executable.binaries(), strict=True) if "_gemm" in pair[0].name
    ]
    assert len(products) == 2
    for report, binary in products:
        steps = _k_steps(Code(disassemble(binary.cubin)))
        assert steps and not [one for step in steps for one in step if one.name in ("STS", "STSM")]
        assert report.facts["awaited_loads"] == 0 and not report.facts["spills"]
        assert tokens > 4 or report.facts["barriers_before_weights"] <= 4
        assert tokens > 64 or report.facts["instructions_per_weight"] <= BUDGETS.get(form, 4.9)
