"""Runs kernels on torch's own OpenMP threads, so that the two never compete for cores."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from moec.backends.base import Runner
from moec.backends.tvm.link import load
from moec.passes.buffers import Placement

# A symbol is looked up in the libraries that torch depends on too: its OpenMP runtime, libm and libc.
_torch = ctypes.CDLL(torch._C.__file__, use_errno=True)
_parallel_for = _torch.GOMP_parallel_loop_dynamic
_parallel_for.restype = None
_parallel_for.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, *[ctypes.c_long] * 4, ctypes.c_uint]
_madvise = _torch.madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MAPPED_BYTES = 2**25  # from this size on, malloc gives pages of their own, which are new every time

# A forked child would wait for ever on threads that only its parent has. Once released, they start again on demand.
_SOFT_PAUSE = 1
os.register_at_fork(before=lambda: _torch.omp_pause_resource_all(_SOFT_PAUSE))


@dataclass(frozen=True)
class Launch:
    address: int
    blocks: int
    buffers: tuple[tuple[int, int], ...]  # which of the call's tensors, and how many bytes into it


@functools.cache
def address_of(binary: bytes, entry: str) -> int:
    return load(binary, entry, _torch)


def launcher(launches: Sequence[Launch], tokens: int, outputs: Sequence[Placement]) -> Runner:
    large = [output for output in outputs if output.size >= _MAPPED_BYTES]

    def run(tensors: Sequence[torch.Tensor]) -> None:
        bases, threads = [tensor.data_ptr() for tensor in tensors], torch.get_num_threads()
        for output in large:
            # Faulting in a weight gradient's small pages takes as long as computing it. The system may decline.
            skipped = -bases[output.slot] % mmap.PAGESIZE
            _madvise(bases[output.slot] + skipped, output.size - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
        for launch in launches:
            frame = array("Q", [tokens, launch.blocks, *[bases[slot] + offset for slot, offset in launch.buffers]])
            # All the threads or one: any other count makes OpenMP end the rest, and start them again later.
            team = threads if launch.blocks > 1 else 1
            _parallel_for(launch.address, frame.buffer_info()[0], team, 0, launch.blocks, 1, 1, 0)

    return run
