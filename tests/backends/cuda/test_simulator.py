"""The simulator computes what a GPU would, and catches each planted fault."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moec.backends.cuda.build import build
from moec.backends.cuda.launch import IntParam, Launch, Region, TensorMap, TensorMapParam
from moec.backends.cuda.simulate import simulate
from moec.backends.cuda.triton import shortcuts
from moec.errors import SimulationError
from moec.ir.dtype import BF16, F32, DType
from tests.support.small_kernels import ADD_ONE, gemm, gemm_launch, kernel, pointer, whole

NAN = float("nan")
PRELUDE = "b = tl.program_id(0); i = tl.arange(0, 16)\n"
WAIT, RELEASE = "tl.extra.cuda.gdc_wait()", "tl.extra.cuda.gdc_launch_dependents()"


def launch(body, tensors, blocks=1, **options):
    """`body` sees the named tensors, its block `b`, and 16 lanes `i`."""
    params = [pointer(name, DType.from_torch(tensor.dtype)) for name, tensor in tensors.items()]
    regions = tuple(whole(slot, tensor) for slot, tensor in enumerate(tensors.values()))
    return Launch(kernel(PRELUDE + body, *params, **options), blocks, regions)


def run(body, blocks=1, seed=0, **tensors):
    simulate([launch(body, tensors, blocks)], list(tensors.values()), seed)


def same(a, b):
    return torch.equal(a.isnan(), b.isnan()) and torch.equal(a.nan_to_num(), b.nan_to_num())


@pytest.mark.parametrize("count", [1, 16, 37])
def test_gathered_gemm_with_clipped_tma_store(count):
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randint(-4, 5, (rows, 128), generator=generator).bfloat16() for rows in (9, 32))
    picks = torch.randint(9, (count,), generator=generator, dtype=torch.int32)
    y = torch.full((count, 32), NAN, dtype=torch.bfloat16)
    simulate([gemm_launch(gemm(16, 32, 128), count, 9, 128)], [x, w, y, picks])
    assert torch.equal(y, (x[picks].float() @ w.float().T).bfloat16())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrowing_rounds_as_torch_does(dtype):
    high = torch.arange(2**16, dtype=torch.int32) << 16
    x = torch.cat([high | low for low in (0, 0x1000, 0x7FFF, 0x8000, 0x8001, 0xFFFF)]).view(torch.float32)
    y = torch.empty_like(x, dtype=dtype)
    run("j = b * 65536 + tl.arange(0, 65536)\ntl.store(y + j, tl.load(x + j).to(y.dtype.element_ty))", 6, x=x, y=y)
    assert same(y, x.to(dtype))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("v * v + v", lambda v: v * v + v),
        ("-v", lambda v: -v),
        ("tl.where(v < -1.0, v, 0.5)", lambda v: torch.where(v < -1, v, 0.5)),
        ("v + tl.full((16,), 1.5, tl.bfloat16)", lambda v: v + 1.5),
        ("v.to(tl.float16)", lambda v: v.half().bfloat16()),
        ("v.to(tl.int32)", lambda v: v.int().bfloat16()),
    ],
)
def test_bf16_arithmetic(expression, expected):
    x = torch.linspace(-3.3, 3.1, 16).bfloat16()
    y = torch.empty_like(x)
    run(f"v = tl.load(x + i)\ntl.store(y + i, {expression})", x=x, y=y)
    assert torch.equal(y, expected(x))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("libdevice.tanh(v)", torch.tanh),
        ("libdevice.log1p(v)", torch.log1p),
        ("tl.sigmoid(v) + tl.erf(v)", lambda v: v.sigmoid() + v.erf()),
        ("tl.sqrt_rn(tl.abs(v)) * tl.log(tl.exp(v)) - tl.sqrt(v * v)", lambda v: v.abs().sqrt() * v - v.abs()),
        ("tl.maximum(v, 0.0)", lambda v: v.fmax(torch.zeros(()))),
        ("tl.minimum(v, 0.0, propagate_nan=tl.PropagateNan.ALL)", lambda v: v.clamp(max=0)),
        ("tl.max(v, 0) - v.min(0)", lambda v: torch.full_like(v, 6)),
        ("tl.sum((v > 0).to(tl.int32), 0)", lambda v: torch.full_like(v, 7)),
        ("tl.max(v[:, None], 1)", lambda v: v),
        ("(v.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)", torch.abs),
        ("tl.split(tl.join(v, -v).permute(1, 0).reshape(2, 16).T)[1]", torch.neg),
    ],
)
def test_fp32_functions_with_a_nan(expression, expected):
    x = torch.linspace(-3, 3, 16)
    x[9] = NAN
    y = torch.empty_like(x)
    run(f"v = tl.load(x + i)\ntl.store(y + i, {expression})", x=x, y=y)
    torch.testing.assert_close(y, expected(x), equal_nan=True)


@pytest.mark.parametrize(("precision", "expected"), [("ieee", 16 * (1 + 2**-12)), ("tf32", 16)])
def test_dot_precision(precision, expected):
    x, y = torch.full((256,), 1 + 2**-12), torch.empty(256)
    product = f"tl.dot(tl.load(x + j), tl.full((16, 16), 1, tl.float32), input_precision='{precision}')"
    run(f"j = i[:, None] * 16 + i[None, :]\ntl.store(y + j, {product})", x=x, y=y)
    assert y.unique().tolist() == [expected]


def test_loop_counters_are_int32_tensors():
    y = torch.zeros(3, dtype=torch.int64)
    run("for k in tl.range(b, tl.num_programs(0) + 2, num_stages=2):\n  tl.store(y + k, (k * 2**30).to(tl.int64))", y=y)
    assert y.tolist() == [0, 2**30, -(2**31)]


def test_shortcuts_agree_with_tritons_own_rules(monkeypatch):
    operands = ["(i - 7)", "(i.to(tl.int64) * 2**30 - 5)", "((i - 7) * 0.3)", "(b + 3)", "-5", "2**30", "0.7"]
    pairs = [(a, c) for a in operands for c in operands if "(" in a + c]
    integers = [(a, c) for a, c in pairs if "0." not in a + c]
    cases = [f"{a} {op} ({c})" for op in ("+", "-", "*", "/", "<", "<=", ">", ">=", "==", "!=") for a, c in pairs]
    cases += [f"({a}) {op} ({c})" for op in ("//", "%", "&", "|", "^") for a, c in integers]
    cases += [f"tl.where(i < 8, {a}, {c})" for a, c in pairs]
    casts = ("int32", "int64", "float16", "bfloat16")
    cases += [f"tl.cast({a}, tl.{dtype})" for a in [*operands[:4], "i < 5"] for dtype in casts]
    cases += [f"tl.load(x + i + 2, mask={mask}, other={other})" for mask in ("i < 5", "b > 0") for other in (0, 2.5)]
    cases += ["tl.reshape(tl.permute(tl.broadcast_to(tl.reshape(i, (2, 8)), (2, 8)), (1, 0)), (16,))"]
    body = "\n".join(f"tl.store(y + {16 * n} + i, {case})" for n, case in enumerate(cases))
    fast, slow = torch.zeros(2, len(cases) * 16)
    run(body, x=torch.arange(18.0), y=fast)
    monkeypatch.setattr(shortcuts, "patches", list)
    run(body, x=torch.arange(18.0), y=slow)
    assert same(fast, slow) and fast.any()


def test_masked_load_without_other_is_poison():
    y = torch.zeros(16)
    run("tl.store(y + i, tl.load(x + i, mask=i < 4))", x=torch.ones(4), y=y)
    assert y.isnan().tolist() == [False] * 4 + [True] * 12


def test_masked_scalar_load_gives_an_other_of_zero():
    y = torch.ones(1)
    run("tl.store(y, tl.load(x + 9, mask=b > 0, other=0.0))", x=torch.ones(1), y=y)
    assert y.item() == 0


def test_pointers_chosen_between_parameters():
    z = torch.zeros(16)
    run("tl.store(z + i, tl.load(tl.where(i < 8, x + i, y + i - 8)))", x=torch.ones(8), z=z, y=torch.full((8,), 2.0))
    assert z.tolist() == [1] * 8 + [2] * 8


def test_seed_shuffles_blocks():
    def first_block(seed):
        with pytest.raises(SimulationError) as caught:
            run("tl.load(x - 1)", 8, seed, x=torch.zeros(1))
        return str(caught.value)

    assert first_block(0) == first_block(0)
    assert len({first_block(seed) for seed in range(8)}) > 2


def test_huge_sparse_tensor():
    w, y = torch.empty(2**31 + 64, dtype=torch.bfloat16), torch.zeros(16)
    w[-16:] = 3
    run("tl.store(y + i, tl.load(w + (b.to(tl.int64) + 2) * 2**30 + 48 + i))", w=w, y=y)
    assert y.tolist() == [3] * 16
    with pytest.raises(SimulationError, match=r"reads w\[-2147483600\], outside"):
        run("tl.load(w + ((b + 2) * 2**30 + 48 + i))", w=w)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("body", "blocks", "message"),
    [
        ("tl.load(x + 17 + i)", 1, r"probe, block 0: reads x\[32\], outside its 32 elements, at line 9: tl.load"),
        ("tl.store(y + i - 1, 1.0)", 1, r"writes y\[-1\], outside"),
        ("tl.store(y, 1.0)", 2, r"writes y\[0\], which block \d writes too"),
        ("tl.store(y + b, tl.load(y + 1 - b))", 2, "in the same launch"),
        ("if b == 0:\n  tl.store(y, 1.0)\nelse:\n  tl.load(y)", 2, r"y\[0\], which block \d (reads|writes) in"),
        ("tl.store(y + i, 1.0)\ntl.load(y + 15 - i)", 1, r"reads back y\[15\] with no barrier"),
        ("tl.store(y + i, 1.0)\ntl.store(y + 3, 2.0)", 1, r"overwrites y\[3\] with no barrier"),
        ("tl.store(y + i // 2, i)", 1, "twice in one store"),
        ("if i < 3:\n  tl.load(x)", 1, "block 0: ValueError"),
    ],
)
def test_planted_fault(body, blocks, message, seed):
    with pytest.raises(SimulationError, match=message):
        run(body, blocks, seed, x=torch.zeros(32), y=torch.zeros(32))


def test_own_data_may_be_updated_and_read_back_after_a_barrier():
    x, y, z = torch.arange(32.0), torch.zeros(32), torch.zeros(2)
    run(
        "tl.store(z + b, tl.load(z + b) + 1)\n"
        "tl.store(x + b * 16 + i, tl.load(x + b * 16 + i) + 1)\n"
        "tl.debug_barrier()\n"
        "tl.store(y + b * 16 + i, tl.load(x + b * 16 + 15 - i))",
        2,
        x=x,
        y=y,
        z=z,
    )
    assert z.tolist() == [1, 1]
    assert torch.equal(y, (torch.arange(32.0) + 1).view(2, 16).flip(1).flatten())


@pytest.mark.parametrize(
    ("x", "y", "count", "message"),
    [
        (Region(0, 0, 64), Region(0, 64, 128), 17, r"add_one, block 1: reads x\[16\], outside"),
        (Region(0, 4, 64), Region(0, 128, 64), 16, "x is not aligned to 16 bytes"),
        (Region(0, 0, 64), Region(0, 224, 64), 16, "outside its tensor's storage"),
        (Region(0, 0, 128), Region(0, 64, 128), 32, "in the same launch"),
        (Region(0, 0, 64), Region(0, 64, 64), 2**31, "does not fit"),
    ],
)
def test_regions_of_one_arena(x, y, count, message):
    with pytest.raises(SimulationError, match=message):
        simulate([Launch(ADD_ONE, 2, (x, y, count))], [torch.zeros(256, dtype=torch.uint8)])


def test_race_between_aliases_of_different_widths():
    source = kernel(
        "if tl.program_id(0) == 0:\n  tl.store(x, 1.0)\nelse:\n  tl.load(y + 1)", pointer("x"), pointer("y", BF16)
    )
    with pytest.raises(SimulationError, match="in the same launch"):
        simulate([Launch(source, 2, (Region(0, 0, 16), Region(0, 0, 16)))], [torch.zeros(4)])


def run_map(body, box=(4, 8), **changes):
    x, y = torch.arange(48.0), torch.zeros(32)
    view = dataclasses.replace(TensorMap(whole(0, x), 0, (6, 8), (8, 1)), **changes)
    simulate([Launch(kernel(body, TensorMapParam("m", F32, box), pointer("y")), 1, (view, whole(1, y)))], [x, y])
    return y


def test_tensor_map_reads_zero_past_its_shape():
    y = run_map("tl.store(y + tl.arange(0, 32), m.load([-1, 4]).reshape(32))", shape=(2, 7))
    assert y.view(4, 8).tolist() == [[0] * 8, [4, 5, 6] + [0] * 5, [12, 13, 14] + [0] * 5, [0] * 8]


@pytest.mark.parametrize(
    ("body", "changes", "message"),
    [
        ("pass", {"start": 1}, "aligned base"),
        ("pass", {"strides": (6, 1)}, "multiples of 16 bytes"),
        ("pass", {"strides": (-8, 1)}, "multiples of 16 bytes, from 0"),
        ("pass", {"strides": (8, 2)}, "last stride of 1"),
        ("pass", {"shape": (0, 8)}, "extents from 1"),
        ("pass", {"shape": (8,)}, "one rank"),
        ("pass", {"box": (4, 2)}, "at least 16 bytes wide"),
        ("pass", {"box": (3, 8)}, "powers of two"),
        ("m.load([0, 2])", {}, "aligned last coordinate"),
        ("m.store([-1, 0], tl.zeros((4, 8), tl.float32))", {}, "0 or more"),
        ("m.store([0, 0], tl.zeros((4, 8), tl.float32))", {"shape": (6, 7)}, "to clip a store"),
        ("m.load([4, 0])", {"shape": (7, 8)}, r"reads m\[48\], outside"),
        ("m.load([1, 0])", {"start": -8}, "a load's base to lie within its storage"),
        ("m.store([0, 0], tl.zeros((4, 8), tl.float32))", {"start": -8}, r"writes m\[-8\], outside"),
        ("m.store([0, 0], tl.zeros((4, 8), tl.float32))\ntl.debug_barrier()\nm.load([0, 0])", {}, "does not order TMA"),
    ],
)
def test_tensor_map_fault(body, changes, message):
    with pytest.raises(SimulationError, match=message):
        run_map(body, **changes)


def run_dependent(*bodies):
    tensors = {name: torch.zeros(16) for name in "xyz"}
    simulate([launch(body, tensors, dependent=True) for body in bodies], list(tensors.values()))
    return tensors


def test_dependent_launch_may_prefetch_what_the_last_one_leaves_alone():
    second = f"v = tl.load(z)\n{WAIT}\ntl.store(y, tl.load(x) + v + 1)"
    assert run_dependent(f"{WAIT}\n{RELEASE}\ntl.store(x, 1.0)", second)["y"][0] == 2


@pytest.mark.parametrize(
    ("bodies", "message"),
    [
        ([f"tl.load(x)\n{WAIT}"], "reads x before gdc_wait"),
        ([WAIT, f"tl.store(y, 1.0)\n{WAIT}"], "writes y before gdc_wait"),
        ([f"{WAIT}\ntl.store(x, 1.0)", f"tl.load(x)\n{WAIT}"], "reads x before gdc_wait"),
        ([f"{WAIT}\ntl.store(x, 1.0)", f"{RELEASE}\n{WAIT}", f"tl.load(x)\n{WAIT}"], "reads x before gdc_wait"),
        (["pass"], "no block calls gdc_wait"),
    ],
)
def test_dependent_launch_fault(bodies, message):
    with pytest.raises(SimulationError, match=message):
        run_dependent(*bodies)


def test_compiles_work_beside_and_after_simulations(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEC_CACHE_DIR", str(tmp_path))
    body = "tl.store(y, tl.sum(libdevice.tanh(tl.load(x + tl.arange(0, 16))), 0) + n + {})"
    sources = [kernel(body.format(n), pointer("x"), pointer("y"), IntParam("n")) for n in range(3)]
    x, y = torch.zeros(16), torch.zeros(4)
    with ThreadPoolExecutor(1) as pool:
        builds = [pool.submit(build, source) for source in sources[:2]]
        for _ in range(50):
            simulate([Launch(sources[2], 1, (whole(0, x), whole(1, y), 5))], [x, y])
    with pytest.raises(SimulationError):
        run("tl.load(x - 1)", x=x)
    assert y[0] == 7
    assert len({binary.cubin for binary in [*(future.result() for future in builds), build(sources[2])]}) == 3
