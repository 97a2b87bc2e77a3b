"""The private names of torch that moec needs, and no other module uses. tests/test_torch_private.py checks each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode


class DispatchMode(TorchDispatchMode):
    """Sees each operator, below autograd."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares importing it


def library_path() -> str:
    """A shared library through which torch's OpenMP runtime, libm and libc can be reached."""
    return torch._C.__file__


def any_autocast() -> bool:
    return torch._C._is_any_autocast_enabled()


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_transform() -> bool:
    """Whether one of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def in_backward() -> bool:
    """A forward pass that runs now is a checkpoint's second."""
    return torch._C._current_graph_task_id() != -1


def in_autograd_function() -> bool:
    """As in a reentrant checkpoint's first pass. That looks like `no_grad`, but it turns forward mode off too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_export() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting` is true under `torch.compile` too. Later releases drop the flag."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def below_autograd() -> AbstractContextManager[Any]:
    """Within this, operators skip their autograd kernels."""
    return torch._C._AutoDispatchBelowAutograd()


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def untracked_view(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A view that autograd takes for a new tensor. Nothing else may hold `tensor`."""
    return torch.ops.aten._unsafe_view(tensor, shape)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """`getattr` finds a parameter only after a failed look-up, which is slow beside a decode step."""
    return module._parameters


def local_window(tensor: Any) -> tuple[slice, ...]:
    """Where this rank's part of a DTensor lies in the whole."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset  # DTensor is slow to import

    shape, starts = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))


def under_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def hide_from_ddp(model: nn.Module, names: Sequence[str]) -> None:
    """Add to the parameters and buffers that DistributedDataParallel leaves alone."""
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)


def stream_finder() -> Callable[[int], int]:
    """From a GPU's index to its current stream's handle. The public call builds an object, which costs a launch."""
    return torch._C._cuda_getCurrentRawStream


def spin_gpu(cycles: int) -> None:
    """Launch a kernel that only waits."""
    torch.cuda._sleep(cycles)


def fp8_product(a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    return torch._scaled_mm(a, b, scale, scale, out_dtype=torch.bfloat16)


def allow_recompiles(count: int) -> None:
    """Past its limit, `torch.compile` silently runs a function eagerly."""
    torch._dynamo.config.recompile_limit = count


def tables(module: nn.Module) -> list[dict[Any, Any]]:
    """A module's submodules, and then its hooks of each kind."""
    return [
        module._modules,
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    ]


def has_hooks(module: nn.Module) -> bool:
    return any(tables(module)[1:])


def own_tensors(module: nn.Module) -> list[dict[str, Any]]:
    return [module._parameters, module._buffers]


def share_contents(module: nn.Module, original: nn.Module) -> None:
    """From now on the two have the same parameters, buffers and submodules, whichever of them is changed."""
    for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(module)[name] = vars(original)[name]


def constant_when_compiled[F: Callable[..., Any]](function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import the compiler to set this."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
