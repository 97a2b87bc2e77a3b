"""Load counts, the bias rule, the auxiliary losses and the older routers."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import silu, softplus
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import moec
from moec.errors import InputError, SpecError
from tests.support.machines import SMALL, assert_close, slow

BIASED = SMALL.replace(score="sigmoid", selection_bias=True)
E, K = SMALL.experts, SMALL.top_k
MASK = torch.arange(5) < torch.tensor([[5], [2], [0]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tokens(*shape):
    return torch.randn(*shape or (3, 5), SMALL.hidden)


def test_the_bias_moves_by_the_rate_towards_the_mean_load():
    model = torch.nn.Sequential(moec.MoE(BIASED), moec.MoE(SMALL), moec.MoE(BIASED))
    model[0].selection_bias.fill_(7)
    ids = torch.tensor([[0, 1]] * 2 + [[0, 2]] * 2 + [[0, 3], [0, -1], [2, 4], [E, -1]])  # the mean load is 13/6
    model[0](tokens(8), ids=ids)
    model[2](tokens(3), ids=torch.arange(E).view(3, K))
    loads = moec.update_bias(model)
    assert loads["0"].counts.tolist() == [6, 2, 3, 1, 1, 0]
    assert (loads["0"].idle, loads["0"].max_violation) == (1, pytest.approx(6 / (13 / 6) - 1))
    assert torch.equal(model[0].selection_bias, 7 + 1e-3 * torch.tensor([-1, 1, -1, 1, 1, 1]))
    assert not model[2].selection_bias.any() and loads["1"].max_violation == 0

    before = copy.deepcopy(model.state_dict())
    assert not moec.update_bias(model, 1.0)["0"].counts.any()
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


def test_the_bias_is_frozen_in_eval_mode():
    layer = moec.MoE(BIASED)
    layer(tokens())
    layer.eval()(tokens())
    assert moec.update_bias(layer) == {} and not layer.selection_bias.any()
    assert moec.update_bias(layer.train())[""].counts.sum() == 15 * K and layer.selection_bias.any()


def test_the_bias_rule_evens_out_a_lopsided_router():
    layer, violations = moec.MoE(BIASED), []
    for _ in range(60):
        for _ in range(4):
            layer(tokens() + 2)
        violations.append(moec.update_bias(layer, 0.02)[""].max_violation)
    assert torch.stack(violations[-20:]).mean() < 0.5 < 1 < violations[0]


def test_routing_agreement():
    first, second = torch.tensor([[0, 1], [2, 3], [4, -1]]), torch.tensor([[1, 0], [2, 5], [-1, -1]])
    assert moec.routing_agreement(first, second) == pytest.approx(3 / 5)
    assert moec.routing_agreement(first, second, torch.tensor([1, 1, 0])) == pytest.approx(3 / 4)
    assert moec.routing_agreement(first, first) == moec.routing_agreement(first[:0], second[:0]) == 1


def paper_loss(scores, ids):
    """For one run of real tokens."""
    shares = (scores / scores.sum(-1, keepdim=True)).mean(0)
    return E * sum((ids == expert).sum().double() / ids.numel() * shares[expert] for expert in range(E))


@pytest.mark.parametrize("mask", [None, MASK, MASK.long()], ids=["none", "bool", "int"])
def test_losses_and_their_gradients_follow_the_papers(mask):
    logits = torch.randn(3, 5, E, dtype=torch.float64, requires_grad=True)
    scores, ids = logits.sigmoid(), logits.topk(K).indices
    real = torch.ones_like(MASK) if mask is None else MASK
    sequences = [paper_loss(scores[n][real[n]], ids[n][real[n]]) for n in range(3) if real[n].any()]
    dirt = torch.where(real, 0, math.nan)[..., None]
    for found, expected in (
        (moec.switch_loss(scores + dirt, ids, mask), paper_loss(scores[real], ids[real])),
        (moec.sequence_loss(scores + dirt, ids, mask), sum(sequences) / len(sequences)),
        (moec.z_loss(logits + dirt, mask), logits[real].exp().sum(-1).log().square().mean()),
    ):
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(it, logits, retain_graph=True) for it in (found, expected)))


@pytest.mark.parametrize(("shape", "mask"), [((0, 5), None), ((3, 0), None), ((3, 5), torch.zeros(3, 5))])
def test_no_real_token_gives_no_loss(shape, mask):
    layer = moec.MoE(SMALL, losses=moec.Losses(1, 1, 1))
    (0 * layer(tokens(*shape), mask=mask).sum() + moec.aux_loss(layer)).backward()
    assert layer.expert_load().loss == 0 and not layer.router.grad.any()


def test_the_global_batch_includes_earlier_micro_batches():
    layer, (first, second) = moec.MoE(SMALL, losses=moec.Losses(switch=1, global_batch=True)), tokens(2, 15)
    moec.scale_losses(layer, 1)
    _, early = layer(first, return_routing=True)
    y, late = layer(second, return_routing=True)
    (0 * y.sum()).backward(retain_graph=True)
    counts = moec.count_load(torch.cat([early.ids, late.ids]), E)
    expected = E * (counts / counts.sum() * late.scores.mean(0)).sum()
    assert_close(layer.router.grad, torch.autograd.grad(expected, layer.router)[0])


def _rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    alone = [dist.new_group([one]) for one in range(2)][rank]
    torch.manual_seed(0)
    layer, batches = moec.MoE(BIASED, losses=moec.Losses(switch=1, global_batch=True)), tokens(2, 2, 15)
    twin, model = copy.deepcopy(layer).eval(), DistributedDataParallel(layer)
    expected = 0
    for step in range(2):  # before the second, DDP copies the first rank's buffers
        (0 * model(batches[step, rank]).sum() + moec.aux_loss(model)).backward()
        routings = [[twin(x, return_routing=True)[1] for x in both] for both in batches[: step + 1]]
        ids = torch.stack([torch.stack([routing.ids for routing in both]) for both in routings])
        counts, scores = moec.count_load(ids, E), torch.cat([routing.scores for routing in routings[-1]])
        expected = expected + moec.switch_loss(scores, ids[-1].flatten(0, 1), counts=counts)
    assert_close(layer.router.grad, torch.autograd.grad(expected, twin.router)[0])
    assert torch.equal(moec.expert_load(model, alone)["module"].counts, moec.count_load(ids[:, rank], E))
    assert torch.equal(moec.update_bias(model)["module"].counts, counts)
    assert torch.equal(layer.selection_bias, 1e-3 * (counts.float().mean() - counts).sign())
    torch.manual_seed(rank)
    stage = moec.MoE(BIASED)
    with pytest.raises(InputError, match="ranks 0 and 1 hold different MoE layers"):
        moec.update_bias(stage)
    moec.update_bias(stage, group=alone)
    dist.destroy_process_group()


@slow
def test_counts_are_summed_over_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_rank, (tmp_path / "store",), nprocs=2)


def dense(layer, x, weights):
    """Every expert on every token, weighted by [..., experts]."""
    g, u = torch.einsum("...h,enh->...en", x.double(), layer.gate_up.double()).chunk(2, -1)
    return torch.einsum("...e,...ei,ehi->...h", weights.double(), silu(g) * u, layer.down.double())


def assert_learns_as(layer, y, expected):
    assert_close(y, expected)
    seed, weights = torch.randn_like(y), list(layer.parameters())
    found, wanted = torch.autograd.grad(y, weights, seed), torch.autograd.grad(expected, weights, seed.double())
    for got, reference in zip(found, wanted, strict=True):
        assert reference.any() and (got - reference).norm() <= 2e-5 * reference.norm()


def test_switch_gates_with_the_raw_probability():
    layer, x = moec.SwitchMoE(SMALL), tokens()
    scores = (x @ layer.router.T).softmax(-1)
    assert_learns_as(layer, layer(x), dense(layer, x, scores * (scores == scores.amax(-1, keepdim=True))))


@pytest.mark.parametrize(
    ("factor", "mask", "capacity"), [(0.6, None, 3), (0.5, None, 3), (0.5, MASK, 2), (9, None, 45)]
)
def test_a_capacity_drops_late_slots_and_reports_them(factor, mask, capacity):
    layer, x = moec.CapacityMoE(SMALL, capacity_factor=factor), tokens()
    y, routing = layer(x, mask=mask, return_routing=True)
    logits, ids = (x @ layer.router.T).topk(K)
    real = torch.ones_like(MASK) if mask is None else mask
    taken, dropped = [0] * E, torch.zeros_like(ids, dtype=torch.bool)
    for slot in range(K):
        for at in map(tuple, real.nonzero().tolist()):
            taken[ids[at][slot]] += 1
            dropped[at][slot] = taken[ids[at][slot]] > capacity
    assert torch.equal(routing.ids, ids) and torch.equal(routing.dropped, dropped) and dropped.any() == (factor < 1)
    assert (layer.expert_load().counts.tolist(), layer.expert_load().dropped) == (taken, dropped.sum())
    gates = logits.softmax(-1) * ~dropped * real[..., None]
    assert_learns_as(layer, y, dense(layer, x, torch.zeros(3, 5, E).scatter(-1, ids, gates)))


def test_noisy_top_k():
    layer, x = moec.NoisyMoE(SMALL), tokens()
    layer.noise.data.normal_(0, 0.1)
    torch.manual_seed(1)
    y = checkpoint(layer, x, use_reentrant=False)
    torch.manual_seed(1)
    noisy, ids = (x @ layer.router.T + torch.randn(3, 5, E) * softplus(x @ layer.noise.T)).topk(K)
    assert_learns_as(layer, y, dense(layer, x, torch.zeros(3, 5, E).scatter(-1, ids, noisy.softmax(-1))))
    plain = moec.MoE(SMALL).eval()
    plain.load_state_dict(layer.state_dict(), strict=False)
    assert torch.equal(layer.eval()(x), plain(x))


@pytest.mark.parametrize(("mask", "capacity"), [(None, 5), (MASK, 3)])
def test_expert_choice(mask, capacity):
    layer, x = moec.ExpertChoiceMoE(SMALL), tokens()
    y, routing = layer(x, mask=mask, return_routing=True, residual=x)
    real = (torch.ones_like(MASK) if mask is None else mask)[..., None]
    scores = (x @ layer.router.T).softmax(-1) * real
    taken = scores >= scores.flatten(0, 1).topk(capacity, 0).values[-1]
    assert layer.expert_load().counts.tolist() == [capacity] * E and torch.equal(routing.ids >= 0, taken)
    assert torch.equal(routing.dropped, real & ~taken.any(-1, keepdim=True))
    assert_learns_as(layer, y, x + dense(layer, x, scores * taken))


@pytest.mark.parametrize("kind", ["SwitchMoE", "CapacityMoE", "NoisyMoE", "ExpertChoiceMoE"])
def test_the_older_routers_take_no_tokens_and_compile(kind):
    layer, x = getattr(moec, kind)(SMALL, losses=moec.Losses(1, 1, 1)), tokens()
    assert layer(tokens(0)).shape == (0, SMALL.hidden)
    torch._dynamo.reset()
    outputs = []
    for run in (layer, torch.compile(layer, fullgraph=True, backend="eager")):
        torch.manual_seed(1)
        outputs.append(run(x, mask=MASK))
    assert torch.equal(*outputs)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: moec.update_bias(moec.MoE(SMALL)), "has a selection bias"),
        (lambda: moec.update_bias(moec.MoE(BIASED), math.nan), "rate must be"),
        (lambda: moec.update_bias(moec.MoE(BIASED), -1), "rate must be"),
        (lambda: moec.expert_load(torch.nn.Linear(1, 1)), "holds no moec layer"),
        (lambda: moec.expert_load(moec.compile(SMALL)), "a layer or a model"),
        (lambda: moec.scale_losses(moec.MoE(SMALL), 2), "with `losses`"),
        (lambda: moec.MoE(SMALL, losses=0.01), "must be a moec.Losses"),
        (lambda: moec.Losses(z=1, global_batch=True), "`switch`, is 0"),
        (lambda: moec.MoE(SMALL)(tokens(), mask=MASK.T), r"tokens' shape, \[3, 5\]"),
        (lambda: moec.switch_loss(torch.ones(4, E), torch.ones(4, K)), "must be integers"),
        (lambda: moec.routing_agreement(MASK, MASK.T), "different shapes"),
        (lambda: moec.CapacityMoE(SMALL, capacity_factor=0), "more than 0"),
        (lambda: moec.SwitchMoE(SMALL.replace(shared=8)), "has no shared=8"),
        (lambda: moec.NoisyMoE(BIASED), "has no selection_bias"),
    ],
)
def test_a_mistake_names_its_cause(action, message):
    with pytest.raises((InputError, SpecError), match=message):
        action()
