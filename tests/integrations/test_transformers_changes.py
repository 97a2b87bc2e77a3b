"""A model that is changed, before or after moec takes it, computes what its own code would."""

import copy
import functools
import types
import warnings

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY, OutputRecorder

import moec
from moec.errors import SpecError
from tests.support import tiny_models as tiny
from tests.support.machines import EVERYTHING

# The last has no spec, and is traced.
SHARED = {"qwen2_moe": "shared_expert", "deepseek_v3": "shared_experts", "glm4_moe_lite": "shared_experts"}
REPLAY = types.SimpleNamespace(ids=None, gain=1.0)


@functools.cache
def _built(model_type):
    model = tiny.build(model_type, num_hidden_layers=2)
    for name, weight in model.named_parameters():
        if ".mlp." in name or ".feed_forward." in name:
            weight.data.normal_(0, 0.15)
    return model


def fresh(model_type):
    return copy.deepcopy(_built(model_type))


def last_block(model):
    layer = model.model.layers[-1]
    return layer.mlp if hasattr(layer, "mlp") else layer.feed_forward


def replayed(routed):
    return routed if REPLAY.ids is None else (*routed[:2], REPLAY.ids.expand_as(routed[2]))


# Each change takes a block, its shared expert and pytest's monkeypatch. Its effect may start only with `REPLAY`.
def router_subclass(block, shared, _):
    own = type(block.gate)
    block.gate.__class__ = type("Replaying", (own,), {"forward": lambda self, x: replayed(own.forward(self, x))})


def router_class_patched(block, shared, monkeypatch):
    own = type(block.gate).forward
    monkeypatch.setattr(type(block.gate), "forward", functools.wraps(own)(lambda self, x: replayed(own(self, x))))


def scaling_class(pick):
    def change(block, shared, monkeypatch):
        kind = type(pick(block))
        kind = getattr(kind, "moec_bases", [kind])[-1]
        own = kind.forward
        monkeypatch.setattr(kind, "forward", lambda self, *args: own(self, *args) * REPLAY.gain)

    return change


def router_forward(block, shared, _):
    own = block.gate.forward
    block.gate.forward = lambda x: replayed(own(x))


def doubled(module):
    own = module.forward
    module.forward = lambda *args: 2 * own(*args)


class Doubling(ModelHook):
    def post_forward(self, module, output):
        return 2 * output


def twice(module, args, output):
    return 2 * output


def stateful_activation(block, shared, _):
    del block.experts.act_fn
    block.experts.act_fn = lambda g: nn.functional.silu(g) * REPLAY.gain


def prune(block, *_, kept=4):
    for owner in (block.gate, block.experts):
        for name, tensor in (*owner.named_parameters(), *owner.named_buffers()):
            setattr(owner, name, nn.Parameter(tensor[:kept]) if isinstance(tensor, nn.Parameter) else tensor[:kept])
    for owner in (block, block.gate, block.experts):
        for name in {"num_experts", "n_routed_experts"} & vars(owner).keys():
            setattr(owner, name, kept)


def narrow_shared(block, shared, _):
    for linear in (shared.gate_proj, shared.up_proj):
        linear.weight = nn.Parameter(linear.weight[:8])
    shared.down_proj.weight = nn.Parameter(shared.down_proj.weight[:, :8])


CHANGES = {
    "router subclass": router_subclass,
    "router's class patched": router_class_patched,
    "block's class patched": scaling_class(lambda block: block),
    "experts' class patched": scaling_class(lambda block: block.experts),
    "router's forward": router_forward,
    "shared expert's forward": lambda block, shared, _: doubled(shared),
    "linear's forward": lambda block, shared, _: doubled(shared.up_proj),
    "experts' forward": lambda block, shared, _: doubled(block.experts),
    "activation's forward": lambda block, shared, _: doubled(block.experts.act_fn),
    "accelerate's hook": lambda block, shared, _: add_hook_to_module(shared.down_proj, Doubling()),
    "hook on experts' activation": lambda block, shared, _: block.experts.act_fn.register_forward_hook(twice),
    "hook on shared activation": lambda block, shared, _: shared.act_fn.register_forward_hook(twice),
    "top_k": lambda block, shared, _: setattr(block.gate, "top_k", 1),
    "norm_topk_prob": lambda block, shared, _: setattr(block.gate, "norm_topk_prob", not block.gate.norm_topk_prob),
    "experts' act_fn": lambda block, shared, _: setattr(block.experts, "act_fn", nn.ReLU()),
    "shared act_fn": lambda block, shared, _: setattr(shared, "act_fn", nn.ReLU()),
    "stateful activation": stateful_activation,
    "new bias": lambda block, shared, _: setattr(shared.down_proj, "bias", nn.Parameter(torch.eye(tiny.HIDDEN)[0])),
    "pruned": prune,
    "narrowed": narrow_shared,
}
# Only the module's own code can follow these within the experts. For any other, they stay on moec.
LEFT_TO_TORCH = {"experts' class patched", "activation's forward", "hook on experts' activation"}


@pytest.fixture(autouse=True)
def _no_replay():
    yield
    REPLAY.ids, REPLAY.gain = None, 1.0


WHEN = ["before", "after", "selected"]


@pytest.mark.filterwarnings("ignore:moec")
@pytest.mark.parametrize("when", WHEN)
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("model_type", SHARED)
def test_a_change_is_followed(model_type, change, when, monkeypatch):
    if not EVERYTHING and model_type != list(SHARED)[(list(CHANGES).index(change) + WHEN.index(when)) % len(SHARED)]:
        pytest.skip("the models take turns; set MOEC_TEST_ALL=1")
    model, plain = fresh(model_type), fresh(model_type)
    unchanged = tiny.run(plain)
    if when != "before":
        moec.patch(model) if when == "after" else model.set_experts_implementation("moec")
        assert tiny.run_counting(model)[1].keys() == {"forward" if when == "after" else "experts"}
    for each in (model,) if "class patched" in change else (model, plain):
        block = last_block(each)
        CHANGES[change](block, block.get_submodule(SHARED[model_type]), monkeypatch)
    if when == "before":
        try:
            moec.patch(model)
        except SpecError as error:  # every layer is refused
            assert change.startswith("experts'") and "replaced its `forward`" in str(error)
    tiny.run(model)
    REPLAY.ids, REPLAY.gain = torch.tensor([0, 3]), 2.0
    expected, (y, calls) = tiny.run(plain), tiny.run_counting(model)
    assert tiny.distance(y, expected) < 1e-5 < 1e-3 < tiny.distance(expected, unchanged)
    refused = change in LEFT_TO_TORCH or (change, when) == ("experts' forward", "before")
    assert refused or sum(calls.values()) >= sum(hasattr(layer.mlp, "experts") for layer in model.model.layers)


@pytest.mark.parametrize("model_type", [*SHARED, "llama4_text"])
def test_a_hook_is_announced_and_its_removal_fuses_the_block_again(model_type):
    model, plain = fresh(model_type), fresh(model_type)
    moec.patch(model)
    handles = [last_block(each).experts.act_fn.register_forward_hook(twice) for each in (model, plain)]
    with pytest.warns(UserWarning) as caught:
        assert tiny.distance(tiny.run(model), tiny.run(plain)) < 1e-5
    assert any("to torch, since" in str(it.message) and "act_fn` is hooked" in str(it.message) for it in caught)
    handles[0].remove()
    with warnings.catch_warnings(action="error"):
        assert tiny.run_counting(model)[1].keys() == {"forward"}


@pytest.mark.filterwarnings("ignore:moec")
@pytest.mark.parametrize("model_type", SHARED)
def test_backward_and_global_hooks_are_called(model_type):
    model, seen = fresh(model_type), []
    moec.patch(model)
    tiny.run(model)
    shared = last_block(model).get_submodule(SHARED[model_type])
    with shared.register_full_backward_hook(lambda module, *_: seen.append(module)):
        model(tiny.tokens()).logits.sum().backward()
    assert seen == [shared]
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        tiny.run(model)
    assert set(last_block(model).modules()) <= set(seen)


@pytest.mark.filterwarnings("ignore:moec")
def test_packed_experts_refuse_what_only_torch_could_follow():
    model = moec.quantize(fresh("qwen2_moe"), "int4")
    last_block(model).experts.act_fn.register_forward_hook(twice)
    with pytest.raises(SpecError, match="Qwen2MoeExperts while `act_fn` is hooked"):
        tiny.run(model)


@pytest.mark.parametrize("model_type", SHARED)
def test_compiled_code_follows_a_setting(model_type):
    model, plain = fresh(model_type), fresh(model_type)
    moec.patch(model)
    torch.compiler.reset()
    block, x = last_block(model), torch.randn(2, 7, tiny.HIDDEN)
    compiled = torch.compile(block, fullgraph=True, backend="eager")
    with torch.no_grad():
        for _ in range(2):
            assert tiny.distance(compiled(x), last_block(plain)(x)) < 1e-5
            block.gate.norm_topk_prob = last_block(plain).gate.norm_topk_prob = not block.gate.norm_topk_prob


@pytest.mark.filterwarnings("ignore:moec")
@pytest.mark.parametrize("model_type", SHARED)
def test_any_output_of_the_router_is_recorded(model_type):
    model, plain = fresh(model_type), fresh(model_type)
    moec.patch(model)
    recorders = {"expert_ids": OutputRecorder(type(last_block(plain).gate), index=2)}
    key, before = str(type(model.model)), dict(_CAN_RECORD_REGISTRY)
    dict.update(_CAN_RECORD_REGISTRY, {key: before[key] | recorders})
    try:
        with torch.no_grad():
            found, expected = (each.model(tiny.tokens(), output_expert_ids=True) for each in (model, plain))
    finally:
        dict.update(_CAN_RECORD_REGISTRY, before)
    assert len(expected["expert_ids"]) and torch.equal(*(torch.stack(it["expert_ids"]) for it in (found, expected)))
    assert tiny.run_counting(model)[1].keys() == {"forward"}  # while the recorder is idle


@pytest.mark.filterwarnings("ignore:moec")
@pytest.mark.parametrize("switch", [moec.patch, lambda model: model.set_experts_implementation("moec")])
@pytest.mark.parametrize("model_type", SHARED)
def test_the_load_is_of_the_experts_that_pruning_left(model_type, switch):
    model = fresh(model_type).train()
    switch(model)
    prune(last_block(model))
    model(tiny.tokens())
    counts = list(moec.expert_load(model).values())[-1].counts
    assert counts.shape == (4,) and counts.sum() == tiny.tokens().numel() * tiny.TOP_K


def _partition(module):
    """As DeepSpeed's ZeRO-3 does: its parameters are empty, except between a hook before its call and one after."""
    whole = {weight: weight.data for weight in module.parameters(recurse=False)}

    def gather(*_):
        for weight, data in whole.items():
            weight.data = data

    def release(*_):
        for weight, data in whole.items():
            weight.ds_shape, weight.data = data.shape, data.new_empty(0)

    gather.__module__ = release.__module__ = "deepspeed.runtime.zero.parameter_offload"
    module.register_forward_pre_hook(gather)
    module.register_forward_hook(release)
    release()


@pytest.mark.filterwarnings("ignore:moec runs only")
@pytest.mark.parametrize("switch", [moec.patch, lambda model: model.set_experts_implementation("moec")])
@pytest.mark.parametrize("model_type", SHARED)
def test_parameters_that_zero_has_partitioned(model_type, switch):
    model = fresh(model_type)
    expected = tiny.run(model)
    for module in last_block(model).modules():
        _partition(module)
    switch(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "moec leaves")
        y, calls = tiny.run_counting(model)
    assert tiny.distance(y, expected) < 1e-5 and calls["experts"]


def _bias_under_fsdp(model_type):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    biases, mesh = [], init_device_mesh("cpu", (2,))
    for sharded in (False, True):
        model = fresh(model_type).train()
        moec.patch(model)
        for module in (*model.model.layers, model) if sharded else ():
            fully_shard(module, mesh=mesh)
        model(tiny.tokens()).logits.sum().backward()
        moec.update_bias(model, 0.5)
        (bias,) = (it for name, it in last_block(model).state_dict().items() if name.endswith("correction_bias"))
        biases.append(bias.full_tensor() if hasattr(bias, "placements") else bias)
    (before,) = (it for name, it in last_block(_built(model_type)).state_dict().items() if "correction_bias" in name)
    assert torch.equal(*biases) and not torch.equal(biases[0], before)


@pytest.mark.parametrize("model_type", ["ernie4_5_moe", "deepseek_v3"])  # a parameter, and a buffer
def test_update_bias_under_fsdp(ranks, model_type):
    ranks.run(2, _bias_under_fsdp, model_type)


@pytest.mark.parametrize("switch", [moec.patch, lambda model: model.set_experts_implementation("moec")])
@pytest.mark.parametrize("model_type", SHARED)
def test_padding_adds_nothing_to_the_load(model_type, switch):
    model, ids = fresh(model_type).train(), tiny.tokens()
    switch(model)
    model, mask = copy.deepcopy(model), torch.arange(7) < torch.tensor([[7], [3]])
    model(ids, attention_mask=mask.long())
    padded = moec.expert_load(model, reset=True)
    model(ids[:1])
    model.model(ids[1:, :3])
    assert all(torch.equal(padded[name].counts, load.counts) for name, load in moec.expert_load(model).items())


@pytest.mark.parametrize("model_type", SHARED)
def test_somebody_elses_experts_implementation_is_followed(model_type, monkeypatch):
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "banning", lambda module, x, ids, gates: 0 * x)
    model, plain = fresh(model_type), fresh(model_type)
    moec.patch(model)
    model.set_experts_implementation("batched_mm")
    assert tiny.run_counting(model)[1].keys() == {"forward"}
    for each in (model, plain):
        each.set_experts_implementation("banning")
    with pytest.warns(UserWarning, match="selected experts implementation"):
        assert tiny.distance(tiny.run(model), tiny.run(plain)) < 1e-5
