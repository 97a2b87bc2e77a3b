"""Liger's fused experts. They have no router, and store pre-activations for a backward pass even in inference."""

from __future__ import annotations

from moec.benchmark.peers.base import Arguments, Bound, Setting, Side

# Its own search compiles 200 kernels for each shape. These are (tile sizes, warps, stages), from within that search.
_PRODUCTS = (((128, 64), 4, 3), ((128, 64), 8, 4), ((64, 64), 4, 4))
_OUTERS = (((128, 128, 32), 4, 2), ((128, 128, 32), 8, 2), ((64, 128, 32), 4, 2))
_SUMS = (((512, 4), 4, 4), ((512, 1), 4, 4))


def adapt(setting: Setting) -> Side:
    setting.require(scope="experts")
    setting.require_gpu()
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    notes = () if setting.thorough else (f"its search is cut to {len(_PRODUCTS)} tilings a product",)
    if not setting.thorough:
        shorten_search()

    def bind(call: Arguments) -> Bound:
        arguments = call["x"], call["gate_up"], call["down"], call["ids"].int(), call["gates"]
        return Bound(lambda: LigerFusedMoEFunction.apply(*arguments), notes=notes)

    return bind


def shorten_search() -> None:
    from liger_kernel.ops import fused_moe_kernels as kernels

    for kernel, wanted in (
        (kernels._fused_up_proj_swiglu_kernel, _PRODUCTS),
        (kernels._fused_down_proj_kernel, _PRODUCTS),
        (kernels._moe_bwd_down_proj_kernel, _PRODUCTS),
        (kernels._moe_bwd_dX_expanded_kernel, _PRODUCTS),
        (kernels._moe_bwd_dW1_kernel, _OUTERS),
        (kernels._moe_bwd_dW2_kernel, _OUTERS),
        (kernels._token_gather_weighted_sum_kernel, _SUMS),
    ):
        kept = [it for it in kernel.configs if (tuple(it.kwargs.values()), it.num_warps, it.num_stages) in wanted]
        kernel.configs = kept or kernel.configs
