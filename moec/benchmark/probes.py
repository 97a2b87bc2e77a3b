"""What a device shows about a call besides its time: its memory, its kernels, and whether the host waits for it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from moec.benchmark.result import Kernel


def free_bytes(device: str) -> int:
    """What this process may still take. On a CPU, that is the least of what the kernel and a container allow."""
    if device == "cuda":
        return torch.cuda.mem_get_info()[0]
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    limits = [int(fields["MemAvailable:"]) * 1024]
    for path in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            limits.append(int(limit))
    return min(limits)


def peak_bytes(run: Callable[[], object]) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() - before


def waits_for_device(run: Callable[[], object]) -> bool:
    """Such a call cannot be captured, and an attempt would leave torch's allocator in the middle of a capture."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def kernels(runs: Sequence[Callable[[], object]]) -> list[Kernel]:
    """The mean over eager calls, in order of first launch. Copies and fills count as launches."""
    for run in runs:
        run()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        for run in runs:
            run()
        torch.cuda.synchronize()
    spans: dict[str, list[float]] = {}
    for event in sorted(trace.events(), key=lambda event: event.time_range.start):
        if event.device_type == torch.autograd.DeviceType.CUDA:
            spans.setdefault(event.name, []).append(event.time_range.elapsed_us() / 1e6)
    return [Kernel(name, len(times) / len(runs), sum(times) / len(runs)) for name, times in spans.items()]
