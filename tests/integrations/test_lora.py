"""PEFT's LoRA on the experts runs factored, and gives what PEFT's own does."""

import copy

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import moec
from moec.errors import InputError, SpecError
from moec.integrations.transformers.experts import find_experts
from moec.integrations.transformers.weights import Weights
from moec.ir.formats import FORMATS
from moec.ir.interpret import dequantize
from moec.runtime.check import TOLERANCE, compare_gradients
from tests.support import tiny_models as tiny
from tests.support.machines import SMALL, TOKENS, assert_exact

SIMULATED = dict(target="h100", simulate=True)
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
IDS = tiny.tokens(1, 5)


def config(targets=BOTH, r=4):
    return peft.LoraConfig(r=r, lora_alpha=6, target_modules=[], target_parameters=targets, init_lora_weights=False)


def adapt(model, targets=BOTH):
    torch.manual_seed(0)
    return peft.get_peft_model(model, config(targets))


def gradients(model):
    torch.manual_seed(0)  # Phi's router samples
    model.train()(input_ids=IDS, labels=IDS).loss.backward()
    return {name: tensor.grad for name, tensor in model.named_parameters() if tensor.grad is not None}


def assert_same_gradients(model, reference):
    found, expected = gradients(model), gradients(reference)
    assert found.keys() == expected.keys() and all("lora_" in name for name in found) and found
    assert max(tiny.distance(found[name], expected[name]) for name in found) < 2e-5


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def packed_pair(model_type, weights):
    """A model with packed experts, and a plain one whose weights are what those stand for."""
    plain = tiny.build(model_type, num_hidden_layers=1)
    model = copy.deepcopy(plain)
    moec.patch(model, **SIMULATED)
    moec.quantize(model, weights)
    for (_, packed), (_, experts) in zip(find_experts(model), find_experts(plain), strict=True):
        codes, own = Weights.of(packed, packed).read(packed), Weights.of(experts, experts).read(experts)
        for name, halves in (("gate_up", 2), ("down", 1)):
            parts = [
                codes[name + end].unflatten(1, (halves, -1))
                for end in ("", *(p.suffix for p in FORMATS[weights].parts))
            ]
            values = dequantize(weights, *parts)
            targets = [own["gate"], own["up"]] if name not in own else own[name].chunk(halves, 1)
            for target, value in zip(targets, values.unbind(1), strict=True):
                target.detach().copy_(value)
    return model, plain


class Largest(TorchDispatchMode):
    """Notes the shape of every new tensor that torch makes."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if isinstance(tensor, torch.Tensor) and not function.is_view:
                self.shapes.add(tuple(tensor.shape))
        return result


@pytest.mark.parametrize("ranks", [(4, 0), (8, 20)], ids=str)
def test_the_op(machine, family, ranks):
    if machine.name == "cpu" and (family, ranks) != ("stream", (4, 0)):
        pytest.skip("the CPU runs these graphs in the tests of the passes")
    op = machine.compile(SMALL.replace(expert_bias=True), family).with_lora(*ranks)
    tensors = machine.inputs(op, TOKENS[family])
    assert tensors["gate_up_lora_b"].shape == (SMALL.experts, 2 * SMALL.intermediate, ranks[0])
    assert_exact(op, tensors)


def test_the_ops_gradients_over_packed_weights(simulated):
    op = simulated.compile(SMALL.quantized("int4")).with_lora(4, 8)
    errors = compare_gradients(op, simulated.inputs(op, TOKENS["stream"]))
    assert {name for name in errors if "lora" in name} == {f"{w}_lora_{f}" for w in ("gate_up", "down") for f in "ab"}
    assert max(errors.values()) <= 2 * TOLERANCE[torch.bfloat16], errors


def test_bad_ranks_are_named():
    with pytest.raises(InputError, match="ranks are -1 and 4"):
        moec.compile(SMALL).with_lora(-1, 4)


# A whole block; transposed and interleaved weights with biases; experts that run behind their own router; a trace.
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "phimoe", "flex_olmo"])
@pytest.mark.parametrize("patched_first", [True, False])
def test_no_tensor_of_the_experts_size_is_made(model_type, patched_first):
    plain = tiny.build(model_type, num_hidden_layers=1)
    sizes = {
        tuple(getattr(experts, name).shape)
        for _, experts in find_experts(plain)
        for name in ("gate_up_proj", "down_proj")
    }
    model = copy.deepcopy(plain)
    if patched_first:
        moec.patch(model, **SIMULATED)
    model, reference = adapt(model), adapt(plain)
    if not patched_first:
        moec.patch(model, **SIMULATED)
    assert_same_gradients(model, reference)
    for one, builds_deltas in ((model, False), (reference, True)):
        with Largest() as made:
            gradients(one)
        assert bool(made.shapes & sizes) == builds_deltas


@pytest.mark.parametrize(
    ("model_type", "weights"), [("qwen3_moe", "int4"), ("gpt_oss", "mxfp4"), ("phimoe", "fp8"), ("flex_olmo", "nvfp4")]
)
def test_packed_experts_train_and_their_adapters_load_in_plain_peft(model_type, weights, tmp_path):
    model, plain = packed_pair(model_type, weights)
    model = adapt(model)
    model.save_pretrained(tmp_path)
    assert_same_gradients(model, peft.PeftModel.from_pretrained(plain, tmp_path, is_trainable=True))


def test_disabling_switching_and_adding_adapters():
    model, reference = map(adapt, packed_pair("qwen3_moe", "int4"))
    seen = [logits(reference)]
    for one in (model, reference):
        torch.manual_seed(1)
        one.add_adapter("other", config(r=2))
    for names in (["other"], ["default", "other"]):
        for one in (model, reference):
            one.base_model.set_adapter(names)
        seen.append(logits(reference))
        assert tiny.distance(logits(model), seen[-1]) < 1e-5 < tiny.distance(*seen[-2:])
    with model.disable_adapter(), reference.disable_adapter():
        assert tiny.distance(logits(model), logits(reference)) < 1e-5 < tiny.distance(logits(reference), seen[-1])


def test_a_merge_into_packed_experts_says_that_it_rounds():
    model = adapt(packed_pair("gpt_oss", "fp8_channel")[0])
    before = logits(model)
    with model.disable_adapter():
        effect = tiny.distance(logits(model), before)
    with pytest.warns(UserWarning, match="rounds them again"):
        model.merge_adapter()
    assert tiny.distance(logits(model), before) < effect / 4
    with pytest.raises(SpecError, match="rounded it"):
        model.unmerge_adapter()
    assert tiny.distance(logits(model.unload()), before) < effect / 4


def test_experts_that_are_left_to_torch_still_get_their_adapters():
    plain = tiny.build("phimoe", num_hidden_layers=1)
    model = copy.deepcopy(plain)
    moec.patch(model, **SIMULATED)
    models = [adapt(model), adapt(plain)]
    for one in models:
        next(find_experts(one))[1].act_fn.register_forward_hook(lambda module, inputs, out: 2 * out)
    with pytest.warns(UserWarning, match="to torch"):
        assert tiny.distance(*map(logits, models)) < 1e-5
    moec.unpatch(models[0])
    assert tiny.distance(*map(logits, models)) < 1e-5


def test_trainer_takes_the_same_steps_over_packed_experts(tmp_path):
    models = [adapt(one) for one in packed_pair("qwen3_moe", "int4")]
    before = logits(models[1])
    for one in models:
        options = dict(max_steps=2, learning_rate=1.0, optim="sgd", gradient_checkpointing=True, use_cpu=True)
        arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", report_to=[], **options)
        transformers.Trainer(one, arguments, train_dataset=[{"input_ids": IDS[0], "labels": IDS[0]}]).train()
    assert tiny.distance(*map(logits, models)) < 1e-5 < 1e-3 < tiny.distance(logits(models[1]), before)
