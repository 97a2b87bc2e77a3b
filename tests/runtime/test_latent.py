"""Routed experts between two projections, as in Nemotron 3 Super and Kimi K3."""

import pytest
import torch
from torch.nn.functional import linear, rms_norm

import moec
from moec.errors import InputError, SpecError
from moec.runtime.check import TOLERANCE, compare_gradients, random_inputs
from moec.spec import presets
from tests.support import checkpoints
from tests.support import tiny_models as tiny
from tests.support.machines import TOKENS, assert_exact, slow

SPEC = moec.LayerSpec(96, 32, 6, 2, shared=48, latent=64, latent_norm=True)


def test_forward(machine, family):
    op = machine.compile(SPEC, family)
    assert_exact(op, machine.inputs(op, TOKENS[family]))


def test_gradients(machine):
    op = machine.compile(SPEC)
    errors = compare_gradients(op, machine.inputs(op, 13))
    assert {"latent_in", "latent_norm", "latent_out"} <= set(errors)
    assert max(errors.values()) <= 2 * TOLERANCE[torch.bfloat16], errors


def test_a_checkpoint_of_kimi_k3_computes_its_published_equations(tmp_path):
    sizes = dict(hidden_size=96, routed_expert_hidden_size=64, moe_intermediate_size=32, num_experts=4)
    text = presets.CONFIGS["kimi-k3"] | sizes | dict(num_experts_per_token=2, model_type="kimi_linear", dtype="float32")
    shapes = {"gate.weight": (4, 96), "gate.e_score_correction_bias": (4,), "routed_expert_norm.weight": (64,)}
    shapes |= {"routed_expert_down_proj.weight": (64, 96), "routed_expert_up_proj.weight": (96, 64)}
    mlps = {f"experts.{e}": (("w1", "w3", "w2"), 32, 64) for e in range(4)}
    mlps["shared_experts"] = ("gate_proj", "up_proj", "down_proj"), 64, 96
    for stem, (names, width, outer) in mlps.items():
        shapes |= {f"{stem}.{name}.weight": (width, outer) for name in names[:2]}
        shapes[f"{stem}.{names[2]}.weight"] = (outer, width)
    torch.manual_seed(0)
    w, x = {name: torch.randn(shape) / 3 for name, shape in shapes.items()}, torch.randn(5, 96)
    tensors = {f"language_model.model.layers.1.block_sparse_moe.{name}": it for name, it in w.items()}
    checkpoints.write(tmp_path, dict(model_type="kimi_k3", text_config=text | dict(quantization_config=None)), tensors)

    def mlp(stem, z):
        gate, up, down = (w[f"{stem}.{name}.weight"] for name in mlps[stem][0])
        g, u = linear(z, gate), linear(z, up)
        return linear(4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh(), down)

    scores = linear(x, w["gate.weight"]).sigmoid()
    ids = (scores + w["gate.e_score_correction_bias"]).topk(2).indices
    gates = torch.zeros_like(scores).scatter(1, ids, scores.gather(1, ids))
    z = linear(x, w["routed_expert_down_proj.weight"])
    total = sum(gates[:, e, None] * mlp(f"experts.{e}", z) for e in range(4)) / gates.sum(1, keepdim=True)
    routed = linear(rms_norm(total, (64,), w["routed_expert_norm.weight"], 1e-5), w["routed_expert_up_proj.weight"])
    with torch.no_grad():
        assert tiny.distance(moec.MoE.from_pretrained(tmp_path, 1)(x), routed + mlp("shared_experts", x)) < 1e-5


def test_nemotrons_latent_block_is_fused_and_loads_packed(tmp_path):
    model = tiny.build("nemotron_h", moe_latent_size=32)
    model.save_pretrained(tmp_path)
    expected = tiny.run(model)
    assert {(it.patched, it.spec.latent) for it in moec.patch(model)} == {("block", 32)}
    assert tiny.distance(tiny.run(model), expected) < 2e-5
    packed = moec.from_pretrained(tmp_path, weights="fp8_tensor")
    assert 0 < tiny.distance(tiny.run(packed), expected) < 0.1
    index, block = next((n, it.mixer) for n, it in enumerate(model.model.layers) if hasattr(it.mixer, "experts"))
    assert torch.equal(moec.MoE.from_pretrained(tmp_path, index).latent_out, block.fc2_latent_proj.weight)


def _parallel():
    from tests.parallel.test_parallel import assert_matches_one_process
    from tests.support.ranks import sharded

    layer = sharded(SPEC, torch.float32)
    assert moec.warmup(layer, 1)
    assert_matches_one_process(layer, [9, 11])


@slow
def test_expert_parallelism_sends_latent_rows(ranks):
    ranks.run(2, _parallel)


def test_the_norm_needs_a_latent_width_and_the_whole_sum():
    with pytest.raises(SpecError, match="needs a latent projection"):
        SPEC.replace(latent=0)
    with pytest.raises(SpecError, match="has no shards"):
        SPEC.shard(2)
    op = moec.compile(SPEC)
    with pytest.raises(InputError, match="takes no `expert_map`"):
        op(**random_inputs(op.definition.graph(), 1, torch.float32), expert_map=torch.arange(6))
