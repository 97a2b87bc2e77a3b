"""The override, inside the real torchtitan."""

from dataclasses import dataclass

import pytest
import torch

pytest.importorskip("torchtitan")

from torchtitan.config.override import OverrideConfig, apply_overrides, parse_cli_imports
from torchtitan.models.common import activation
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import LocalTokenDispatcher
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

from moec.errors import SpecError
from moec.integrations.torchtitan import MoecExperts, experts
from moec.runtime.check import distance
from tests.support import titan
from tests.support.ranks import Ranks


@pytest.fixture(scope="module")
def own_ranks():
    """torchtitan keeps its meshes in globals, so it gets processes that no other test uses."""
    pool = Ranks()
    yield pool
    pool.close()


@pytest.mark.parametrize("size", [1, 2])
def test_five_steps_match_torchtitans_own_experts(own_ranks, size):
    for (losses, gradients, stock), (our_losses, our_gradients, ours) in own_ranks.run(size, titan.both_ways):
        assert (stock, ours) == (("RoutedExperts", 4 // size), ("MoecExperts", 4 // size))
        assert our_losses == pytest.approx(losses, rel=2e-3) and losses[-1] < losses[0] - 1
        assert our_gradients.keys() == gradients.keys()
        assert max(float((our_gradients[name] - one).norm() / one.norm()) for name, one in gradients.items()) < 2e-2


def config_of(linear=GroupedLinear, **fields):
    return RoutedExperts.Config(
        w13=linear.Config(group_size=4, in_features=64, out_features=32, num_linears=2),
        w2=linear.Config(group_size=4, in_features=32, out_features=64),
        token_dispatcher=LocalTokenDispatcher.Config(num_experts=4, top_k=2),
        **fields,
    )


@pytest.mark.parametrize(
    "config",
    [
        config_of(GptOssGroupedLinear, activation_fn=activation.ClampedSwiGLU.Config(limit=1.0)),
        config_of(activation_fn=activation.LimitedSwiGLU.Config(limit=1.0)),
        config_of(activation_fn=activation.SiTUGLU.Config(beta=0.5, linear_beta=2.0)),
    ],
    ids=lambda config: type(config.activation_fn).__qualname__,
)
def test_other_experts_match(config):
    torch.manual_seed(0)
    stock, ours = config.build(), experts(config, simulate=True).build()
    for weight in stock.parameters():
        torch.nn.init.normal_(weight, std=0.15)
    ours.load_state_dict(stock.state_dict())
    gates, ids = torch.rand(13, 4).topk(2)
    call = torch.randn(13, 64).bfloat16(), gates, ids, torch.zeros(13, 4, dtype=torch.bool).scatter(1, ids, True)
    with torch.no_grad():
        assert max(distance(ours(*call), stock(*call).double())) < 2e-2


def test_what_the_kernels_would_leave_out_is_refused():
    class Adapted(GroupedLinear):
        @dataclass(kw_only=True, slots=True)
        class Config(GroupedLinear.Config):
            pass

    with pytest.raises(SpecError, match="as w13, and this model has Adapted"):
        experts(config_of(Adapted)).build()


def test_the_command_line_names_the_override():
    config = titan.tiny_config()
    apply_overrides(OverrideConfig(imports=parse_cli_imports(["moec.integrations.torchtitan.experts"])), config)
    assert [type(found[1]) for found in config.traverse(RoutedExperts.Config)] == [MoecExperts.Config]
