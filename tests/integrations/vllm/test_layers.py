"""Single layers from vLLM's factory, against vLLM's own routers and activations. .ci/vllm runs these."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("vllm")

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import activation as stock
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from moec.integrations.vllm.plugin import Plugin
from tests.support.machines import assert_close

HIDDEN, WIDTH, EXPERTS, TOKENS = 64, 32, 8, 4


@pytest.fixture
def build(monkeypatch):
    """Gives a layer with random weights, and what the plugin's line would say of it."""
    monkeypatch.setattr(RoutedExperts, "_get_quant_method", RoutedExperts._get_quant_method)  # to undo the next line
    (plugin := Plugin(True, [])).install()
    config = VllmConfig()
    config.scheduler_config.max_num_batched_tokens = 1  # so that little is planned ahead

    def make(**options):
        torch.manual_seed(0)
        alone = dict(params_dtype=torch.bfloat16, tp_size=1, dp_size=1, pcp_size=1, prefix="model.layers.3.experts")
        runner = FusedMoEFactory(EXPERTS, 2, HIDDEN, WIDTH, **alone | options)
        for weight in (runner.routed_experts.w13_weight, runner.routed_experts.w2_weight):
            weight.data.normal_(std=0.2)
        (fate,) = plugin.untold
        return runner, fate

    with set_current_vllm_config(config), torch.no_grad():
        yield make


def swiglu(rows):
    return stock.SiluAndMul.forward_native(rows)


def assert_matches(runner, activation=swiglu):
    layer, x, logits = runner.routed_experts, torch.randn(TOKENS, HIDDEN).bfloat16(), torch.randn(TOKENS, EXPERTS)
    gates, ids = runner.router.select_experts(x, logits)
    rows = activation(torch.einsum("th,tkih->tki", x.double(), layer.w13_weight.double()[ids]))
    expected = torch.einsum("tk,tki,tkhi->th", gates.double(), rows.double(), layer.w2_weight.double()[ids])
    routes = layer.quant_method.is_monolithic
    assert_close(layer.forward_monolithic(x, logits) if routes else layer.forward_modular(x, gates, ids), expected)


GROUPS = dict(use_grouped_topk=True, num_expert_group=4, topk_group=2)
BIASED = dict(scoring_func="sigmoid", e_score_correction_bias=torch.linspace(-0.3, 0.3, EXPERTS))


@pytest.mark.parametrize(
    ("options", "whose"),
    [
        (dict(renormalize=False), "with top-k"),
        (dict(scoring_func="sigmoid"), "with top-k"),
        (GROUPS | dict(renormalize=False), "with top-k"),
        (BIASED, "with top-k"),
        (BIASED | GROUPS | dict(routed_scaling_factor=2.5), "with top-k"),
        (GROUPS | dict(routed_scaling_factor=2.5), "after vLLM's top-k"),
        (dict(custom_routing_function=lambda gating_output, topk, **_: (-gating_output).topk(topk)), "after vLLM's"),
    ],
)
def test_a_router(build, options, whose):
    runner, fate = build(**options)
    assert whose in fate
    assert_matches(runner)


def test_vllm_keeps_top_k_for_other_scores(build):
    runner, fate = build(**BIASED | dict(scoring_func="sqrtsoftplus"))  # its own CPU op for this is not in the wheel
    assert "after vLLM's top-k" in fate and not runner.is_monolithic


def native(kind, **fields):
    return lambda rows: kind.forward_native(SimpleNamespace(**fields), rows)


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        (dict(swiglu_limit=1.0), native(stock.SiluAndMulWithClamp, swiglu_limit=1.0, alpha=1, beta=0)),
        (
            dict(activation="swigluoai_uninterleave", swiglu_limit=1.0, swiglu_alpha=1.7, swiglu_beta=1.0),
            native(stock.SiluAndMulWithClamp, swiglu_limit=1.0, alpha=1.7, beta=1),
        ),
        (dict(activation="swiglustep", swiglu_limit=1.0), native(stock.SwigluStepAndMul, limit=1.0)),
        (
            dict(activation="situ", activation_situ_beta=0.5, activation_situ_linear_beta=2.0),
            native(stock.SituAndMul, beta=0.5, linear_beta=2.0),
        ),
        (dict(activation="gelu_tanh"), native(stock.GeluAndMul, approximate="tanh")),
        (dict(activation="relu2_no_mul", ckpt_names=("up", "down", None)), lambda rows: F.relu(rows).square()),
    ],
)
def test_an_activation(build, options, activation):
    runner, fate = build(**options)
    assert fate.startswith("run on moec")
    assert_matches(runner, activation)


class OwnWay(RoutedExperts):
    def forward_modular(self, *given, **named):
        return 2 * super().forward_modular(*given, **named)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(activation="gelu", swiglu_limit=3.0), "no activation gelu with a limit of 3.0"),
        (dict(routed_experts_cls=OwnWay), "in a way of its own"),
    ],
)
def test_what_moec_cannot_run_keeps_vllms_own_method(build, options, reason):
    runner, fate = build(**options)
    assert fate.startswith("stay with vLLM") and reason in fate
    assert not hasattr(runner.routed_experts.quant_method, "service")
