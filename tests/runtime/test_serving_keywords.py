"""`router_logits` and `expert_map`, with which a server runs the op on its own router and its own share of experts."""

import pytest
import torch

import moec
from moec.errors import InputError
from moec.runtime.check import TOLERANCE, distance, random_inputs
from tests.support.machines import SMALL, TOKENS, assert_close

GROUPED = SMALL.replace(score="sigmoid", selection_bias=True, groups=(3, 2), top_k=3)
SHARES = ([4, 0], [1, 5, 2, 3])  # the first holds fewer experts than a token of `GROUPED` chooses


def from_logits(tensors):
    rest = {name: tensor for name, tensor in tensors.items() if name != "router"}
    return rest | {"router_logits": tensors["x"].float() @ tensors["router"].float().T}


def share(tensors, held):
    places = torch.full((SMALL.experts,), -1, dtype=torch.int32, device=tensors["x"].device)
    places[held] = torch.arange(len(held)).to(places)
    return tensors | {"expert_map": places, "gate_up": tensors["gate_up"][held], "down": tensors["down"][held]}


def reference(x, ids, gates, gate_up, down):
    g, u = torch.einsum("th,tkih->tki", x.double(), gate_up.double()[ids]).chunk(2, -1)
    rows = torch.einsum("tki,tkhi->tkh", torch.nn.functional.silu(g) * u, down.double()[ids])
    return (rows * (gates * (ids >= 0))[..., None]).sum(1)


def test_a_share_of_the_experts_runs_from_logits(machine, family):
    op = machine.compile(GROUPED, None if machine.name == "cpu" else family)
    tensors = machine.inputs(op, TOKENS[family])
    ids, gates = op.route(**{name: tensors[name] for name in ("x", "router", "selection_bias")})
    for held in SHARES[: 1 if machine.name == "cpu" else None]:
        mine = gates * torch.isin(ids, torch.tensor(held).to(ids))
        expected = reference(tensors["x"], ids, mine, tensors["gate_up"], tensors["down"])
        assert_close(op(**share(from_logits(tensors), held)), expected)


def test_given_ids_are_mapped_and_those_out_of_range_add_nothing(simulated, family):
    op = simulated.compile(SMALL, family)
    x, _, gate_up, down = map(simulated.inputs(op, TOKENS[family]).get, ("x", "router", "gate_up", "down"))
    ids = (torch.arange(3 * len(x), dtype=torch.int32) % 8 - 1).view(-1, 3)  # from -1 to one past the last
    gates, held = torch.rand(ids.shape), SHARES[1]
    expected = reference(x, torch.where(torch.isin(ids, torch.tensor(held)), ids, -1), gates, gate_up, down)
    assert_close(op.experts(ids=ids, gates=gates, **share({"x": x, "gate_up": gate_up, "down": down}, held)), expected)


def test_gradients_reach_the_logits_and_the_experts_held(simulated):
    op = simulated.compile(SMALL)
    tensors = from_logits(simulated.inputs(op, 13, torch.float32))
    leaves = [tensor.requires_grad_() for tensor in tensors.values()]
    best = tensors["router_logits"].topk(SMALL.top_k)
    expected = reference(tensors["x"], best.indices, best.values.softmax(-1), tensors["gate_up"], tensors["down"])
    found = sum(op(**share(tensors, held)) for held in SHARES)
    for got, wanted in zip(*(torch.autograd.grad(y.square().sum(), leaves) for y in (found, expected)), strict=True):
        assert distance(got, wanted)[0] <= 2 * TOLERANCE[torch.float32]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"expert_map": torch.zeros(5, dtype=torch.int32)}, r"`expert_map` has shape \[5\]"),
        ({"expert_map": torch.zeros(6, dtype=torch.int32), "down": torch.zeros(7, 64, 32)}, "1 to 6 held"),
        ({"router_logits": torch.zeros(3, 6)}, "no use for `router`"),
    ],
)
def test_mistakes_are_named(changes, cause):
    op = moec.compile(SMALL, simulate=True)
    with pytest.raises(InputError, match=cause):
        op(**random_inputs(op.definition.graph(), 3, torch.bfloat16) | changes)
