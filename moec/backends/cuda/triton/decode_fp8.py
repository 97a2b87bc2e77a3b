"""FP8 weights on a GPU that cannot convert them: build each number from its bits.

cast(%code, bf16)    =>    cast(where(is_nan, nan, bitcast(sign and magnitude, f32) * 2¹²⁰), bf16)
"""

from __future__ import annotations

import math

from moec.ir.dtype import F8, F32, I32, U8
from moec.ir.expr import Expr, bitcast, cast, equal, is_call, rewrite, where
from moec.ir.kernel import Program
from moec.ir.tile import TileKernel, map_program

_SIGN, _MAGNITUDE = 0x80, 0x7F  # a magnitude of all ones is NaN, and there is no infinity
_REBIAS = 2.0 ** (127 - 7)


def decode_fp8(program: Program[TileKernel]) -> Program[TileKernel]:
    return map_program(program, lambda expr: rewrite(expr, _decoded))


def _decoded(node: Expr) -> Expr | None:
    if not is_call(node, "cast") or node.args[0].dtype != F8:
        return None
    code = cast(bitcast(node.args[0], U8), I32)
    magnitude = code & _MAGNITUDE
    # With its three fraction bits at the top of fp32's, a code reads as its value over 2¹²⁰, subnormals too.
    value = bitcast((code & _SIGN) << 24 | magnitude << 20, F32) * _REBIAS
    return cast(where(equal(magnitude, _MAGNITUDE), math.nan, value), node.dtype)
