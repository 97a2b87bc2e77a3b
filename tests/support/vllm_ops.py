"""Plain torch in place of the C++ ops that vLLM's Python calls around its Triton kernels."""

import torch
import torch.nn.functional as F

from moec.ir.interpret import dequantize


def silu_and_mul(out, x):
    g, u = x.float().chunk(2, -1)
    out.copy_(F.silu(g) * u)


def swigluoai_and_mul(out, x, alpha=1.702, limit=7.0):
    g, u = x[..., ::2].float().clamp(max=limit), x[..., 1::2].float().clamp(-limit, limit)
    out.copy_(g * torch.sigmoid(alpha * g) * (u + 1))


def per_token_group_fp8_quant(x, codes, scales, group, least, low, high, powers_of_two, *unused):
    assert not powers_of_two
    grouped = x.float().unflatten(-1, (-1, group))
    scales.copy_(grouped.abs().amax(-1).clamp(min=least) / high)
    codes.copy_((grouped / scales[..., None]).clamp(low, high).flatten(-2))


def cutlass_scaled_mm(out, a, b, a_scales, b_scales, bias):
    b_scales = b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    out.copy_((a.float() * a_scales.repeat_interleave(128, 1)) @ (b.float() * b_scales))


def topk_softmax(gates, ids, _, logits, normalize, *unused):
    best = logits.float().softmax(-1).topk(ids.shape[1])
    gates.copy_(best.values / best.values.sum(-1, keepdim=True) if normalize else best.values)
    ids.copy_(best.indices)


def grouped_topk(logits, groups, kept, top_k, normalize, scale, bias, scoring, *unused):
    assert scoring == 1
    scores = logits.float().sigmoid()
    keys = (scores + bias).unflatten(1, (groups, -1))
    losers = keys.topk(2).values.sum(-1).topk(groups - kept, largest=False).indices
    ids = keys.scatter(1, losers[..., None].expand(-1, -1, keys.shape[2]), -torch.inf).flatten(1).topk(top_k).indices
    gates = scores.gather(1, ids)
    return scale * (gates / gates.sum(-1, keepdim=True) if normalize else gates), ids.int()


def moe_align_block_size(ids, experts, block, slots, owners, total, *unused):
    slots.fill_(ids.numel())
    start = 0
    for expert in range(experts):
        (mine,) = (ids.flatten() == expert).nonzero(as_tuple=True)
        end = start + len(mine) + -len(mine) % block
        slots[start : start + len(mine)], owners[start // block : end // block] = mine, expert
        start = end
    total.fill_(start)


def moe_sum(parts, out, *unused):
    out.copy_(parts.float().sum(1))


def gptq_marlin_repack(words, *arguments):
    """Marlin's shape, with the codes left in the order that `marlin_gemm` reads."""
    columns, rows = [one for one in arguments if isinstance(one, int)][:2]
    assert words.shape == (columns // 8, rows) and words.is_contiguous()
    return words.reshape(columns // 16, 2 * rows)


def marlin_gemm(x, out, words, bias, scales, *arguments, moe_block_size, top_k, mul_topk_weights, **sizes):
    """Undoes vLLM's own orders of scales and biases, so it checks an adapter's use of them, and not Marlin."""
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_permute_bias, marlin_permute_scales

    slots, owners, total, gates = arguments[-4:]
    rows, columns, fp4 = sizes["size_n"], sizes["size_k"], scales.dtype == torch.float8_e8m0fnu
    scale_order = marlin_permute_scales(torch.arange(scales[0].numel()).view(-1, rows), columns, rows, 32)
    if fp4:
        scale_order, scales = scale_order.view(-1, 4)[:, [0, 2, 1, 3]], scales.view(torch.uint8)
    for block, expert in zip(slots[:total].split(moe_block_size), owners.tolist(), strict=False):
        mine = block[block < gates.numel()].long()
        codes = words[expert].reshape(-1, rows).T.contiguous().view(torch.uint8)
        scale = scales[expert].flatten()[scale_order.flatten().argsort()].view(-1, rows).T
        y = x[mine // top_k].float() @ dequantize("mxfp4" if fp4 else "int4", codes, scale).float().T
        if bias is not None:
            y += bias[expert][marlin_permute_bias(torch.arange(rows)).argsort()]
        out[mine] = (y * gates.flatten()[mine, None] if mul_topk_weights else y).to(out)
    return out


def install(monkeypatch):
    from vllm import _custom_ops

    for op in (silu_and_mul, swigluoai_and_mul, per_token_group_fp8_quant, cutlass_scaled_mm, gptq_marlin_repack):
        monkeypatch.setattr(torch.ops._C, op.__name__, op, raising=False)
    for op in (topk_softmax, grouped_topk, moe_align_block_size, moe_sum):
        monkeypatch.setattr(torch.ops._moe_C, op.__name__, op, raising=False)
    monkeypatch.setattr(_custom_ops, "moe_wna16_marlin_gemm", marlin_gemm)
