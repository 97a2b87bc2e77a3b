"""Holds every preset's Hopper kernels, in every format, to the rules of docs/gpu-checks.md. It needs no GPU.

    python -m bench.hazards [--presets NAME ...] [--formats NAME ...] [--tokens N ...] [--operands-only]

It uses whichever Triton is first on the path. Only a kernel with a product can have a wgmma, so only those are built,
and each distinct source once. The bases of TMA loads are read from the launch plans.

--operands-only assembles just the kernels whose PTX has a wgmma with A in registers. No other has an operand to
overwrite, so this answers for that one rule in half the time.
"""

import argparse
import sys
from collections import Counter
from contextlib import suppress
from itertools import product

from moec.backends.base import compiler_release
from moec.backends.cuda.build import build
from moec.backends.cuda.hazards import hazards
from moec.backends.cuda.launch import TensorMap
from moec.backends.cuda.triton.build import lower
from moec.backends.cuda.triton.mend import _REGISTER_WGMMA
from moec.errors import SpecError, TargetError
from moec.ir.dtype import BF16
from moec.ir.formats import FORMATS, activation_group
from moec.ir.target import load_target
from moec.runtime.definition import Definition
from moec.runtime.entry import full_backward
from moec.runtime.layout import usual_layouts
from moec.spec import PRESETS, LayerSpec

TOKENS = (1, 64, 700, 4096, 32768)
# `published` is the preset's own mix. A name that ends in `+products` quantises the activations too.
KINDS = ["model", "published", *FORMATS, *(f"{name}+products" for name in FORMATS if activation_group(name))]


def spec_of(preset, kind):
    weights, _, products = kind.partition("+")
    spec = LayerSpec.load(preset)
    return spec if kind == "published" else spec.quantized(weights, "fp8" if products else "model")


def layers(presets, kinds):
    """Each preset in each kind whose groups divide its sizes."""
    for kind, preset in product(kinds, presets):
        with suppress(SpecError):
            yield preset, kind, spec_of(preset, kind)


def executables(spec, tokens):
    """For inference, and for both halves of a training step."""
    definition = Definition(spec)
    for entry in ("forward", "forward:save", full_backward(definition.graph(), BF16)):
        layouts = usual_layouts(definition.graph(entry), BF16)
        yield definition.plan(entry, layouts, load_target("h100"), definition.bucket(tokens, entry)).executable


def load_bases(launch):
    """For each view that the kernel loads through, its name and its first byte's offset in the call's tensor."""
    for param, view in zip(launch.source.params, launch.args, strict=True):
        if isinstance(view, TensorMap) and f"{param.name}.load(" in launch.source.text:
            yield param.name, view.region.offset + view.start * param.dtype.size


def faults(launch, seen, counts, operands_only):
    for name, base in load_bases(launch):
        counts["TMA loads"] += 1
        if base < 0:
            yield f"{name} starts {-base} bytes before its storage"
    if "tl.dot(" in launch.source.text and launch.source not in seen:
        seen.add(launch.source)
        if operands_only and not _REGISTER_WGMMA.search(lower(launch.source)[2]):
            counts["kernels with no register operand"] += 1
            return
        counts["kernels built"] += 1
        try:
            yield from map(str, hazards(build(launch.source)))
        except TargetError as error:
            yield str(error)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--presets", nargs="+", default=PRESETS, choices=PRESETS)
    parser.add_argument("--formats", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--tokens", nargs="+", default=TOKENS, type=int)
    parser.add_argument("--operands-only", action="store_true")
    options = parser.parse_args()
    seen, counts = set(), Counter(faults=0)
    for preset, kind, spec in layers(options.presets, options.formats):
        for tokens in options.tokens:
            for executable in executables(spec, tokens):
                counts["plans"] += 1
                for launch in executable.launches(tokens)[0]:
                    for fault in faults(launch, seen, counts, options.operands_only):
                        counts["faults"] += 1
                        print(f"FAULT {preset}, {kind}, {tokens} tokens, {launch.source.name}: {fault}")
        print(f"{compiler_release('triton')}, {kind}, {preset}: so far {dict(counts)}", flush=True)
    return counts["faults"] > 0


if __name__ == "__main__":
    sys.exit(main())
