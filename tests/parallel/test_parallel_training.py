"""Expert parallelism with FSDP2, DDP and checkpoints. A function that starts with `_` runs on every rank."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import moec
from moec.errors import InputError
from tests.support.machines import EVERYTHING, SMALL, slow
from tests.support.ranks import rank_and_size, sharded, whole, whole_state

SPEC = SMALL.replace(experts=5, score="sigmoid", selection_bias=True, shared=32)
TOKENS, STEPS, MAX_NORM, RATE = 12, 10, 0.5, 0.02


class Model(nn.Module):
    def __init__(self, mesh, spec=SPEC, **options):
        super().__init__()
        self.read, self.head = nn.Linear(16, 64), nn.Linear(64, 16)
        self.moe = sharded(spec, torch.float32, expert_parallel=mesh, **options)

    def forward(self, x):
        y = self.moe(4 * self.read(x))
        y += 0.1  # in place, which must not lose FSDP's hooks
        return self.head(y)


def grid(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("data", "experts"))


def with_fsdp(mesh, spec=SPEC, **options):
    """Built as a large model is: on the meta device, and given values once it is sharded."""
    with torch.device("meta"):
        model = Model(mesh["experts"], spec)
    fully_shard(model.moe, mesh=mesh["data"], **options)
    fully_shard(model, mesh=init_device_mesh("cpu", (mesh.size(),)), **options)
    model.to_empty(device="cpu").moe.reset_parameters()
    for linear in (model.read, model.head):
        for weight in linear.parameters():
            weight.detach().to_local().uniform_(-0.2, 0.2, generator=torch.Generator().manual_seed(dist.get_rank()))
    return model


def optimiser_of(model, foreach=False):
    # Momentum, unlike Adam, would not hide a gradient of the wrong scale.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=foreach)


def train(model, optimiser, steps, own, clip=moec.clip_grad_norm_, group=None):
    """On the ranks' batches `own`. Gives each step's gradient norm."""
    norms = []
    for step in steps:
        x = torch.randn(4, TOKENS, 16, generator=torch.Generator().manual_seed(step))[own]
        (model(x).float() - x.flip(-1)).square().mean().backward()
        norms.append(clip(model.parameters(), MAX_NORM).item())
        optimiser.step()
        optimiser.zero_grad()
        moec.update_bias(model, RATE, group)
    return norms


def assert_trains_as_one_process(model, optimiser, steps, spec=SPEC, wrapped=None):
    rank, size = rank_and_size()
    start, alone = whole_state(model), dist.new_group([0])
    norms = train(wrapped or model, optimiser, range(steps), rank)
    end, biases = whole_state(model), [None] * size
    dist.all_gather_object(biases, model.moe.selection_bias)
    if rank == 0:
        single = Model(None, spec)
        single.load_state_dict(start)
        expected = train(single, optimiser_of(single), range(steps), slice(size), nn.utils.clip_grad_norm_, alone)
        assert norms == pytest.approx(expected, rel=2e-5) and min(norms) > MAX_NORM
        for name, weight in single.state_dict().items():
            change = (weight - start[name]).norm()
            assert change > 0 and (end[name] - weight).norm() <= 1e-4 * change, name
        assert all(torch.equal(bias, single.moe.selection_bias) for bias in biases)


def _fsdp(shape, spec):
    model = with_fsdp(grid(*shape), spec)
    assert len(model.moe.gate_up.to_local()) <= -(-spec.experts // (shape[0] * shape[1]))
    assert_trains_as_one_process(model, optimiser_of(model, foreach=True), STEPS, spec)


@slow
@pytest.mark.parametrize(("shape", "experts"), [((2, 2), 5), *[((2, 2), 4), ((1, 3), 5)] * EVERYTHING])
def test_fsdp_matches_one_process_over_ten_clipped_steps(ranks, shape, experts):
    ranks.run(shape[0] * shape[1], _fsdp, shape, SPEC.replace(experts=experts))


def _ignored():
    model = Model(dist.group.WORLD)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)), ignored_params=set(model.moe.parameters()))
    assert_trains_as_one_process(model, optimiser_of(model), 2)


def test_fsdp_may_leave_the_layer_to_itself(ranks):
    ranks.run(2, _ignored)


def _idle_under_fsdp():
    with pytest.raises(InputError, match="FSDP needs an expert on every rank, and 5 on 4 leave the last none"):
        with_fsdp(grid(1, 4))(torch.randn(TOKENS, 16))


def test_fsdp_is_refused_on_every_rank_if_one_has_no_expert(ranks):
    ranks.run(4, _idle_under_fsdp)


def _ddp(shape):
    mesh = grid(*shape)
    model = Model(mesh if shape[0] > 1 else dist.group.WORLD)
    assert_trains_as_one_process(model, optimiser_of(model), 3, wrapped=moec.data_parallel(model))
    if shape[0] > 1:
        with pytest.raises(InputError, match="`moe` averages its gradients over 2 ranks, which are not DDP's 4"):
            moec.data_parallel(Model(mesh["experts"]))


@pytest.mark.parametrize("shape", [(2, 2), *[(1, 2)] * EVERYTHING])
def test_ddp_matches_one_process(ranks, shape):
    ranks.run(shape[0] * shape[1], _ddp, shape)


def _mixed(wrapper):
    rank, size = rank_and_size()
    if wrapper == "fsdp":
        model = wrapped = with_fsdp(grid(1, 2), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    else:
        model = Model(dist.group.WORLD if wrapper == "data_parallel" else None)
        wrapped = moec.data_parallel(model) if wrapper == "data_parallel" else DistributedDataParallel(model)
    model.moe.selection_bias.fill_(8)  # beside which bfloat16 would lose a step
    seen = []
    model.moe.register_forward_hook(lambda layer, _, y: seen.append((y.dtype, layer.selection_bias.dtype)))
    with torch.autocast("cpu", torch.bfloat16, enabled=wrapper != "fsdp", cache_enabled=False):
        train(wrapped, optimiser_of(model), range(2), rank)
    biases = [None] * size
    dist.all_gather_object(biases, model.moe.selection_bias)
    assert seen == [(torch.bfloat16, torch.float32)] * 2 and model.moe.down.dtype == torch.float32
    assert torch.equal(*biases) and (biases[0] - 8).abs().max().item() == pytest.approx(2 * RATE, rel=1e-3)
    if wrapper != "fsdp":
        assert model.bfloat16().moe.down.dtype == torch.bfloat16 and torch.equal(model.moe.selection_bias, biases[0])


@pytest.mark.parametrize("wrapper", ["fsdp", "data_parallel", "ddp"])
def test_the_selection_bias_stays_fp32_and_equal_under_mixed_precision(ranks, wrapper):
    ranks.run(2, _mixed, wrapper)


def everything_of(model, optimiser):
    momenta = {name: optimiser.state[weight]["momentum_buffer"] for name, weight in model.named_parameters()}
    return whole_state(model) | {f"momentum of {name}": whole(value) for name, value in momenta.items()}


def _save(folder):
    model = with_fsdp(grid(2, 2))
    optimiser = optimiser_of(model)
    train(model, optimiser, range(1), dist.get_rank())
    dcp.save(dict(zip(("model", "optimiser"), get_state_dict(model, optimiser), strict=True)), checkpoint_id=folder)
    return {name: value.numpy() for name, value in everything_of(model, optimiser).items()}


def _load(folder, saved):
    def assert_restored(found):
        assert [name for name, value in found.items() if not (value.numpy() == saved[name]).all()] == []

    model = Model(dist.group.WORLD)
    optimiser = optimiser_of(model)
    state = dict(zip(("model", "optimiser"), get_state_dict(model, optimiser), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimiser, model_state_dict=state["model"], optim_state_dict=state["optimiser"])
    assert_restored(everything_of(model, optimiser))

    placement = moec.plan_placement([9, 1, 1, 4, 1], dist.get_world_size(), 2)
    for model in (Model(dist.group.WORLD, placement=placement), Model(None)):
        state = {"model": model.state_dict()}
        dcp.load(state, checkpoint_id=folder)
        model.load_state_dict(state["model"])
        assert_restored(whole_state(model))


def test_a_checkpoint_loads_at_another_world_size_and_under_a_placement(ranks, tmp_path):
    ranks.run(3, _load, tmp_path, ranks.run(4, _save, tmp_path)[0])


def _initial(fsdp_experts):
    torch.manual_seed(dist.get_rank())
    found = []
    for experts in (5, 4):
        spec = SPEC.replace(experts=experts)
        layer = with_fsdp(grid(2, 2), spec).moe if fsdp_experts else sharded(spec, torch.float32)
        torch.manual_seed(dist.get_rank())
        layer.reset_parameters()
        found.append({name: value.tolist() for name, value in whole_state(layer).items()})
    return found


def test_initial_weights_differ_between_experts_and_not_with_the_ranks(ranks):
    first, *others = ranks.run(3, _initial, False) + ranks.run(4, _initial, True)
    assert all(other == first for other in others)
    assert len({str(expert) for expert in first[0]["down"]}) == 5
    assert 0.9 < torch.tensor(first[0]["down"]).abs().max() * 32**0.5 <= 1
