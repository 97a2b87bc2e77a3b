"""vLLM's CPU platform, with plain torch in place of the C++ attention that the CUDA wheel lacks."""

import torch
from vllm.platforms.cpu import CpuPlatform

from tests.support import vllm_ops

_library = torch.library.Library("_C", "FRAGMENT")
_library.define("init_cpu_memory_env(int[] nodes) -> ()")
_library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
_library.define("silu_and_mul(Tensor! out, Tensor x) -> ()")
_library.impl("silu_and_mul", vllm_ops.silu_and_mul, "CompositeExplicitAutograd")


def write_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    """A cache is [block, head, position, channel]. Slot -1 is padding."""
    used = (slots >= 0).nonzero().flatten()
    for new, cache in ((keys, key_cache), (values, value_cache)):
        cache.transpose(1, 2)[slots[used] // cache.shape[2], slots[used] % cache.shape[2]] = new[used]


def attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    window, sinks = options["sliding_window"], options.get("s_aux")
    for row, length in enumerate(seq_lens.tolist()):
        mine, positions = slice(*query_start_loc[row : row + 2].tolist()), torch.arange(length)
        blocks, offsets = block_table[row, positions // key_cache.shape[2]].long(), positions % key_cache.shape[2]
        copies = query.shape[1] // key_cache.shape[1]
        keys, values = (
            one[blocks, :, offsets].float().repeat_interleave(copies, 1) for one in (key_cache, value_cache)
        )
        scores = scale * torch.einsum("qhc,khc->hqk", query[mine].float(), keys)
        behind = positions[length - scores.shape[1] :, None] - positions
        scores = scores.masked_fill((behind < 0) | (behind >= (window if window > 0 else length)), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks.float()[:, None, None])
        output[mine] = torch.einsum("hqk,khc->qhc", (scores - total).exp(), values).view_as(output[mine])


def stock_experts(out, x, w13, w2, b13, b2, gates, ids, *_):
    """For a layer that stays with vLLM: unpacked SwiGLU experts."""
    g, u = torch.einsum("th,tkih->tki", x.float(), w13[ids].float()).chunk(2, -1)
    out.copy_(torch.einsum("tk,tki,tkhi->th", gates.float(), torch.nn.functional.silu(g) * u, w2[ids].float()))


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_attn_backend_cls(cls, *given, **named):
        """Every worker asks this while it builds a model, when the modules below can be imported."""
        from vllm import _cpu_ops
        from vllm.model_executor.layers import utils
        from vllm.model_executor.layers.fused_moe.experts import cpu_moe

        _cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = write_cache, attention
        _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
        cpu_moe.cpu_fused_moe, cpu_moe.cpu_prepack_moe_weight = stock_experts, lambda weight, isa: weight
        utils.check_cpu_sgl_kernel = lambda *_: False
        return super().get_attn_backend_cls(*given, **named)
