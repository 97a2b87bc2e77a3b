"""Which target a device is."""

from __future__ import annotations

import platform
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from moec.errors import TargetError
from moec.ir.target import Target, load_target, targets

SIMULATED = "h100"  # what `auto` means in a simulation


def resolve_target(name: str, device: torch.device, simulate: bool) -> Target:
    """The target that serves tensors on this device, or an error that says why none does."""
    if simulate:
        target = load_target(SIMULATED if name == "auto" else name)
        if device.type != "cpu":
            raise TargetError(f"simulate=True takes CPU tensors, and these are on {device}")
        return target
    wanted = targets().values() if name == "auto" else [load_target(name)]
    fitting = [target for target in wanted if target.device == device.type]
    if not fitting:
        subject = "no target runs" if name == "auto" else f"the target {name} does not run"
        hint = "; pass simulate=True to run its kernels on the CPU" if device.type == "cpu" else ""
        raise TargetError(f"{subject} on {device.type} tensors{hint}")
    if device.type != "cuda":
        # What is fastest on a CPU depends on its model and on how many threads run.
        return replace(fitting[0], model=f"{_processor()}, {torch.get_num_threads()} threads")
    return _for_gpu(fitting, device)


def _for_gpu(candidates: list[Target], device: torch.device) -> Target:
    """The nearest target of the GPU's generation, with the GPU's own facts."""
    model, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    fitting = [one for one in candidates if one.capability[0] == capability[0] and one.capability <= capability]
    if not fitting:
        served = ", ".join("{} ({}.{})".format(one.name, *one.capability) for one in candidates)
        raise TargetError(f"{model} has compute capability {capability[0]}.{capability[1]}; the choice is {served}")
    target = max(fitting, key=lambda one: (one.capability, any(part in model for part in one.devices)))
    facts = torch.cuda.get_device_properties(device)
    return replace(
        target,
        model=model,
        capability=capability,
        processors=facts.multi_processor_count,
        processor_threads=facts.max_threads_per_multi_processor,
        shared_bytes=facts.shared_memory_per_block_optin,  # type: ignore[attr-defined]
    )


def default_device(device: torch.device | str | None, target: str, simulate: bool) -> torch.device:
    """The given device with its index filled in, or else this machine's device for the target."""
    if device is None:
        found = "cuda" if torch.cuda.is_available() else "cpu"
        device = "cpu" if simulate else found if target == "auto" else load_target(target).device
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise TargetError("this needs an NVIDIA GPU, and torch sees none; the target cpu runs here")
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


@cache
def _processor() -> str:
    names = re.findall(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{names[0] if names else platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
