"""Expert parallelism in real processes on gloo. A function that starts with `_` runs on every rank."""

import copy
import os
import signal
import time
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import moec
from moec.errors import ExchangeError, InputError
from moec.runtime import call
from tests.support.machines import EVERYTHING, MACHINES, SIMULATED, SMALL, assert_close
from tests.support.ranks import assert_matches_one_process, rank_and_size, sharded, whole_state

# Two, three and four ranks hold 3 + 2, 2 + 2 + 1 and 2 + 2 + 1 + 0 of these experts.
FIVE = SMALL.replace(experts=5, score="sigmoid", selection_bias=True, shared=32)
COUNTS = {2: [9, 14], 3: [12, 0, 9], 4: [0, 15, 10, 9]}
# Expert 0 is on every rank, and the last rank has a slot fewer.
REPLICAS = moec.Placement([[3, 0, 1], [0, 4, 2], [0, 3]])


def _matches(machine=SIMULATED):
    rank, size = rank_and_size()
    layer = sharded(FIVE, machine=machine)
    assert layer.gate_up.placements == (Shard(0),) and layer.router.placements == (Replicate(),)
    assert len(layer.gate_up.to_local()) == {2: [3, 2], 3: [2, 2, 1], 4: [2, 2, 1, 0]}[size][rank]
    assert assert_matches_one_process(layer, COUNTS[size]).unique().tolist() == [0, 1, 2, 3, 4]

    first = -(-5 // size)
    layer.selection_bias[:first] = -9  # the first rank receives nothing
    assert assert_matches_one_process(layer, COUNTS[size]).min() == first
    assert rank or not layer.gate_up.grad.to_local().any()
    layer.selection_bias[:2] = 9  # and now everything
    assert assert_matches_one_process(layer, COUNTS[size]).max() == 1

    y = layer(torch.empty(0, 3, 64, dtype=torch.bfloat16))
    y.sum().backward()
    assert y.shape == (0, 3, 64)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_outputs_and_gradients_match_one_process(ranks, size):
    ranks.run(size, _matches)


def _native():
    assert_matches_one_process(sharded(FIVE, machine=MACHINES[1]), [12, 9])


@pytest.mark.skipif(not EVERYTHING, reason="set MOEC_TEST_ALL=1; the benchmark's test checks the forward pass")
def test_on_the_cpu_target(ranks):
    ranks.run(2, _native)


VARIANTS = {
    "identity": (FIVE.replace(identity_experts=2, shared_gate=True, expert_bias=True), torch.float32, ["residual"]),
    "hash": (SMALL.replace(select="hash", weight_on="input", activation="relu(u)"), torch.float16, []),
    "replayed": (SMALL.replace(router_input=True, expert_scale=True, router_bias=True), torch.bfloat16, ["ids"]),
    "odd": (SMALL.replace(hidden=37, top_k=3, groups=(3, 2)), torch.bfloat16, []),
}


def _variant(spec, dtype, given):
    assert_matches_one_process(sharded(spec, dtype, vocabulary=1000, recompute=bool(given)), [9, 11], given)


@pytest.mark.parametrize("name", VARIANTS)
def test_other_layers_and_dtypes(ranks, name):
    ranks.run(2, _variant, *VARIANTS[name])


def _packed(form):
    _, size = rank_and_size()
    layer = sharded(FIVE.replace(hidden=128, intermediate=128, shared=128).quantized(form), packed=True)
    assert layer.down.itemsize == 1 and layer.down_scale.placements == (Shard(0),)
    assert_matches_one_process(layer, COUNTS[size], backward=EVERYTHING or size == 2)
    replicated = sharded(layer.spec, packed=True, expert_parallel=init_device_mesh("cpu", (size, 1)))
    replicated.load_state_dict(layer.state_dict())
    assert torch.equal(replicated.down.to_local().float(), whole_state(layer)["down"].float())


@pytest.mark.parametrize("form", ["int4", "fp8", "mxfp4", "nvfp4", "int4_128_zp", "fp8_tensor"])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_quantised_experts(ranks, size, form):
    if not EVERYTHING and form != {2: "int4", 3: "fp8", 4: "mxfp4"}[size]:
        pytest.skip("set MOEC_TEST_ALL=1")
    ranks.run(size, _packed, form)


def _pretrained(folders, complete, placement):
    options = {"target": "h100", "simulate": True, "expert_parallel": dist.group.WORLD, "placement": placement}
    layer = moec.MoE.from_pretrained(folders[dist.get_rank()], 1, **options)
    expected = moec.MoE.from_pretrained(complete, 1).state_dict()
    assert layer.packed and not layer.training and not any(weight.is_meta for weight in layer.parameters())
    other = moec.MoE(layer.spec, dtype=torch.bfloat16, packed=True, **options)
    other.load_state_dict(expected)
    for found in (whole_state(layer), whole_state(other)):
        assert found.keys() == expected.keys()
        assert [name for name, value in expected.items() if not torch.equal(found[name].float(), value.float())] == []


@pytest.mark.parametrize(
    ("layout", "placement"), [("channels", None), ("deepseek-v3", moec.Placement([[3, 0], [1, 2], [0]]))]
)
def test_from_pretrained_reads_only_the_local_experts(ranks, tmp_path, layout, placement):
    from tests.support import checkpoints  # which imports transformers, and so not in every rank

    model, folders = checkpoints.layer(layout, width=128), []
    for rank, held in enumerate((placement or moec.Placement.even(4, 3)).held):
        # Each tensor has a file, and a rank's folder lacks those of the other ranks' experts.
        folders.append(checkpoints.write(tmp_path / str(rank), model.config, model.tensors, len(model.tensors)))
        for at, name in enumerate(model.tensors):
            if any(f".experts.{expert}." in name for expert in range(4) if expert not in held):
                (folders[-1] / f"model-{at}.safetensors").unlink()
    ranks.run(3, _pretrained, folders, checkpoints.write(tmp_path / "all", model.config, model.tensors), placement)


def _same_as_a_whole_layer():
    rank, _ = rank_and_size()
    layer, alone, x = sharded(FIVE), SIMULATED.module(FIVE), torch.randn(2, 2, 6, 64).bfloat16()[rank]
    layer.load_state_dict(alone.state_dict())
    x[0, 1] = torch.nan
    (y, routing), (expected, own) = layer(x, return_routing=True), alone(x, return_routing=True)
    good = ~x.isnan().any(-1)
    assert torch.equal(y.isnan().any(-1), ~good) and torch.equal(routing.ids, own.ids)
    assert_close(y[good], expected[good])
    assert_close(routing.scores[good], own.scores[good])
    assert torch.equal(copy.deepcopy(layer)(x, return_routing=True)[0][good], y[good])


def test_a_whole_layers_weights_load_and_a_nan_stays_in_its_token(ranks):
    ranks.run(2, _same_as_a_whole_layer)


def _checkpointed():
    layer = sharded(FIVE)
    for reentrant in (False, True):
        assert_matches_one_process(layer, COUNTS[4], call=lambda x, r=reentrant: checkpoint(layer, x, use_reentrant=r))
    assert moec.expert_load(layer)[""].counts.sum() == 2 * 2 * sum(COUNTS[4])


def test_activation_checkpointing_keeps_a_rank_with_no_experts_in_step(ranks):
    ranks.run(4, _checkpointed)


def _one_rank_needs_a_gradient():
    rank, _ = rank_and_size()
    layer, x = sharded(SMALL).requires_grad_(False), torch.randn(9, 64).bfloat16().requires_grad_()
    layer(x).sum().backward()
    leaf = x.detach().requires_grad_(rank == 0)
    layer(leaf).sum().backward()
    assert leaf.grad is None if rank else torch.equal(leaf.grad, x.grad) and x.grad.any()


def test_a_rank_that_needs_no_gradient_still_computes_the_others(ranks):
    ranks.run(2, _one_rank_needs_a_gradient)


def _front_ends():
    x = torch.randn(9, 64).bfloat16()
    for kind in (moec.NoisyMoE, partial(moec.CapacityMoE, capacity_factor=0.5))[: 1 + EVERYTHING]:
        layer, alone = sharded(SMALL, kind=kind), sharded(SMALL, kind=kind, expert_parallel=None)
        alone.load_state_dict(whole_state(layer))
        outputs = [torch.manual_seed(0) and one(x) for one in (layer, alone)]
        assert_close(*outputs)
        sum(outputs).sum().backward()
        for ours, theirs in zip(layer.parameters(), alone.parameters(), strict=True):
            assert (ours.grad.full_tensor() - theirs.grad).norm() < 2e-2 * theirs.grad.norm()


def test_the_older_routers(ranks):
    ranks.run(2, _front_ends)


class _Events(TorchDispatchMode):
    """moec's ops and the waits for transfers, in order, and the bytes that each collective sends to other ranks."""

    def __init__(self):
        super().__init__()
        self.events, self.sent, self.ops = [], [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.add(func.overloadpacket.__name__)
        if func.namespace == "moec" and isinstance(args[0], str):
            self.events.append("shared" if "shared_down" in args[1] else "experts" if "down" in args[1] else "other")
        return func(*args, **kwargs or {})

    def watch(self, function):
        real = dist.all_to_all_single

        def spy(output, tensor, receiving=None, sending=None, group=None, async_op=False):
            rank, size = rank_and_size()
            self.sent.append((len(tensor) - (sending[rank] if sending else len(tensor) // size)) * tensor[:1].nbytes)
            self.events.append("start" if async_op else "counts")
            work = real(output, tensor, receiving, sending, group, async_op)
            return work and mock.Mock(wait=lambda: self.events.append("wait") or work.wait())

        with mock.patch.object(dist, "all_to_all_single", spy), self:
            return function()


def _overlap():
    layer, x = sharded(FIVE), torch.randn(COUNTS[2][dist.get_rank()], 64).bfloat16().requires_grad_()
    forward, backward = _Events(), _Events()
    y = forward.watch(lambda: layer(x))
    backward.watch(lambda: y.backward(torch.ones_like(y)))
    assert forward.events == ["other", "counts", "start", "shared", "wait", "experts", "start", "wait", "other"]
    assert backward.events == ["start", "wait", "experts", "start", "shared", "wait", "other"]


def test_the_shared_expert_runs_while_tokens_travel_in_both_passes(ranks):
    ranks.run(2, _overlap)


def _bytes():
    """With Granite's row, whose ids and gates are the largest share of any preset's. The kernels are not run."""
    rank, _ = rank_and_size()
    layer = sharded(moec.LayerSpec.load("granite-3.1-1b").replace(intermediate=16))
    x, ids = torch.randn(40 + rank, 1024).bfloat16().requires_grad_(), torch.rand(40 + rank, 32).topk(8).indices
    ids[:20] = ids[:20] % 16 + 16 * (rank % 2)
    ids[20:23] = torch.tensor([[-1], [32], [2**40]])
    needs = torch.stack([(ids // 8 == other).any(-1).sum() * (other != rank) for other in range(4)])
    needed_of_us = torch.empty_like(needs)
    dist.all_to_all_single(needed_of_us, needs)

    def blank(definition, signature, tensors):
        return lambda _: [torch.zeros(s, dtype=d) for s, d in call.output_types(definition, signature, tensors)]

    seen = _Events()
    with mock.patch.object(call, "_prepare", blank), mock.patch.object(call, "_calls", {}):
        seen.watch(lambda: layer(x, ids=ids).sum().backward())
    counts, dispatch, returned, back_out, back_home = seen.sent
    out, home = 2048 * needs.sum(), 2048 * needed_of_us.sum()
    assert 0 < out <= counts + dispatch <= 1.05 * out and back_out == out
    assert 0 < home == returned <= back_home <= 1.05 * home


def test_bytes_sent_are_one_row_for_each_token_and_remote_rank(ranks):
    ranks.run(4, _bytes)


def _fixed():
    rank, _ = rank_and_size()
    layer, seen = sharded(FIVE).eval(), [_Events(), _Events()]
    with moec.fixed_exchange(layer, 4):
        assert_matches_one_process(layer, [4, 0, 3], backward=EVERYTHING)
        for tokens, events in zip((3, 4), seen, strict=True):
            with torch.no_grad():
                events.watch(partial(layer, torch.randn(tokens * (rank != 1), 64).bfloat16()))
        with pytest.raises(InputError, match="5 tokens, and fixed_exchange has max_tokens=4"):
            layer(torch.zeros(5, 64).bfloat16())
    assert seen[0].sent == seen[1].sent == [2 * 4 * (128 + 16 + 16), 2 * 4 * 128]
    assert layer.op.max_tokens is None

    # A tensor on the meta device has no values, so a read of one by the host would raise.
    with torch.device("meta"):
        ghost = sharded(FIVE, placement=REPLICAS)
        ghost.op.seating = type(ghost.op.seating)(REPLICAS, torch.device("meta"))
    with moec.fixed_exchange(ghost, 4), mock.patch.object(dist, "all_to_all_single"), torch.no_grad():
        assert ghost(torch.empty(3, 64, dtype=torch.bfloat16, device="meta")).shape == (3, 64)


def test_the_fixed_exchange_is_right_and_never_reads_the_routing(ranks):
    ranks.run(3, _fixed)


def _replicas():
    rank, _ = rank_and_size()
    trained, layer = sharded(FIVE), sharded(FIVE, placement=REPLICAS)
    trained.selection_bias[0] = 9
    layer.load_state_dict(trained.state_dict())
    weights = whole_state(trained)
    assert torch.equal(layer.down, weights["down"][list(REPLICAS.held[rank])])
    assert all(torch.equal(weights[name], value) for name, value in whole_state(layer).items())
    assert_matches_one_process(layer, [5, 0, 7], backward=EVERYTHING)
    with moec.fixed_exchange(layer, 4):
        assert_matches_one_process(layer, [4, 0, 3], backward=False)

    x = torch.randn(5 * (rank == 0), 64).bfloat16()
    assert torch.equal(layer(x), layer(x))
    layer.load_state_dict({name: 2 * value for name, value in weights.items()})
    assert torch.equal(layer.down, 2 * weights["down"][list(REPLICAS.held[rank])])
    with pytest.raises(InputError, match="only serves"):
        layer.requires_grad_()(x)


def test_a_layer_with_replicas_serves_the_same_weights(ranks):
    ranks.run(3, _replicas)


def _warm():
    layer = sharded(FIVE)
    with mock.patch.object(call, "kernels_for") as warmed:
        moec.warmup(layer, 16, backward=True)
    with mock.patch.object(call, "kernels_for", wraps=call.kernels_for) as used, mock.patch.object(call, "_calls", {}):
        assert_matches_one_process(layer, COUNTS[2])
    needed = [one.args for one in used.call_args_list]
    assert len(needed) == 7 and set(needed) <= {one.args for one in warmed.call_args_list}

    switch = moec.SwitchMoE(SMALL, target="h100", simulate=True, expert_parallel=dist.group.WORLD)
    with mock.patch.object(call, "kernels_for") as warmed:
        moec.warmup(switch, 2, backward=True)
    with mock.patch.object(call, "kernels_for", wraps=call.kernels_for) as used:
        switch(torch.randn(2, 64, requires_grad=True)).square().sum().backward()
    assert used.called and {one.args for one in used.call_args_list} <= {one.args for one in warmed.call_args_list}


def test_warmup_covers_every_part_and_the_tokens_of_all_ranks(ranks):
    ranks.run(2, _warm)


def _mistakes():
    rank, _ = rank_and_size()

    def refused(message):
        return pytest.raises(InputError, match=message)

    with refused(r"`top_k` is 2 on rank 0 and 3 on rank 2; `activation` is .* on rank 0 and 'relu\(u\)' on rank 1"):
        sharded([SMALL, SMALL.replace(activation="relu(u)"), SMALL.replace(top_k=3)][rank])
    with refused("`dtype` is 'torch.float16' on rank 0 and 'torch.bfloat16' on rank 1"):
        sharded(SMALL, torch.bfloat16 if rank else torch.float16)
    with refused("`placement` is None on rank 0"):
        sharded(FIVE, placement=REPLICAS if rank else None)
    with refused("has 5 experts on 3 ranks, and the layer 6 on 3"):
        sharded(SMALL, placement=REPLICAS)
    with refused("batch_invariant needs"):
        sharded(FIVE, placement=REPLICAS, batch_invariant=True)
    with refused("must be a DeviceMesh or a process group"):
        sharded(SMALL, expert_parallel=3)
    with refused(r"`shard` is \(0, 3\) on rank 0 and \(1, 3\) on rank 1"):
        moec.MoE.from_pretrained("unread", 0, shard=(rank, 3), expert_parallel=dist.group.WORLD)
    with refused("a placement needs expert_parallel"):
        moec.MoE(FIVE, placement=REPLICAS)

    layer, x = sharded(FIVE), torch.empty(0, 64).bfloat16()
    with refused("`max_tokens` is 1 on rank 0 and 2 on rank 1"), moec.fixed_exchange(layer, rank + 1):
        pass
    with refused("max_tokens must be a whole number"), moec.fixed_exchange(layer, 0):
        pass
    with refused(r"is_grad_enabled\(\)` is False on rank 0 and True on rank 1"), torch.set_grad_enabled(rank > 0):
        layer(x)
    with refused("`dtype` is .*float16.* on rank 0"), torch.autocast("cpu", torch.float16, enabled=rank == 0):
        layer(x)
    with refused(r"`x` has shape \[2, 65\]"):
        layer(torch.empty(2, 65).bfloat16())
    with refused("`x` is a DTensor"):
        layer(layer.router)
    with refused("no use for `residuals`"):
        layer(x, residuals=x)
    with refused(r"`down` has shape \[2, 64, 32\], and the whole is \[5, 64, 32\]"):
        layer.load_state_dict({"down": torch.empty(2, 64, 32)}, strict=False)
    with refused("a bundle holds one"):
        moec.export(layer, "unused")
    assert layer(x).shape == (0, 64)  # the group still works


def test_ranks_that_disagree_all_fail_by_name(ranks):
    ranks.run(3, _mistakes)


def _loses_a_rank(how):
    layer, x = sharded(FIVE), torch.empty(0, 64).bfloat16()
    y = layer(x)
    dist.barrier()
    layer.sharding.group.set_timeout(timedelta(seconds=2))
    if dist.get_rank() == 3:
        time.sleep(7) if how == "hangs" else os.kill(os.getpid(), signal.SIGKILL)
        raise TimeoutError
    start = time.monotonic()
    with pytest.raises(ExchangeError, match="another rank may have died"):
        y.sum().backward() if how == "dies before backward" else layer(x)
    raise TimeoutError(time.monotonic() - start)


@pytest.mark.parametrize("how", ["hangs", "dies", "dies before backward"])
def test_a_lost_rank_gives_the_others_an_error_within_the_timeout(ranks, how):
    *others, _ = ranks.outcomes(4, _loses_a_rank, how)
    # The slack is for a busy machine, and ends before the rank that hangs would wake.
    assert all(type(error) is TimeoutError and error.args[0] < 2 + 3 for error in others), others
