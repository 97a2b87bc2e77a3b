"""A kernel's CUDA C and its parameters. Only a miss in the cache imports TVM."""

from __future__ import annotations

import functools
from pathlib import Path

from moec.backends.base import compiler_release
from moec.backends.cache import cached
from moec.backends.cpu.build import digest
from moec.backends.cuda.launch import WARP_THREADS, Source
from moec.backends.cuda.params import Operand, Params
from moec.backends.cuda.tvm.shared import plan_shared
from moec.backends.cuda.tvm.specialise_warps import registers_at_launch, resident_blocks
from moec.ir import warps
from moec.ir.target import Target
from moec.ir.tile import TileKernel


def source_of(kernel: TileKernel, target: Target) -> tuple[Source, list[Operand]]:
    """The kernel's source, and what to pass for each of its parameters."""
    params = Params()
    for access in kernel.accesses():
        params.of(access)
    name, plan = f"moec_{kernel.name}", plan_shared(kernel, target.shared_bytes)
    listed = params.close(kernel)

    def make() -> bytes:
        from moec.backends.cuda.tvm.emit import emit

        return emit(kernel, name, params, plan).encode()

    text = cached(
        "tvm-cuda", digest((_toolchain(), name, kernel.body, listed, plan, resident_blocks(kernel)), {}), make
    )
    shares = any(isinstance(item, warps.Role) and item.registers for item in kernel.body)
    registers = registers_at_launch(kernel) if shares else None
    count = plan.threads // WARP_THREADS
    source = Source(name, text.decode(), listed, count, plan.slots, kernel.dependent, registers, "tvm", plan.size)
    return source, list(params)


@functools.cache
def _toolchain() -> str:
    """Everything but the kernel that decides its text."""
    here = Path(__file__).parent
    files = [*sorted(here.glob("*.py")), *sorted((here.parents[1] / "tirx").glob("*.py")), Path(warps.__file__)]
    return digest((compiler_release("tvm"), *(path.read_text("utf-8") for path in files)), {})
