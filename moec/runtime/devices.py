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
    model, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    fitting = [target for target in fitting if target.capability == capability]
    if not fitting:
        found = f"{model} has compute capability {capability[0]}.{capability[1]}"
        raise TargetError(f"{found}; moec's GPU kernels are for Hopper (9.0), such as H100 and H200")
    # Every Hopper GPU runs the same code, so one that no target names takes the first.
    target = next((target for target in fitting if any(part in model for part in target.devices)), fitting[0])
    return replace(target, model=model, processors=torch.cuda.get_device_properties(device).multi_processor_count)


def default_device(device: torch.device | str | None, target: str, simulate: bool) -> torch.device:
    """The given device with its index filled in, or else this machine's device for the target."""
    if device is None:
        found = "cuda" if torch.cuda.is_available() else "cpu"
        device = "cpu" if simulate else found if target == "auto" else load_target(target).device
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise TargetError("this needs a Hopper GPU, and torch sees none; the target cpu runs here")
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


@cache
def _processor() -> str:
    names = re.findall(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{names[0] if names else platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
