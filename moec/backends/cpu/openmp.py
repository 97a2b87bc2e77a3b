"""Runs kernels on torch's own OpenMP threads, so that the two never compete for cores."""

from __future__ import annotations

import ctypes
import functools
import os
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from moec.backends.base import Runner
from moec.backends.cpu.link import load
from moec.torch_private import library_path

# A symbol is looked up in the libraries that torch depends on too: its OpenMP runtime, libm and libc.
_torch = ctypes.CDLL(library_path(), use_errno=True)
_parallel_for = _torch.GOMP_parallel_loop_dynamic
_parallel_for.restype = None
_parallel_for.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, *[ctypes.c_long] * 4, ctypes.c_uint]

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


def launcher(launches: Sequence[Launch], tokens: int) -> Runner:
    def run(tensors: Sequence[torch.Tensor]) -> None:
        bases, threads = [tensor.data_ptr() for tensor in tensors], torch.get_num_threads()
        for launch in launches:
            frame = array("Q", [tokens, launch.blocks, *[bases[slot] + offset for slot, offset in launch.buffers]])
            # All the threads or one: any other count makes OpenMP end the rest, and start them again later.
            team = threads if launch.blocks > 1 else 1
            _parallel_for(launch.address, frame.buffer_info()[0], team, 0, launch.blocks, 1, 1, 0)

    return run
