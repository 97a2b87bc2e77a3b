"""Decode 4-bit codes two at a time, in the registers that wgmma reads them from.

dot(bf16(decode(@codes[%col, %k<64> >> 3], %k & 7) * @scale[%col, %k >> 5]), %x)
=>    %pair = mul.bf16x2(decode(byte %k_pair<32> & 3 of @codes[%col, %k_pair >> 2]), twice(@scale[%col, %k_pair >> 4]))
      dot(join(low(%pair), high(%pair) into %k<64>), %x)

Of each eight columns of wgmma's first operand, thread t of four holds columns 2t and 2t + 1 in one register. Those are
byte t of a word. So all four threads read the word, and each picks its own byte: nothing is exchanged or reordered.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from moec.backends.cuda.triton.registers import Pairs, exponent_twice, permute, word
from moec.ir.dtype import BF16, F16, F32, I32, U8
from moec.ir.expr import Const, Expr, Var, cast, const, is_call, rewrite, terms, walk
from moec.ir.formats import FORMATS, USUAL_ZERO
from moec.ir.kernel import Load, Program
from moec.ir.tile import Dot, Fold, Join, Lane, TileKernel, map_program

_CODES = 8  # in a word
_GAIN = 2.0**64  # bf16 weights are decoded this much too small, since no one factor can raise a subnormal to its value
_NIBBLES = 0x00F0000F  # of a byte that fills a register: its first code in the low half, and its second in the high
_BOTH_HALVES = 0x00010001


class _Codes(NamedTuple):
    byte: Expr  # which of a word's
    scale: Expr  # in fp32
    words: Expr
    zero: Expr | None = None  # each group's zero point


Decoder = Callable[[Pairs, _Codes], tuple[Expr, float]]  # gives two weights, and what they are too small by


def pair_codes(program: Program[TileKernel]) -> Program[TileKernel]:
    def paired(root: Expr) -> Expr:
        steps = {node.var for node in walk(root) if isinstance(node, Fold)}
        return rewrite(root, lambda node: _product(node, steps) if isinstance(node, Dot) else None)

    return map_program(program, paired)


def _product(dot: Dot, steps: set[Var]) -> Expr | None:
    weight, depth = dot.args[0], dot.var
    if weight.dtype not in (BF16, F16) or not is_call(weight, "cast"):
        return None
    factors = terms(weight.args[0], "mul")
    for decoder, value, loads in _readings(weight, depth):
        if not Counter(terms(value, "mul")) <= Counter(factors):
            continue
        scales = list((Counter(factors) - Counter(terms(value, "mul"))).elements())
        after = [scale for scale in scales if not scale.free & {depth, *steps}]
        scale = math.prod((scale for scale in scales if scale not in after), start=const(1.0))
        pair = depth.replace(name=f"{depth.name}_pair", size=depth.size // 2)
        codes = _Codes(pair & 3, *(_by(pair, depth, one) for one in (scale, *loads)))
        pairs = Pairs(weight.dtype)
        both, gain = decoder(pairs, codes)
        if depth not in both.free:
            product = dot.with_args((Join(pair, depth, pairs.halves(both)), dot.args[1]))
            return math.prod(after, start=product * gain)
    return None


def _readings(weight: Expr, depth: Lane) -> Iterator[tuple[Decoder, Expr, tuple[Expr, ...]]]:
    """The ways that the weight's loads could make a code's value: each with its words, and any zero point."""
    loads = [node for node in walk(weight, into=lambda node: not isinstance(node, Load)) if isinstance(node, Load)]
    position = depth & _CODES - 1
    for words in (load for load in loads if load.dtype == I32):
        yield _e2m1, FORMATS["mxfp4"].value(words, position), (words,)
        yield _int4, FORMATS["int4"].value(words, position), (words,)
        for zero in (load for load in loads if load.dtype == U8):
            yield _int4, FORMATS["int4"].value(words, position, cast(zero, F32)), (words, zero)


def _by(pair: Lane, depth: Lane, value: Expr) -> Expr:
    """A value that is the same for both codes of a byte, along the lane of bytes."""

    def rule(node: Expr) -> Expr | None:
        if is_call(node, "rshift") and node.args[0] is depth and isinstance(amount := node.args[1], Const):
            return pair >> int(amount.value) - 1
        return None

    return rewrite(value, rule)


def _int4(pairs: Pairs, codes: _Codes) -> tuple[Expr, float]:
    # The second code stays where it lies, and so reads 16 times too large.
    nibbles = permute(codes.words, 0, codes.byte * 0x1111) & _NIBBLES
    scale = pairs.twice(cast(codes.scale, pairs.dtype))
    zero = None if codes.zero is None else cast(codes.zero, I32) * _BOTH_HALVES
    if pairs.dtype == F16:
        # From 1024 on, fp16 counts in ones.
        base, offset = pairs.constant(1024), pairs.constant(-1024 - USUAL_ZERO, -64 - USUAL_ZERO)
        if zero is not None:
            offset = pairs.fma(zero | base, pairs.constant(-1), pairs.constant(0, 1024 - 64))
        return pairs.mul(pairs.fma(nibbles | base, pairs.constant(1, 1 / 16), offset), scale), 1.0
    # Up to 255, an integer's bits read in bf16 as that integer over 2¹³³.
    if zero is not None:
        offset = pairs.mul(zero, pairs.constant(-(2.0**127)))
        return pairs.mul(pairs.fma(nibbles, pairs.constant(2.0**127, 2.0**123), offset), scale), 2.0**6
    # The usual zero is a power of two, so its product with the scale is exact, and one rounding does it all.
    slope = pairs.mul(scale, pairs.constant(2.0**133 / _GAIN, 2.0**129 / _GAIN))
    return pairs.fma(nibbles, slope, pairs.mul(scale, pairs.constant(-USUAL_ZERO / _GAIN))), _GAIN


def _e2m1(pairs: Pairs, codes: _Codes) -> tuple[Expr, float]:
    """With its exponent at the bottom of a wider float's, a code reads as a fixed fraction of its value."""
    if pairs.dtype == F16:
        byte = permute(codes.words, 0, codes.byte + 0x4440)
        tiny = byte * (1 << 9 | 1 << 21) & 0x0E000E00 | byte * (1 << 12 | 1 << 24) & word(0x80008000)
        return pairs.mul(pairs.mul(tiny, pairs.constant(2.0**14)), pairs.twice(cast(codes.scale, F16))), 1.0
    # The top byte is filled with the second code's sign. One product then places all but the first code's sign, and
    # another places that. Each has ones where the other gives the bits.
    byte = permute(codes.words, 0, codes.byte * 0x1001 + 0x8440)
    most, sign = byte * (1 << 6 | 1 << 18) + 0x8000, byte * (1 << 12) + word(0x81C001C0)
    return pairs.mul(most & sign & word(0x81C081C0), _raised(pairs, codes.scale, 2.0**126 / _GAIN)), _GAIN


def _raised(pairs: Pairs, scale: Expr, factor: float) -> Expr:
    """The scale times a large power of two, in both halves."""
    for load in walk(scale):
        if isinstance(load, Load) and load.dtype == U8 and FORMATS["mxfp4"].scale(load) is scale:
            return pairs.mul(exponent_twice(load), pairs.constant(factor))
    return pairs.twice(cast(scale * factor, BF16))
