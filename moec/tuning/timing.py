"""Timing functions fairly: on a rotation of inputs, and in turn, so that drift falls on all of them alike."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from moec import torch_private

Calls = Sequence[Mapping[str, Tensor]]
Sampler = Callable[[], float]  # seconds a call, over one pass or more through the rotation

_SHORTEST_SAMPLE = 4e-4  # a graph's own launch takes some microseconds
_MOST_CALLS = 256


class Timer:
    """With `graphs`, a GPU replays a CUDA graph, which leaves the host out. Otherwise host time counts too."""

    def __init__(self, device: torch.device | str, graphs: bool = True) -> None:
        self.device = torch.device(device)
        self.graphs = graphs and self.device.type == "cuda"
        self._anchor: torch.cuda.CUDAGraph | None = None  # graphs replay one at a time, so they share its memory

    def prepare(self, function: Callable[[Mapping[str, Tensor]], object], calls: Calls) -> Sampler:
        """Warm `function` up on each call's tensors, and give a way to time it."""

        def run(passes: int) -> None:
            for _ in range(passes):
                for call in calls:
                    function(call)

        run(1)
        if not self.graphs:
            passes = self._passes(lambda: run(1), len(calls))
            return lambda: self.seconds(lambda: run(passes)) / (passes * len(calls))
        graph = self._capture(lambda: run(1))
        passes = self._passes(graph.replay, len(calls))
        if passes > 1:
            graph = self._capture(lambda: run(passes))
        return lambda: self.seconds(graph.replay) / (passes * len(calls))

    def compare(self, samplers: Sequence[Sampler], rounds: int) -> list[list[float]]:
        """`rounds` samples of each, taken in turn, in alternating order."""
        samples: list[list[float]] = [[] for _ in samplers]
        for number in range(rounds):
            for position in range(len(samplers))[:: -1 if number % 2 else 1]:
                samples[position].append(samplers[position]())
        return samples

    def _passes(self, once: Callable[[], None], calls: int) -> int:
        return max(1, min(math.ceil(_SHORTEST_SAMPLE / self.seconds(once)), _MOST_CALLS // calls))

    def _capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # `torch.cuda.graph` also collects garbage and empties the allocator, which takes far longer than a sample.
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self.device)
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(stream):
            graph.capture_begin(self._anchor.pool() if self._anchor else None)
            try:
                work()
            finally:
                graph.capture_end()
        self._anchor = self._anchor or graph
        return graph

    def seconds(self, work: Callable[[], object]) -> float:
        if not self.graphs:
            self._settle()
            start = time.perf_counter()
            work()
            self._settle()
            return time.perf_counter() - start
        with torch.cuda.device(self.device):
            begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch_private.spin_gpu(_HEAD_START)
            begin.record()
            work()
            end.record()
            end.synchronize()
            return begin.elapsed_time(end) / 1e3

    def _settle(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


_HEAD_START = 200_000  # cycles that the GPU idles for, so that the host has queued the replay before the clock starts
_streams: dict[torch.device, torch.cuda.Stream] = {}


def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device: the allocator reuses a pool's memory only on the stream that freed it."""
    if device not in _streams:
        _streams[device] = torch.cuda.Stream(device)
    return _streams[device]
