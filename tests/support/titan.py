"""Tiny torchtitan models, trained on the CPU with their own experts or with moec's."""

from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torchtitan.config import PrecisionConfig
from torchtitan.config.override import OverrideConfig, apply_overrides
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import ParallelismContext
from torchtitan.distributed.activation_remat import DefaultActivationRematConfig
from torchtitan.distributed.local_compile import LocalCompileConfig
from torchtitan.models.common.attention.attention import FlexInnerAttention
from torchtitan.models.common.moe import RoutedExperts, TokenChoiceTopKRouter
from torchtitan.models.qwen3 import flavors

from tests.support.ranks import whole

OVERRIDE = ("moec.integrations.torchtitan.experts", {"simulate": True})
TOKENS, STEPS = 32, 5
_SMALL = dict(n_layers=1, n_heads=2, n_kv_heads=2, moe_hidden_dim=32, num_experts=4, top_k=2)


def tiny_config(parallelism=None):
    layers = flavors._build_qwen3_moe_layers
    with patch.object(flavors, "_build_qwen3_moe_layers", lambda **sizes: layers(**sizes | _SMALL)):
        options = dict(parallelism=parallelism or ParallelismConfig(), seq_len=TOKENS, attn_backend="flex")
        return flavors.build_model_config("debugmodel_moe", **options)


def _attention(self, *query_key_value, scale=None, **_):
    """Flex attention has no backward pass on a CPU."""
    heads_first = (one.transpose(0, 1) for one in query_key_value)
    return F.scaled_dot_product_attention(*heads_first, is_causal=True, scale=scale).transpose(0, 1)


def _uneven_all_to_all(outputs, inputs, group=None, async_op=False):
    """gloo has only the flat form."""
    flat = torch.cat([one.flatten() for one in outputs])
    sizes = [[one.numel() for one in side] for side in (outputs, inputs)]
    dist.all_to_all_single(flat, torch.cat([one.flatten() for one in inputs]), *sizes, group=group)
    for output, part in zip(outputs, flat.split(sizes[0]), strict=True):
        output.copy_(part.view_as(output))


def _policy(param_dtype_override_fn, **fields):
    """That field is newer than torch 2.14, and this model overrides no parameter's dtype."""
    return MixedPrecisionPolicy(**fields)


def both_ways():
    """`_train`'s results with torchtitan's experts and with moec's, with an expert-parallel rank in each process."""
    ranks, choices, choose = dist.get_world_size(), [], TokenChoiceTopKRouter._select_experts

    def record(*given, **named):
        choices.append(choose(*given, **named))
        return choices[-1]

    with (
        patch("torchtitan.distributed.parallelism_context.device_type", "cpu"),
        patch("torchtitan.distributed.fsdp.MixedPrecisionPolicy", _policy),
        patch.object(FlexInnerAttention, "forward", _attention),
        patch.object(dist, "all_to_all", _uneven_all_to_all),
    ):
        context = ParallelismContext(1, ranks, 1, 1, 1, ranks, ranks, False)
        context.build_mesh()
        with context.activate_spmd(), patch.object(TokenChoiceTopKRouter, "_select_experts", record):
            stock = _train(_parallelized(context, []))
            # Rounding tips near ties from the second step on, and the runs would drift apart. So they route alike.
            with patch.object(TokenChoiceTopKRouter, "_select_experts", side_effect=choices):
                return stock, _train(_parallelized(context, [OVERRIDE]))


def _parallelized(context, imports):
    """As torchtitan's trainer builds a model: under FSDP2 in bfloat16, with its default activation checkpointing."""
    parallelism = ParallelismConfig(expert_parallel_degree=context.ep)
    config = tiny_config(parallelism)
    apply_overrides(OverrideConfig(imports=imports), config)
    with torch.device("meta"):
        model = config.build()
    model.parallelize(
        parallelism_context=context,
        precision=PrecisionConfig(),
        parallelism=parallelism,
        local_compile=LocalCompileConfig(regions=[]),
        activation_remat=DefaultActivationRematConfig(),
        dump_folder="",
    )
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # the only one that gloo has
    torch.manual_seed(dist.get_rank())  # or each rank's experts would be the same
    model.to_empty(device="cpu").init_states(buffer_device=torch.device("cpu"))
    with torch.no_grad():  # so that the experts are a large part of the output
        for name, weight in model.named_parameters():
            weight *= 4 if "routed_experts" in name else 1
    return model


def _train(model):
    """Each step's loss, the first step's gradients, and the experts' class and their count on this rank."""
    tokens = torch.randint(2048, (TOKENS + 1,), generator=torch.Generator().manual_seed(dist.get_rank()))
    optimizer, losses, gradients = torch.optim.AdamW(model.parameters(), 1e-3), [], {}
    for _ in range(STEPS):
        logits = model(tokens[:-1], torch.arange(TOKENS), aux_loss_denominators=torch.tensor([float(TOKENS)]))
        loss = F.cross_entropy(logits.float(), tokens[1:])
        optimizer.zero_grad()
        loss.backward()
        gradients = gradients or {name: whole(one.grad).clone() for name, one in model.named_parameters()}
        optimizer.step()
        losses.append(loss.item())
    experts = next(module for module in model.modules() if isinstance(module, RoutedExperts))
    return losses, gradients, (type(experts).__name__, len(experts.w2.weight.to_local()))
