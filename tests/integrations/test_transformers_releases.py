"""`import moec` beside releases of transformers that it does not support, and the private names that it relies on."""

import inspect
import subprocess
import sys

import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import moec
from moec.errors import TargetError
from moec.integrations.transformers import internals
from tests.support import tiny_models as tiny

# This makes transformers look like a release that has moved some names.
_SCRIPT = """
import sys, torch, transformers
from transformers import modeling_utils
registry = vars(modeling_utils).pop("ALL_FP8_EXPERTS_FUNCTIONS")
del modeling_utils.PreTrainedModel.get_experts_implementation
import moec
modeling_utils.ALL_FP8_EXPERTS_FUNCTIONS = registry  # which this release's own code needs
model = transformers.MixtralForCausalLM.from_pretrained(sys.argv[1], experts_implementation="eager")
model.set_experts_implementation("batched_mm")
model(torch.tensor([[1, 2]]))
assert "moec.runtime" not in sys.modules
for ask in (
    lambda: moec.patch(model),
    lambda: moec.quantize(model, "int4"),
    lambda: moec.from_pretrained(sys.argv[1]),
    lambda: model.set_experts_implementation("moec"),
    lambda: type(model).from_pretrained(sys.argv[1], experts_implementation="moec"),
):
    try:
        ask()
    except moec.MoecError as error:
        print(error)
"""


def test_a_release_that_lacks_a_name_is_refused_only_when_moec_is_asked_for(tmp_path):
    tiny.build("mixtral", num_hidden_layers=1).save_pretrained(tmp_path)
    result = subprocess.run([sys.executable, "-c", _SCRIPT, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("lacks `modeling_utils:PreTrainedModel.get_experts_implementation`") == 5


def test_an_old_release_is_named(monkeypatch):
    model = tiny.build("mixtral", num_hidden_layers=1)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.0.0.dev0")
    internals.require.cache_clear()
    model.set_experts_implementation("batched_mm")
    with pytest.raises(TargetError, match=r"needs transformers 5\.17 or later, and this is 5\.0\.0"):
        moec.patch(model)


def test_the_private_names_are_where_moec_looks():
    """If this fails, transformers or accelerate has moved something: mend `integrations/transformers/internals.py`."""
    internals.require.__wrapped__()
    model = tiny.build("mixtral", num_hidden_layers=1)
    block, seen = model.model.layers[0].mlp, []
    assert hasattr(block.experts, internals.GATE)
    assert "one_hot" in inspect.getsource(internals.eager_forward(MixtralExperts))
    model.set_experts_implementation("batched_mm")
    assert internals.selected(model.config) == "batched_mm"
    internals.select_eager(model.config)
    assert internals.selected(model.config) == "eager"

    block.register_forward_pre_hook(lambda *_: seen.extend(internals.collected()))
    model(tiny.tokens(), output_router_logits=True)
    assert seen == ["router_logits"] == list(map(internals.recorded_by, block.gate._forward_hooks.values()))
    assert "_weight_conversions" in inspect.getsource(transformers.core_model_loading)

    add_hook_to_module(block.gate, AlignDevicesHook())
    assert internals.inner_forward(block.gate).__func__ is type(block.gate).forward


def test_a_hub_kernel_in_place_of_an_activation_leaves_the_block_fused(monkeypatch):
    model = tiny.build("mixtral", num_hidden_layers=1)
    activation = model.model.layers[0].mlp.experts.act_fn
    activation.forward = (lambda self, x: torch.nn.functional.silu(x)).__get__(activation)
    loaded = type("Loaded", (), {"module": sys.modules[__name__]})
    monkeypatch.setitem(sys.modules, "kernels", type("kernels", (), {"get_loaded_kernels": lambda: [loaded]}))
    moec.patch(model)
    assert tiny.run_counting(model)[1] == {"forward": 1}
