"""Runs each form of the CPU back end on any host."""

from dataclasses import replace

from moec.backends.cpu import instruction_sets

# What Intel's manual says that vdpbf16ps does, but for flushing subnormals: the odd products first, then the even.
EVEN, ODD = (", ".join(f"i32 {n}" for n in range(first, 32, 2)) for first in (0, 1))
ALL = ", ".join(f"i32 {n}" for n in range(32))
PAIR_DOT_MODEL = f"""
define linkonce_odr <16 x float> @pair_dot(<16 x float> %sum, <32 x i16> %left, <32 x i16> %right) alwaysinline {{
  %a = bitcast <32 x i16> %left to <32 x bfloat>
  %b = bitcast <32 x i16> %right to <32 x bfloat>
  %wide_a = fpext <32 x bfloat> %a to <32 x float>
  %wide_b = fpext <32 x bfloat> %b to <32 x float>
  %products = fmul <32 x float> %wide_a, %wide_b
  %odd = shufflevector <32 x float> %products, <32 x float> poison, <16 x i32> <{ODD}>
  %even = shufflevector <32 x float> %products, <32 x float> poison, <16 x i32> <{EVEN}>
  %first = fadd <16 x float> %sum, %odd
  %second = fadd <16 x float> %first, %even
  ret <16 x float> %second
}}
define linkonce_odr <32 x i16> @to_pairs(<16 x float> %first, <16 x float> %second) alwaysinline {{
  %both = shufflevector <16 x float> %first, <16 x float> %second, <32 x i32> <{ALL}>
  %bits = bitcast <32 x float> %both to <32 x i32>
  %high = lshr <32 x i32> %bits, splat (i32 16)
  %odd = and <32 x i32> %high, splat (i32 1)
  %half = add <32 x i32> %odd, splat (i32 32767)
  %raised = add <32 x i32> %bits, %half
  %rounded = lshr <32 x i32> %raised, splat (i32 16)
  %pairs = trunc <32 x i32> %rounded to <32 x i16>
  ret <32 x i16> %pairs
}}
"""


def runnable(name):
    """A form's kernels, in whatever instructions the host has."""
    form = instruction_sets.INSTRUCTION_SETS[name]
    if not instruction_sets.missing_flags(form):
        return form
    pair_dot = form.pair_dot and PAIR_DOT_MODEL
    look_up = form.look_up and look_up_model(16 if form.pair_dot else 8)
    return replace(
        instruction_sets.chosen_isa(), name=name, width=form.width, rows=form.rows, pair_dot=pair_dot, look_up=look_up
    )


def look_up_model(bits):
    """A table repeats, so its first 16 will do."""
    vector = f"<32 x i{bits}>"
    steps = "".join(
        f"  %place{n} = extractelement {vector} %low, i32 {n}\n"
        f"  %byte{n} = extractelement {vector} %table, i{bits} %place{n}\n"
        f"  %found{n + 1} = insertelement {vector} {f'%found{n}' if n else 'poison'}, i{bits} %byte{n}, i32 {n}\n"
        for n in range(32)
    )
    head = f"define linkonce_odr {vector} @look_up({vector} %table, {vector} %places) noinline"
    return f"{head} {{\n  %low = and {vector} %places, splat (i{bits} 15)\n{steps}  ret {vector} %found32\n}}\n"
