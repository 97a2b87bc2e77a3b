"""Rounding weights to each format."""

import pytest
import torch

import moec
from moec.checkpoints.packing import pack
from moec.errors import InputError
from moec.ir.formats import FORMATS
from moec.ir.interpret import dequantize

ERRORS = {"mxfp4": 0.12, "nvfp4": 0.10, "int4": 0.10, "int4_zp": 0.09}  # of normal weights; FP8's is 0.03


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("size", [1e-30, 0.02, 1e30])
def test_packing_loses_only_the_formats_precision(name, size):
    weight = (
        normal(2, 1700, columns := 160 if name.startswith("fp8") else 256) * size
    )  # ragged blocks, and several pieces
    codes, scales, *more = pack(weight, name)
    assert codes.dtype == FORMATS[name].dtype.to_torch() and scales.shape[1:] == FORMATS[name].scale_shape(
        1700, columns
    )
    error = (dequantize(name, codes, scales, *more).double() - weight).norm() / weight.double().norm()
    assert error < ERRORS.get(name, 0.125 if name.startswith("int4") else 0.03)


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_and_extremes_stay_finite(name):
    for size in (0.0, 1e-45, 1e-39, 3e38):
        weight = normal(40, 128).clamp(-1, 1) * size
        codes, scales, *more = pack(weight, name)
        restored = dequantize(name, codes, scales, *more)
        assert (scales.float() > 0).all() and restored.isfinite().all()
        assert (restored - weight).abs().max() <= size


def test_mxfp4_rounds_to_the_nearest_value_and_ties_to_even():
    values = [6, 0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.01, -0.5, -1.5, -3, -6, -2, 4]
    rounded = [6, 0, 0.5, 1, 1, 2, 2, 4, 4, 6, -0.5, -1.5, -3, -6, -2, 4]
    assert dequantize("mxfp4", *pack(torch.tensor([values * 2]), "mxfp4")).tolist() == [rounded * 2]


def test_stacked_halves_get_blocks_of_their_own():
    gate, up = normal(3, 160, 64), 100 * normal(3, 160, 64)
    codes, scales = pack(torch.cat([gate, up], 1), "fp8", stacked=True)
    assert torch.equal(scales, torch.cat([pack(gate, "fp8")[1], pack(up, "fp8")[1]], 1))
    assert torch.equal(codes[:, 160:].float(), pack(up, "fp8")[0].float())


@pytest.mark.parametrize(
    ("weight", "name", "message"),
    [
        (torch.ones(4, 32), "nf4", "unknown weight format 'nf4'"),
        (torch.ones(4, 48), "int4", "groups of 32"),
        (torch.ones(32), "fp8", "matrices"),
        (torch.ones(4, 32).to(torch.float8_e4m3fn), "fp8", "float8"),
        (torch.full((4, 32), torch.nan), "mxfp4", "NaN"),
        (torch.full((4, 32), torch.inf), "fp8", "infinity"),
    ],
)
def test_what_cannot_be_packed_is_refused(weight, name, message):
    with pytest.raises(InputError, match=message):
        pack(weight, name)


def test_a_tensor_that_might_be_taken_for_a_gate_up_has_to_say_if_it_is():
    for rows in range(2, 520, 2):
        weight = torch.empty(rows, 32, device="meta")
        plain, stacked = (moec.quantize(weight, "fp8", stacked=choice)[1].shape for choice in (False, True))
        if plain == stacked and rows % 256:
            with pytest.raises(InputError, match="pass stacked="):
                moec.quantize(weight, "fp8")
        else:
            assert moec.quantize(weight, "fp8")[1].shape == plain
