"""vLLM's Marlin experts, which it serves 4-bit weights with."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from moec.benchmark.peers.base import GPT_OSS, Arguments, Setting, interleaved
from moec.spec import LayerSpec

FORMATS = ("mxfp4", "int4")
_GROUP = 32


def _sizes(spec: LayerSpec) -> tuple[int, int]:
    """The hidden size and the width, padded as vLLM pads gpt-oss."""
    return spec.hidden + -spec.hidden % 256, spec.intermediate + -spec.intermediate % 128


def notes(spec: LayerSpec) -> tuple[str, ...]:
    padded = _sizes(spec) != (spec.hidden, spec.intermediate)
    return ("Marlin kernels" + ", on experts padded to {}×{}".format(*_sizes(spec)) * padded,)


def experts(setting: Setting, call: Arguments, activation: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """Takes gates and ids."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new
    from vllm.scalar_type import scalar_types

    spec, x = setting.spec, call["x"]
    if spec.weights == "mxfp4":
        setting.require_gpu(torch.bfloat16)
    first, second = (
        setting.once(_repacked, call[key], call[f"{key}_scale"], call.get(f"{key}_bias"), spec, key, setting.dtype)
        for key in ("gate_up", "down")
    )
    weights = [part for pair in zip(first, second, strict=True) for part in pair]
    kind = scalar_types.float4_e2m1f if spec.weights == "mxfp4" else scalar_types.uint4b8
    padding, workspace = _sizes(spec)[0] - spec.hidden, marlin_make_workspace_new(x.device, 4)

    def total(parts: Tensor, out: Tensor, *_: object) -> Tensor:
        ops.moe_sum(parts, out)
        return out

    def run(gates: Tensor, ids: Tensor) -> Tensor:
        rows = pad(x, (0, padding)) if padding else x
        y = fused_marlin_moe(
            rows, *weights, gates, ids, kind.id, activation=activation, moe_sum=total, workspace=workspace
        )
        return y[:, : spec.hidden] if padding else y

    return run


def _repacked(
    codes: Tensor, scales: Tensor, bias: Tensor | None, spec: LayerSpec, key: str, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Codes, bias and scales in Marlin's order."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_permute_bias, marlin_permute_scales
    from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import mxfp4_marlin_process_scales

    hidden, inner = _sizes(spec)
    halves, rows, columns = (2, inner, hidden) if key == "gate_up" else (1, hidden, inner)

    def padded(matrices: Tensor, width: int) -> Tensor:
        apart = matrices.unflatten(1, (halves, -1))
        whole = pad(apart, (0, width - apart.shape[3], 0, rows - apart.shape[2])).flatten(1, 2)
        return interleaved(whole) if halves == 2 and spec.activation == GPT_OSS else whole

    def permuted(scale: Tensor) -> Tensor:
        wide = (scale.view(torch.float8_e8m0fnu) if spec.weights == "mxfp4" else scale).to(dtype)
        ordered = marlin_permute_scales(wide.T, columns, halves * rows, _GROUP)
        return mxfp4_marlin_process_scales(ordered) if spec.weights == "mxfp4" else ordered

    options: dict[str, Any] = {"size_k": columns, "size_n": halves * rows, "num_bits": 4}
    if "perm" in inspect.signature(ops.gptq_marlin_repack).parameters:  # 0.26 can reorder groups, and 0.36 cannot
        options["perm"] = codes.new_empty(0, dtype=torch.int32)
    words = (it.view(torch.int32).T.contiguous() for it in padded(codes, columns // 2))
    return (
        torch.stack([ops.gptq_marlin_repack(it, **options) for it in words]),
        None if bias is None else marlin_permute_bias(padded(bias[..., None], 1)[..., 0]),
        torch.stack([permuted(it) for it in padded(scales, columns // _GROUP)]),
    )
