"""The vector instruction sets that kernels are written for, and which of them this host runs."""

from __future__ import annotations

import functools
import os
import platform
from dataclasses import dataclass
from itertools import takewhile

from moec.errors import TargetError

# TIRx has no vector of bfloat that LLVM's intrinsic accepts, so these instructions come in as LLVM IR.
_VDPBF16PS = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define linkonce_odr <16 x float> @pair_dot(<16 x float> %sum, <32 x i16> %left, <32 x i16> %right) alwaysinline {
  %a = bitcast <32 x i16> %left to <32 x bfloat>
  %b = bitcast <32 x i16> %right to <32 x bfloat>
  %new = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float> %sum, <32 x bfloat> %a, <32 x bfloat> %b)
  ret <16 x float> %new
}
declare <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(<16 x float>, <16 x float>)
define linkonce_odr <32 x i16> @to_pairs(<16 x float> %first, <16 x float> %second) alwaysinline {
  %rounded = call <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(<16 x float> %second, <16 x float> %first)
  %bits = bitcast <32 x bfloat> %rounded to <32 x i16>
  ret <32 x i16> %bits
}
"""


def _look_up(intrinsic: str, vector: str) -> str:
    return f"""
declare {vector} @{intrinsic}({vector}, {vector})
define linkonce_odr {vector} @look_up({vector} %table, {vector} %places) alwaysinline {{
  %found = call {vector} @{intrinsic}({vector} %table, {vector} %places)
  ret {vector} %found
}}
"""


_VPERMW = _look_up("llvm.x86.avx512.permvar.hi.512", "<32 x i16>")
_VPSHUFB = _look_up("llvm.x86.avx2.pshuf.b", "<32 x i8>")


@dataclass(frozen=True)
class InstructionSet:
    name: str
    width: int  # fp32 values in a vector register
    rows: int  # of a micro-kernel, which holds four accumulators for each in registers
    flags: tuple[str, ...] = ()  # what it needs, as Linux names them
    processor: str = "generic"  # this and `features` are as LLVM names them
    features: tuple[str, ...] = ()
    # LLVM IR for `pair_dot`, which adds the products of two bf16 pairs to each fp32 lane, and for `to_pairs`, which
    # rounds two fp32 vectors into one.
    pair_dot: str = ""
    # And for `look_up`, which picks from a table of 16 that is repeated to fill a vector: pairs of bytes by their low
    # bits where the instruction set has `pair_dot`, and else bytes.
    look_up: str = ""
    invariant: bool = False  # as a program's


_AVX2 = ("avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512_bf16")

# The fastest first.
INSTRUCTION_SETS = {
    "avx512": InstructionSet("avx512", 16, 6, _AVX512, "x86-64-v4", ("+avx512bf16",), _VDPBF16PS, _VPERMW),
    "avx2": InstructionSet("avx2", 8, 3, _AVX2, "x86-64-v3", look_up=_VPSHUFB),
    "portable": InstructionSet("portable", 4, 2),
}


@functools.cache
def _first_processor() -> dict[str, str]:
    with open("/proc/cpuinfo") as lines:
        fields = [line.partition(":") for line in takewhile(str.strip, lines)]
    return {key.strip(): value.strip() for key, _, value in fields}


def host_name() -> str:
    facts = _first_processor()
    model = (facts.get(key) for key in ("model name", "cpu family", "model", "CPU part"))
    return " ".join(filter(None, (platform.machine(), *model)))


def missing_flags(isa: InstructionSet) -> list[str]:
    present = _first_processor().get("flags", "").split()
    return [flag for flag in isa.flags if flag not in present]


def chosen_isa() -> InstructionSet:
    """The instruction set that `$MOEC_CPU_FORM` names, else the fastest that this host runs."""
    name = os.environ.get("MOEC_CPU_FORM")
    if not name:
        return next(isa for isa in INSTRUCTION_SETS.values() if not missing_flags(isa))
    if name not in INSTRUCTION_SETS:
        raise TargetError(f"MOEC_CPU_FORM is {name!r}; the instruction sets are {', '.join(INSTRUCTION_SETS)}")
    return INSTRUCTION_SETS[name]
