"""`experts_implementation="moec"`: registering it, reading activations, and refusing what moec would not reproduce."""

import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from transformers.activations import ACT2FN
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import moec
from moec.errors import SpecError
from moec.integrations.transformers.experts import bind_experts
from tests.support import tiny_models as tiny


def experts(kind=MixtralExperts, implementation="eager", activation=nn.functional.silu):
    module = kind(tiny.config("mixtral", experts_implementation=implementation))
    del module.act_fn
    module.act_fn = activation
    module.eval().requires_grad_(False)
    for weight in module.parameters():
        weight.normal_(0, 0.1)
    return module


def routed(top_k=tiny.TOP_K):
    return torch.randn(14, tiny.HIDDEN), torch.rand(14, tiny.EXPERTS).topk(top_k).indices, torch.rand(14, top_k)


@pytest.mark.parametrize(
    "first",
    ["import moec; assert not {'torch', 'transformers'} & set(sys.modules)", "import transformers.modeling_utils"],
)
def test_either_order_of_imports(first, tmp_path):
    tiny.build("mixtral").save_pretrained(tmp_path)
    script = f"""import sys; {first}
import moec, transformers
model = transformers.MixtralForCausalLM.from_pretrained(sys.argv[1], experts_implementation="moec")
assert hasattr(model.model.layers[0].mlp.experts, "moec_call")"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_loading_by_name_and_switching_back(tmp_path):
    source = tiny.build("gpt_oss")
    source.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moec")
    y, calls = tiny.run_counting(model)
    assert tiny.distance(y, tiny.run(source)) < 2e-5 and calls == {"experts": tiny.LAYERS}
    model.set_experts_implementation("eager")
    assert not tiny.run_counting(model)[1] and not any(hasattr(module, "moec_call") for module in model.modules())


def test_a_model_off_the_interface_is_refused_as_it_is_made():
    with pytest.raises(SpecError, match=r"Llama4TextExperts.*moec\.patch"):
        transformers.AutoModelForCausalLM.from_config(tiny.config("llama4_text"), experts_implementation="moec")


@pytest.mark.parametrize(
    "name", ["gelu", "gelu_10", "gelu_fast", "gelu_new", "gelu_python", "gelu_pytorch_tanh", "hardswish", "laplace",
             "leaky_relu", "linear", "mish", "quick_gelu", "relu", "relu2", "relu6", "sigmoid", "silu", "tanh"]
)  # fmt: skip
def test_activations_of_transformers_are_read(name):
    # Binding raises unless the expression agrees with the module.
    assert bind_experts(experts(activation=ACT2FN[name])).spec.gated


def test_a_clamp_in_the_gate_is_read():
    module = experts()
    module.act_fn = lambda g: nn.functional.silu(g.clamp(-float("inf"), 300)).clamp_(min=-0.1)
    assert bind_experts(module).spec.activation == "clamp(silu(clamp(g, max=300.0)), min=-0.1) * u"


@pytest.mark.parametrize("limit", [3.0, 3e4])
def test_a_clamp_that_the_gate_does_not_show_is_not_lost(limit):
    class Hidden(MixtralExperts):
        def _apply_gate(self, gate_up):
            g, u = gate_up.chunk(2, -1)
            return nn.functional.silu(g) * u

    module = experts(Hidden)
    module.act_fn = lambda g: nn.functional.silu(g.clamp(max=limit))  # which only the eager code calls
    with pytest.raises(SpecError, match="Hidden: its own code disagrees"):
        bind_experts(module)


@pytest.mark.parametrize(
    "activation, reason",
    [
        (nn.PReLU(), "tensor `act_fn.weight`"),
        (torch.sin, "torch's `sin`"),
        (lambda g: g - g.mean(-1, keepdim=True), "torch's `mean`"),
        (lambda g: g * g[:, :1], "not a function of one `g`"),
        (lambda g: g.bfloat16().float(), "disagrees"),
    ],
)
def test_activations_that_are_refused(activation, reason):
    module = experts(implementation="moec", activation=activation)
    with pytest.raises(SpecError, match=f"MixtralExperts: .*{reason}"):
        module(*routed())


def test_dropout_is_refused_in_training_only():
    module, inputs = experts(), routed()
    module.act_fn = nn.Sequential(nn.SiLU(), nn.Dropout(0.1)).eval()
    expected = module(*inputs)
    moec.patch(module)
    assert tiny.distance(module(*inputs), expected) < 1e-5
    with pytest.raises(SpecError, match="MixtralExperts in training mode"):
        module.train()(*inputs)


@pytest.mark.parametrize("patched_first", [False, True])
def test_sharded_weights_are_refused(patched_first):
    module = experts(implementation="moec")
    if patched_first:
        moec.patch(module)
    mesh = DeviceMesh("cpu", [0], _init_backend=False, _rank=0)
    module.down_proj = nn.Parameter(DTensor.from_local(module.down_proj, mesh, [Replicate()]))
    with pytest.raises(SpecError, match="MixtralExperts: `down_proj` is a DTensor"):
        module(*routed())


def test_a_replaced_forward_is_refused():
    module = experts()
    module.forward = lambda x, ids, gates: x
    with pytest.raises(SpecError, match="MixtralExperts: another library"):
        moec.patch(module)


def test_a_change_of_top_k_is_followed():
    module, inputs = experts(), routed(top_k=1)
    expected = module(*inputs)
    moec.patch(module)
    assert tiny.distance(module(*inputs), expected) < 1e-5


def test_slots_of_another_rank_add_nothing():
    module, (x, ids, gates) = experts(), routed()
    gates[:, 1] = 0
    expected = module(x, ids, gates)
    moec.patch(module)
    ids[:, 1] = tiny.EXPERTS
    assert tiny.distance(module(x, ids, gates), expected) < 1e-5
