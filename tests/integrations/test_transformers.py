"""`moec.patch` on tiny random models: what it does, and what keeps working."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from accelerate import cpu_offload
from accelerate.hooks import remove_hook_from_module
from torch import nn

import moec
from moec.errors import InputError, SpecError
from tests.support import tiny_models as tiny

pytestmark = pytest.mark.filterwarnings("error:moec")


def close(y, expected):
    return tiny.distance(y, expected) < 2e-5


def patched(model_type="mixtral", **keys):
    """The patched model, and its output before."""
    model = tiny.build(model_type, **keys)
    expected = tiny.run(model)
    moec.patch(model)
    return model, expected


def runs_on_moec(model, expected, entry="forward"):
    y, calls = tiny.run_counting(model)
    return close(y, expected) and calls.keys() == {entry}


def greedy(model, **options):
    ids = tiny.tokens().to(model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=5, do_sample=False, **options)


def test_report_names_each_layer():
    report = moec.patch(tiny.build("deepseek_v4"))
    assert [str(layer) for layer in report] == [f"model.layers.{index}.mlp: block" for index in range(tiny.LAYERS)]
    assert [layer.spec.select for layer in report] == ["hash", "hash", "hash", "scores"]
    layer = moec.patch(tiny.build("phimoe"))[0]
    assert (layer.name, layer.patched) == (
        "model.layers.0.mlp.experts",
        "experts",
    ) and "modeling_phimoe.py, line" in layer.reason


def test_raises_if_nothing_is_patched():
    with pytest.raises(SpecError, match="LlamaForCausalLM has no MoE layer"):
        moec.patch(tiny.build("llama"))
    with pytest.raises(InputError, match="not str"):
        moec.patch("mixtral")
    with pytest.raises(moec.MoecError, match="tpu"):
        moec.patch(tiny.build("mixtral"), target="tpu")


def test_parameters_and_keys_are_shared():
    model = tiny.build("gpt_oss")
    before, text = model.state_dict(keep_vars=True), repr(model)
    moec.patch(model)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)
    said = [line.strip() for line in repr(model).splitlines() if "moec: " in line]
    assert said[0].startswith("moec: whole block, top-") and "moec" not in text
    assert said[1:] == ["(experts): GptOssExperts(moec: experts)"]

    other = tiny.build("gpt_oss")
    other.model.layers[0].mlp.experts.gate_up_proj.data.neg_()
    model.load_state_dict(other.state_dict(), assign=True)
    assert runs_on_moec(model, tiny.run(other))


def test_patching_twice_then_undoing():
    model, expected = patched()
    assert moec.patch(model) == moec.patch(tiny.build("mixtral"))
    assert runs_on_moec(model, expected)
    moec.unpatch(model)
    y, calls = tiny.run_counting(model)
    assert torch.equal(y, expected) and not calls
    for module, fresh in zip(model.modules(), tiny.build("mixtral").modules(), strict=True):
        assert type(module) is type(fresh) and vars(module).keys() == vars(fresh).keys()


def test_undoing_keeps_the_selected_implementation():
    model = tiny.build("mixtral")
    expected = tiny.run(model)
    model.set_experts_implementation("moec")
    moec.patch(model)
    moec.unpatch(model)
    assert runs_on_moec(model, expected, "experts")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_weights(duplicate):
    model, expected = patched()
    twin = duplicate(model)
    model.model.layers[0].mlp.experts.down_proj.data.zero_()
    moec.unpatch(model)
    assert runs_on_moec(twin, expected)


def test_weights_are_freed_without_the_cycle_collector():
    model, _ = patched()
    tiny.run(model)
    gc.collect()
    weight = weakref.ref(model.model.layers[0].mlp.experts.down_proj)
    del model
    assert weight() is None


def test_conversion_after_patching():
    model = tiny.build("mixtral").to(torch.float16)
    moec.patch(model)
    assert runs_on_moec(model.float(), tiny.run(tiny.build("mixtral").half().float()))


def test_patching_before_the_weights_exist():
    loaded = tiny.build("mixtral")
    model = copy.deepcopy(loaded)
    model.model.layers.to("meta")
    moec.patch(model)
    model.load_state_dict(loaded.state_dict(), assign=True)
    assert runs_on_moec(model, tiny.run(loaded))


def test_save_pretrained(tmp_path):
    model, expected = patched()
    model.save_pretrained(tmp_path / "patched")
    tiny.build("mixtral").save_pretrained(tmp_path / "plain")
    for file in (tmp_path / "plain").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()
    assert close(tiny.run(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "patched")), expected)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "llama4_text"])
def test_device_map_with_layers_on_disk(model_type, tmp_path):
    source = tiny.build(model_type)
    source.save_pretrained(tmp_path / "model")
    names = [f"model.{name}" for name, _ in source.model.named_children() if name != "layers"]
    places = dict.fromkeys([*names, "lm_head"], "cpu")
    places |= {f"model.layers.{index}": "disk" if index % 2 else "cpu" for index in range(tiny.LAYERS)}
    model = type(source).from_pretrained(tmp_path / "model", device_map=places, offload_folder=tmp_path / "offload")
    assert {layer.patched for layer in moec.patch(model)} == {"block"}
    assert runs_on_moec(model, tiny.run(source))
    assert all(weight.is_meta for weight in model.model.layers[1].parameters())
    moec.unpatch(model)
    y, calls = tiny.run_counting(model)
    assert close(y, tiny.run(source)) and not calls


@pytest.mark.parametrize("model_type, entry", [("minimax_m2", "forward"), ("phimoe", "experts")])
def test_offloading_after_patching(model_type, entry):
    model, expected = patched(model_type)
    cpu_offload(model, "cpu")
    with torch.no_grad(), tiny.Entries() as entries:
        assert close(model(tiny.tokens()).logits, expected) and entries.counts == {entry: tiny.LAYERS}
    remove_hook_from_module(model, recurse=True)
    assert runs_on_moec(model, expected, entry)
    moec.unpatch(model)
    assert torch.equal(tiny.run(model), expected)


@pytest.mark.parametrize(
    "model_type", ["mixtral", "minimax_m2", "deepseek_v4", "gpt_oss", "llama4_text", "jamba", "afmoe", "hunyuan_v1_moe"]
)
def test_router_logits_and_auxiliary_loss(model_type):
    model, ids = (
        tiny.build(model_type, **({"use_mamba_kernels": False} if model_type == "jamba" else {})),
        tiny.tokens(),
    )

    def outputs():
        with torch.no_grad():
            runner = model.model if model_type == "llama4_text" else model  # its head drops the logits
            return runner(ids, output_router_logits=True, use_cache=False, **{"labels": ids} if runner is model else {})

    expected = outputs()
    moec.patch(model)
    with tiny.Entries() as entries:
        found = outputs()
    assert entries.counts.keys() == {"forward"} and found.keys() == expected.keys()
    assert close(torch.stack(found["router_logits"]), torch.stack(expected["router_logits"]))
    assert all(close(found[key], expected[key]) for key in found.keys() & {"loss", "aux_loss"})


def test_a_hook_on_the_block_sees_its_second_result():
    model, seen = tiny.build("gpt_oss"), []
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: seen.append(output[1]))
    expected = tiny.run(model)
    moec.patch(model)
    assert runs_on_moec(model, expected) and close(seen[1], seen[0])


@pytest.mark.parametrize("change", ["hook", "wrap"])
def test_a_part_that_changes_after_patching_still_counts(change):
    def alter(model):
        for layer in model.model.layers[1:]:
            shared = layer.mlp.shared_experts
            if change == "hook":
                shared.down_proj.register_forward_hook(lambda module, args, output: output.tanh())
            else:
                shared.down_proj = nn.Sequential(shared.down_proj, nn.Tanh())
        return model

    model, before = patched("deepseek_v3")
    expected = tiny.run(alter(tiny.build("deepseek_v3")))
    with pytest.warns(UserWarning, match="only the experts of DeepseekV3MoE"):
        assert runs_on_moec(alter(model), expected, "experts") and not close(expected, before)


def test_jitter_in_training_is_kept():
    model = tiny.build("mixtral", router_jitter_noise=0.2).train()
    state = torch.get_rng_state()
    expected = tiny.run(model)
    torch.set_rng_state(state)
    moec.patch(model)  # which draws none of the caller's random numbers
    with pytest.warns(UserWarning, match="noise in training"):
        assert runs_on_moec(model, expected, "experts")
    assert tiny.run_counting(model.eval())[1].keys() == {"forward"}


@pytest.mark.parametrize(
    "model_type, part, name, value",
    [
        ("deepseek_v3", "gate", "routed_scaling_factor", 2.6),
        ("deepseek_v3", "gate", "topk_group", 2),
        ("deepseek_v3", "gate", "norm_topk_prob", False),
        ("deepseek_v3", "shared_experts", "act_fn", nn.GELU()),
    ],
)
def test_a_block_that_differs_from_its_family_is_traced(model_type, part, name, value):
    model = tiny.build(model_type)
    part = model.model.layers[-1].mlp.get_submodule(part)
    assert hasattr(part, name)
    setattr(part, name, value)
    expected = tiny.run(model)
    *others, last = (
        model.get_submodule(layer.name)._moec.op.definition.layer for layer in moec.patch(model, "h100", simulate=True)
    )
    assert all(isinstance(layer, moec.LayerSpec) for layer in others) and not isinstance(last, moec.LayerSpec)
    assert runs_on_moec(model, expected)


@pytest.mark.parametrize("part, limit", [("shared_experts", 11.0), ("experts", 1000.0)])
def test_one_that_also_takes_token_ids_gets_its_experts_alone(part, limit):
    model = tiny.build("deepseek_v4")
    model.model.layers[-1].mlp.get_submodule(part).limit = limit
    *others, last = moec.patch(model)
    assert {layer.patched for layer in others} == {"block"}
    assert last.patched == "experts" and "disagrees" in last.reason


def test_a_refused_layer_is_left_with_a_warning():
    model = tiny.build("mixtral")
    model.model.layers[1].mlp.experts.act_fn = nn.Softmax(-1)
    expected = tiny.run(model)
    with pytest.warns(UserWarning, match=r"1 of 4 MoE layers.*MixtralExperts.*softmax"):
        assert [layer.patched for layer in moec.patch(model)] == ["block", "nothing", "block", "block"]
    assert runs_on_moec(model, expected)


@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v4"])
def test_generate(model_type):
    assert torch.equal(greedy(patched(model_type)[0]), greedy(tiny.build(model_type)))


@pytest.mark.parametrize(
    "model_type, entry", [("gpt_oss", "forward"), ("llama4_text", "forward"), ("mixtral", "experts")]
)
def test_torch_compile_gives_one_graph(model_type, entry):
    model, graphs = tiny.build(model_type), []
    expected = tiny.run(model)
    moec.patch(model) if entry == "forward" else model.set_experts_implementation("moec")

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert close(tiny.run(compiled), expected) and close(tiny.run(compiled), expected)
    assert len(graphs) == 1 and graphs[0].code.count("torch.ops.moec.") == tiny.LAYERS


def test_router_logits_under_torch_compile():
    model, ids = patched(num_hidden_layers=1)[0], tiny.tokens()
    torch.compiler.reset()
    expected = model(ids, output_router_logits=True).aux_loss
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert close(compiled(ids, output_router_logits=True).aux_loss, expected)


@pytest.mark.parametrize("model_type, entry", [("deepseek_v4", "forward"), ("phimoe", "experts")])
def test_moec_call_describes_a_call(model_type, entry):
    model, _ = patched(model_type)
    module = next(module for module in model.modules() if hasattr(module, "moec_call"))
    x = torch.randn(14, tiny.HIDDEN)
    op, found, tensors = module.moec_call(x)
    if entry == "forward":
        assert torch.equal(op(**tensors), module(x, tensors["token_ids"]))
    else:
        assert torch.equal(op.experts(**tensors), module(x, tensors["ids"], tensors["gates"]))
    assert found == entry


def test_simulated_gpu_kernels():
    model = tiny.build("mixtral", num_hidden_layers=1)
    expected = tiny.run(model)
    moec.patch(model, target="h100", simulate=True)
    assert runs_on_moec(model, expected)
    assert model.model.layers[0].mlp.moec_call(torch.zeros(1, tiny.HIDDEN))[0].definition.target == "h100"


@pytest.mark.gpu
@pytest.mark.parametrize("entry", ["forward", "experts"])
def test_on_a_gpu(entry):
    model = tiny.build("mixtral", num_hidden_layers=2).cuda()
    expected, text = tiny.run(model), greedy(model)
    moec.patch(model) if entry == "forward" else model.set_experts_implementation("moec")
    assert runs_on_moec(model, expected, entry)
    assert torch.equal(greedy(model), text)
    torch.compiler.reset()
    assert close(tiny.run(torch.compile(model, fullgraph=True)), expected)
    # With a static cache, transformers compiles the decode step and replays it as a CUDA graph.
    assert torch.equal(greedy(model, cache_implementation="static"), text)
