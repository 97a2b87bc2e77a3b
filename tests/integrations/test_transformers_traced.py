"""Blocks that no spec describes, and experts that end in a norm: `moec.patch` traces their own code."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from accelerate import cpu_offload
from torch import nn

import moec
from moec.integrations.transformers.experts import find_experts
from moec.ir.dtype import BF16
from moec.ir.graph import Quantize
from moec.ir.target import load_target
from moec.runtime.layout import usual_layouts
from tests.support import tiny_models as tiny
from tests.support.machines import EVERYTHING

SIMULATED = dict(target="h100", simulate=True)
NORMED = ["ergo", "muse_spark_text"]


def block_of(model_type, **keys):
    """The last MoE block, with no tensor left at a value that would hide its use."""
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    model = tiny.build(model_type, **keys)
    block = model.get_submodule(list(find_experts(model))[-1][0].rpartition(".")[0])
    for tensor in (*block.parameters(), *block.buffers()):
        tensor.data.normal_(0, 0.15)
    return block


def pair(model_type, **keys):
    plain = block_of(model_type, **keys)
    block = copy.deepcopy(plain)
    assert [layer.patched for layer in moec.patch(block, **SIMULATED)] == ["block"]
    return block, plain


def tokens():
    return torch.randn(2, 3, tiny.HIDDEN, generator=torch.Generator().manual_seed(0))


def assert_same(block, plain):
    with torch.no_grad(), tiny.Entries() as entries:
        y = block(tokens())
    assert tiny.distance(y, plain(tokens()).detach()) < 1e-5 and sum(entries.counts.values()) == 1


def assert_same_gradients(block, plain):
    found = []
    for one in (block, plain):
        x = tokens().requires_grad_()
        leaves = {"x": x} | {name: it for name, it in one.named_parameters() if it.requires_grad}
        gradients = torch.autograd.grad(one.train()(x).sin().sum(), list(leaves.values()), allow_unused=True)
        found.append({name: it for name, it in zip(leaves, gradients, strict=True) if it is not None and it.any()})
    assert found[0].keys() == found[1].keys() and len(found[0]) > 1
    assert max(tiny.distance(found[0][name], found[1][name]) for name in found[0]) < 5e-5


SAMPLE = [
    ("axk1", {}),  # groups, and a norm of the block's output
    ("ergo", {}),  # a norm with a weight for each expert
    ("muse_spark_text", dict(moe_hidden_size=32)),  # a norm after each expert, within a latent projection
]
OTHERS = [
    ("afmoe", {}),
    ("beam", {}),
    ("cohere2_moe", dict(num_shared_experts=1, expert_selection_fn="sigmoid")),
    ("deepseek_ocr2_text", dict(topk_method="group_limited_greedy")),
    ("glm4_moe_lite", dict(n_group=1)),
    ("granitemoehybrid", {}),
    ("hunyuan_v1_moe", {}),
    ("kolibri1", {}),
    ("laguna", dict(moe_router_logit_softcapping=1.0)),
    ("mistral_large4_text", {}),
    ("qwen4_moe_text", {}),
]


@pytest.mark.parametrize(("model_type", "keys"), SAMPLE + OTHERS * EVERYTHING, ids=str)
def test_a_traced_block_gives_its_own_results_and_gradients(model_type, keys):
    block, plain = pair(model_type, **keys)
    assert_same(block, plain)
    assert_same_gradients(block, plain)
    assert moec.expert_load(block)[""].counts.sum() == 6 * tiny.TOP_K


@pytest.mark.parametrize("tokens", [1, 4096])
@pytest.mark.parametrize(("traced", "known"), [("glm4_moe_lite", "glm4_moe"), ("qwen3_omni_moe_text", "qwen3_moe")])
def test_a_trace_gets_the_launches_and_tilings_of_the_same_layers_spec(traced, known, tokens):
    def launches(model_type):
        config = tiny.config(model_type, hidden_size=2048, moe_intermediate_size=768, num_experts_per_tok=4)
        config.norm_topk_prob = True
        with torch.device("meta"):
            model = tiny.model_class(config)._from_config(config).bfloat16()
        definition = model.get_submodule(moec.patch(model)[-1].name)._moec.op.definition
        assert isinstance(definition.layer, moec.LayerSpec) == (model_type == known)
        plan = definition.plan("forward", usual_layouts(definition.graph(), BF16), load_target("h100"), tokens)
        return [kernel.name for kernel in plan.program.kernels], plan.schedule

    assert launches(traced) == launches(known)


def test_groups_that_a_negative_key_could_escape_stay_in_torch():
    (layer,) = moec.patch(block_of("axk2"))
    assert layer.patched == "experts" and "modeling_axk2.py, line" in layer.reason and "group that lost" in layer.reason


def test_code_that_differs_in_training_runs_itself_there():
    plain = block_of("glm4_moe_lite")
    plain.shared_experts.act_fn = nn.Sequential(nn.SiLU(), nn.Dropout(0.5)).eval()
    block = copy.deepcopy(plain)
    assert moec.patch(block, **SIMULATED)[0].patched == "block"
    torch.manual_seed(0)
    expected = plain.train()(tokens())
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="in training mode"):
        assert tiny.distance(block.train()(tokens()).detach(), expected.detach()) < 1e-5


@pytest.mark.filterwarnings("ignore:moec")
@pytest.mark.parametrize("model_type", NORMED)
def test_the_norm_after_each_expert_is_followed(model_type):
    block, plain = pair(model_type)
    before = plain(tokens()).detach()
    for change in (
        lambda norm: setattr(norm, "eps", 0.5),  # which is read again
        lambda norm: norm.register_forward_hook(lambda module, args, output: 2 * output),  # which torch must run
    ):
        for one in (block, plain):
            change(one.experts.post_expert_norm)
        expected = plain(tokens()).detach()
        assert tiny.distance(block(tokens()).detach(), expected) < 1e-5 < 1e-3 < tiny.distance(expected, before)
        before = expected


@pytest.mark.filterwarnings("ignore:moec")
@pytest.mark.parametrize("target", ["experts.up_proj", "experts.post_expert_norm.weight", "gate.linear.weight"])
@pytest.mark.parametrize("whole", [True, False])
def test_lora_on_any_parameter(target, whole):
    models = pair("ergo")
    for one in models:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=[target], init_lora_weights=False)
        peft.inject_adapter_in_model(config, one)
        if not whole:
            one.gate.register_forward_hook(lambda *_: None)
    assert_same_gradients(*models)


@pytest.mark.parametrize("whole", [True, False])
def test_a_norm_is_loaded_where_it_was_offloaded(whole):
    block, plain = pair("ergo")
    if not whole:
        moec.unpatch(block)
        moec.patch(block.experts, **SIMULATED)
    assert_same(cpu_offload(block, "cpu"), plain)


def test_copies_conversion_and_torch_compile():
    block, plain = pair("axk1")
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert_same(twin, plain)
    torch.compiler.reset()
    with torch.no_grad():
        assert torch.equal(torch.compile(block, fullgraph=True, backend="eager")(tokens()), block(tokens()))
        assert tiny.distance(block.half()(tokens().half()), plain.half().float()(tokens().half().float())) < 4e-3


def test_fp8_products_are_for_targets_that_have_them():
    block = moec.quantize(pair("glm4_moe_lite")[0], "fp8", "fp8")
    op = block._moec.op
    graphs = op.definition.graph(), op.definition.graph(fp8=False), op.with_lora(4, 4).definition.graph()
    assert [any(isinstance(one, Quantize) for one in graph.ops) for graph in graphs] == [True, False, False]
    block.bfloat16()
    with torch.no_grad():
        y = block(tokens().bfloat16())
        moec.patch(block, target="a100", simulate=True)
        assert 0 < tiny.distance(y, block(tokens().bfloat16())) < 0.1


@pytest.mark.parametrize("model_type", NORMED)
def test_normed_experts_load_by_name_compile_and_pack(model_type, tmp_path):
    block, plain = pair(model_type)
    source = tiny.build(model_type, num_hidden_layers=2)
    source.save_pretrained(tmp_path)
    model = type(source).from_pretrained(tmp_path, experts_implementation="moec")
    assert all(experts._moec.normed for _, experts in find_experts(model))

    experts, routed = block.experts, (tokens()[0], torch.tensor([[0, 5]] * 3), torch.rand(3, 2))
    torch.compiler.reset()
    with torch.no_grad():
        y = torch.compile(experts, fullgraph=True, backend="eager")(*routed)
        assert tiny.distance(y, plain.experts(*routed)) < 1e-5
        moec.quantize(block, "fp8")
        assert 1e-3 < tiny.distance(block(tokens()), plain(tokens())) < 0.1
    assert experts.down_proj.itemsize == 1 and moec.warmup(block, 1)
