"""Builds every preset for each target, and holds its kernels to tensor cores and no spills. It needs no GPU.

python -m bench.targets [--targets NAME ...] [--presets NAME ...] [--formats NAME ...] [--tokens N ...] [--backward]
"""

import argparse
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from bench.hazards import KINDS, layers
from moec.backends.cuda.audit import SPILL_FREE_STACK, audit
from moec.backends.cuda.sass import resources
from moec.backends.cuda.triton.internals import disassembler
from moec.errors import TargetError
from moec.ir.dtype import BF16
from moec.ir.problem import GROUPED_KINDS, Kind
from moec.ir.target import load_target
from moec.runtime.definition import Definition
from moec.runtime.entry import full_backward
from moec.runtime.layout import usual_layouts
from moec.spec import PRESETS

TARGETS = ("a100", "l40s", "b200", "rtx5090")


def stack_bytes(binary):
    """An audit says so too, after a disassembly that takes as long as the build."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(binary.cubin)
        return resources(subprocess.check_output([disassembler(), "-res-usage", file.name], text=True))[1]


def faults(spec, target, tokens, backward=False):
    """Decode's products have too few rows for tensor cores, on any target."""
    definition = Definition(spec)
    entry = full_backward(definition.graph(fp8=target.fp8), BF16) if backward else "forward"
    try:
        plan = definition.plan(entry, usual_layouts(definition.graph(entry, fp8=target.fp8), BF16), target, tokens)
        binaries = plan.executable.binaries()
    except TargetError as error:
        yield str(error)
        return
    for problems, binary in zip(plan.problems, binaries, strict=True):
        if (stack := stack_bytes(binary)) > SPILL_FREE_STACK:
            yield f"{binary.name} spills {stack} bytes"
        large = plan.schedule.sorts and any(problem.kind in (*GROUPED_KINDS, Kind.outer) for problem in problems)
        if large and not audit(binary).matrix_instructions:
            yield f"{binary.name} has no tensor-core instruction"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--presets", nargs="+", default=PRESETS, choices=PRESETS)
    parser.add_argument("--formats", nargs="+", default=["published"], choices=KINDS)
    parser.add_argument("--tokens", nargs="+", default=(1, 64, 4096), type=int)
    parser.add_argument("--backward", action="store_true")
    options = parser.parse_args()
    failed = False
    cases = product(options.tokens, layers(options.presets, options.formats), options.targets)
    for tokens, (preset, kind, spec), name in cases:
        found = list(faults(spec, load_target(name), tokens, options.backward))
        print(f"{name}, {preset}, {kind}, {tokens} tokens: {'; '.join(found) or 'ok'}", flush=True)
        failed |= bool(found)
    return failed


if __name__ == "__main__":
    sys.exit(main())
