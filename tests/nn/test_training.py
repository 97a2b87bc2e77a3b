"""`moec.MoE` and patched transformers models in a training loop."""

import copy
import runpy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moec
from tests.support import ROOT
from tests.support import tiny_models as tiny
from tests.support.machines import SMALL, slow

pytestmark = pytest.mark.filterwarnings("error:moec")

BIASED = SMALL.replace(score="sigmoid", selection_bias=True)
LOSSES = moec.Losses(switch=0.5, sequence=0.25, z=0.125)


def layer_and_input(machine=None, **options):
    torch.manual_seed(0)
    layer = machine.module(BIASED, torch.float32, **options) if machine else moec.MoE(BIASED, **options)
    x = torch.randn(2, 7, SMALL.hidden, device=layer.router.device)
    return layer, x.requires_grad_(), torch.arange(7, device=x.device) < torch.tensor([[7], [4]], device=x.device)


def step(layer, run, x):
    """The gradients and the load of one pass."""
    layer.zero_grad()
    x.grad = None
    loss = run(x).square().sum()
    (loss + moec.aux_loss(layer) if layer.losses and layer.loss_scale is None else loss).backward()
    load = moec.expert_load(layer, reset=True)[""]
    return [x.grad, *(weight.grad for weight in layer.parameters()), load.counts, load.loss]


def assert_all_close(found, expected, tolerance=2e-5):
    for got, wanted in zip(found, expected, strict=True):
        assert wanted.any() and tiny.distance(got.detach(), wanted.detach()) <= tolerance


def compiled(run, backend="aot_eager"):
    torch._dynamo.reset()
    return torch.compile(run, fullgraph=True, backend=backend)


def checkpointed(run, reentrant=False):
    return lambda x: checkpoint(run, x, use_reentrant=reentrant)


WRAPPERS = {
    "checkpoint": checkpointed,
    "reentrant": partial(checkpointed, reentrant=True),
    "nested": lambda run: checkpointed(checkpointed(run), reentrant=True),
    "compile": compiled,
    "checkpoint-of-compile": lambda run: checkpointed(compiled(run)),
    "reentrant-of-compile": lambda run: checkpointed(compiled(run), reentrant=True),
    "compile-of-checkpoint": lambda run: compiled(checkpointed(run)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_gradients_losses_and_counts_survive(wrapper):
    layer, x, mask = layer_and_input(losses=moec.Losses(0.5, 0.25, 0.125, global_batch=True))
    run = partial(layer, mask=mask)
    expected = step(layer, run, x)
    assert expected[-2].sum() == 11 * SMALL.top_k
    assert_all_close(step(layer, WRAPPERS[wrapper](lambda x: run(x)), x), expected)


def test_a_training_step_on_a_gpu_never_waits_and_compiles(gpu):
    layer, x, mask = layer_and_input(gpu, losses=LOSSES)
    run = partial(layer, mask=mask)
    expected = step(layer, run, x)
    assert_all_close(step(layer, compiled(checkpointed(lambda x: run(x)), "inductor"), x), expected)
    torch.use_deterministic_algorithms(False)  # torch's own scatter waits in that mode
    torch.cuda.set_sync_debug_mode("error")
    try:
        (checkpointed(run, reentrant=True)(x).sum() + moec.aux_loss(layer)).backward()
        loads = moec.update_bias(layer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(loads[""].counts, expected[-2]) and layer.selection_bias.any()


def test_a_layers_own_losses_are_those_added_by_hand(machine):
    layer, x, mask = layer_and_input(machine, losses=LOSSES)
    moec.scale_losses(layer, torch.tensor([3.0], device=x.device))
    *found, _, loss = step(layer, lambda x: layer(x, mask=mask).add_(1), x)
    layer.losses = None
    y, (ids, logits, scores, _) = layer(x, mask=mask, return_routing=True)
    by_hand = 0.5 * moec.switch_loss(scores, ids, mask) + 0.25 * moec.sequence_loss(scores, ids, mask)
    by_hand = by_hand + 0.125 * moec.z_loss(logits, mask)
    expected = torch.autograd.grad((y + 1).square().sum() + 3 * by_hand, [x, *layer.parameters()])
    assert_all_close([*found, loss], [*expected, by_hand])


@pytest.mark.parametrize("wrapper", ["plain", *WRAPPERS])
def test_the_balancing_gradient_scales_with_each_micro_batchs_loss(wrapper):
    layer, x, _ = layer_and_input(losses=LOSSES)
    twin = copy.deepcopy(layer).eval()
    run = WRAPPERS.get(wrapper, lambda run: run)(lambda x: layer(layer(x)))
    found = expected = 0
    for factor, batch in ((1024, x), (-300, x + 1)):  # both are under way before the backward pass
        y, aux, by_hand = run(batch), moec.aux_loss(layer), 0
        for _ in range(2):
            batch, (ids, logits, scores, _) = twin(batch, return_routing=True)
            by_hand += 0.5 * moec.switch_loss(scores, ids) + 0.25 * moec.sequence_loss(scores, ids)
            by_hand += 0.125 * moec.z_loss(logits)
        torch.testing.assert_close(aux, by_hand)
        found, expected = found + factor * (y.mean() + aux), expected + factor * (batch.mean() + by_hand)
    found.backward()
    assert_all_close([x.grad, layer.router.grad], torch.autograd.grad(expected, [x, twin.router]))
    assert moec.aux_loss(layer) == 0

    for forgets in (lambda: 0, lambda: moec.aux_loss(layer).detach()):
        with pytest.raises(moec.InputError, match=r"loss = loss \+ moec\.aux_loss\(model\)"):
            (run(x).sum() + forgets()).backward()


def test_the_auxiliary_loss_is_an_ordinary_tensor_or_says_that_it_is_not():
    layer, x, _ = layer_and_input(losses=moec.Losses(z=1))
    layer(x + 1)  # a pass whose output is dropped counts for nothing
    _y, routing = layer(x, return_routing=True)
    expected = torch.autograd.grad(moec.z_loss(routing.logits), layer.router, retain_graph=True)
    assert_all_close(torch.autograd.grad(moec.aux_loss(layer), layer.router), expected)
    checkpointed(layer, reentrant=True)(x)
    with pytest.raises(moec.InputError, match="add it to the training loss"):
        moec.aux_loss(layer).backward()
    with torch.no_grad():
        layer(x)
        assert moec.aux_loss(layer) == 0


def test_the_example_has_the_same_router_gradient_with_accumulation_and_a_scaler():
    example = runpy.run_path(str(ROOT / "examples" / "balance.py"))
    torch.manual_seed(0)
    model, windows = example["Model"](moec.Losses(switch=0.01)), example["TEXT"][:144].view(16, 9)
    gradients = []
    for parts, scaler in ((1, torch.amp.GradScaler("cpu", enabled=False)), (8, torch.amp.GradScaler("cpu"))):
        model.zero_grad()
        example["accumulate"](model, [windows] * parts, scaler)  # equal parts, since the loss is not linear in a batch
        scaler.unscale_(torch.optim.SGD(model.parameters()))
        gradients.append(model.moe.router.grad.clone())
    assert tiny.distance(*gradients) <= 1e-5


def test_gradients_and_counts_accumulate():
    layer, x, _ = layer_and_input()
    both = [step(layer, layer, x), step(layer, lambda x: layer(-x), x)]
    layer.zero_grad()
    for sign in (1, -1):
        layer(sign * x).square().sum().backward()
    found = [*(weight.grad for weight in layer.parameters()), layer.expert_load().counts]
    assert_all_close(found, [first + second for first, second in zip(*both, strict=True)][1:-1])


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_autocast_gives_fp32_weights_the_gradients_of_a_bf16_layer(reentrant):
    layer, x, _ = layer_and_input(losses=LOSSES)
    narrow = copy.deepcopy(layer).bfloat16()
    expected = step(narrow, narrow, x.detach().bfloat16().requires_grad_())
    run = layer if reentrant is None else checkpointed(layer, reentrant)
    found = step(layer, torch.autocast("cpu", torch.bfloat16)(lambda x: run(x)), x)
    assert {gradient.dtype for gradient in found[:-2]} == {torch.float32}
    assert_all_close(found, expected, 0)


def test_recompute_and_batch_invariant_reach_the_op():
    definition = moec.MoE(SMALL, "meta", recompute=True, batch_invariant=True).op.definition
    assert definition.recompute and definition.batch_invariant


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_made_on_the_meta_device_trains(assign):
    layer, x, _ = layer_and_input(losses=LOSSES)
    twin = moec.MoE(BIASED, "meta", losses=LOSSES)
    (twin(x.detach().to("meta")).sum() + moec.aux_loss(twin)).backward()
    twin.zero_grad()
    (twin if assign else twin.to_empty(device="cpu")).load_state_dict(layer.state_dict(), assign=assign)
    assert_all_close(step(twin, twin, x), step(layer, layer, x), 0)


@pytest.mark.parametrize("mode", ["eval", "no_grad", "inference_mode"])
def test_inference_is_one_op_and_counts_nothing(mode):
    layer, x, _ = layer_and_input(losses=LOSSES)
    layer.train(mode != "eval")
    with getattr(torch, mode, torch.enable_grad)(), tiny.Entries() as entries:
        layer(x)
    assert entries.counts == {"forward:save" if mode == "eval" else "forward": 1}
    assert not layer.expert_load().counts.any()


def gradients(model, **options):
    model.zero_grad()
    ids = tiny.tokens()
    out = model.train()(input_ids=ids, labels=ids, use_cache=False, **options)
    out.loss.backward()
    return out, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_gradients(found, expected):
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (found[name] - wanted).norm() <= 2e-4 * wanted.norm(), name


def two_layers(model_type, **keys):
    return tiny.build(model_type, num_hidden_layers=2, **keys)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_a_patched_model_trains_with_its_auxiliary_loss(model_type, checkpointing):
    model = two_layers(model_type, router_aux_loss_coef=0.5)
    before, expected = gradients(model, output_router_logits=True)
    moec.patch(model)
    if checkpointing:
        model.gradient_checkpointing_enable()
    after, found = gradients(model, output_router_logits=True)
    assert_all_close([after.loss, after.aux_loss], [before.loss, before.aux_loss])
    assert_same_gradients(found, expected)
    loads = moec.expert_load(model)
    assert list(loads) == ["model.layers.0.mlp", "model.layers.1.mlp"]
    for load, logits in zip(loads.values(), before.router_logits, strict=True):
        assert torch.equal(load.counts, moec.count_load(logits.topk(tiny.TOP_K).indices, tiny.EXPERTS))


@slow
@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("mixtral", ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]),
        ("llama4_text", ["experts.gate_up_proj", "experts.down_proj"]),  # has no way to run its experts alone
        ("phimoe", ["experts.gate_up_proj", "experts.down_proj"]),  # has no other
    ],
)
def test_lora_on_expert_parameters(model_type, targets):
    peft = pytest.importorskip("peft")

    def adapted(first=lambda model: None, last=lambda model: None):
        first(model := two_layers(model_type))
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
        last(model := peft.get_peft_model(model, config))
        torch.manual_seed(0)  # Phi's router samples
        with tiny.Entries() as entries:
            found = gradients(model)[1]
        return model, found, {entry.split(":")[0] for entry in entries.counts}

    _, expected, _ = adapted()
    assert len(expected) == 4 * len(targets) and all(gradient.any() for gradient in expected.values())
    (_, before, _), (model, after, entries) = adapted(first=moec.patch), adapted(last=moec.patch)
    assert entries == {"experts" if model_type == "phimoe" else "forward_with_ids"}
    assert all(torch.equal(before[name], after[name]) for name in expected)
    assert_same_gradients(after, expected)

    with_adapters = tiny.run(model.eval())
    with model.disable_adapter():
        assert_all_close([tiny.run(model)], [tiny.run(two_layers(model_type))])
    assert_all_close([tiny.run(model.merge_and_unload())], [with_adapters], 1e-4)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "ernie4_5_moe", "glm4_moe_lite"])
def test_update_bias_in_a_patched_model(model_type):
    model = two_layers(model_type).train()
    moec.patch(model)
    ((name, bias),) = [item for item in model.state_dict(keep_vars=True).items() if "correction_bias" in item[0]]
    bias.data = (bias.data + 7).bfloat16()
    before = bias.float()
    model(input_ids=tiny.tokens(), use_cache=False)
    (load,) = moec.update_bias(model).values()
    assert load.counts.sum() == tiny.tokens().numel() * tiny.TOP_K
    assert torch.equal(model.state_dict()[name], before + 1e-3 * (load.counts.float().mean() - load.counts).sign())
    moec.unpatch(model)
    with pytest.raises(moec.MoecError, match="holds no moec layer"):
        moec.update_bias(model)
