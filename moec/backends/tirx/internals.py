"""TVM's code generators, called with no pipeline before them. It documents none of these names."""

from __future__ import annotations

from typing import Any

import tvm

GENERATORS = {"cuda": "target.build.cuda", "llvm": "target.build.llvm"}


def generate(function: Any, name: str, target: dict[str, Any]) -> tuple[Any, Any]:
    """The function as a module of its own, and what the target's generator makes of that."""
    machine = tvm.target.Target(target)
    module = tvm.IRModule({name: function.with_attr("target", machine)})
    return module, tvm.get_global_func(GENERATORS[target["kind"]])(module, machine)


def cuda_text(function: Any, name: str) -> str:
    """The function as a `__global__` one, in CUDA C."""
    kernel = function.with_attr({"global_symbol": name, "calling_conv": tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH})
    return generate(kernel, name, {"kind": "cuda", "arch": "sm_90a"})[1].inspect_source()
