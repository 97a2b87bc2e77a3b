"""Each private name of torch still exists and means what moec takes it to, and only one module uses any."""

import ctypes
import inspect
import itertools
import re
from pathlib import Path

import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from moec import torch_private as private
from tests.support import ROOT

MOVED = "torch has changed a private name; mend moec/torch_private.py"
STATES = ("any_autocast", "in_forward_mode", "in_transform", "in_backward", "in_autograd_function")


def states():
    return {name for name in STATES if getattr(private, name)()}


def test_what_is_running():
    seen, x = [], torch.ones((), requires_grad=True)

    def noted(x):
        seen.append(states())
        return x * x

    with torch.no_grad():
        noted(x)
    with torch.autocast("cpu"):
        noted(x)
    with forward_ad.dual_level():
        noted(x)
    torch.func.grad(noted)(x)
    checkpoint(noted, x, use_reentrant=True).backward()
    expected = ["any_autocast", "in_forward_mode", "in_transform", "in_autograd_function", "in_backward"]
    assert seen == [set(), *({name} for name in expected)], MOVED


def test_autograd():
    x, order = torch.ones(2, requires_grad=True), []
    with private.below_autograd():
        assert not (x * 2).requires_grad, MOVED
    y = private.untracked_view(x * 2, (1, 2))
    assert y.shape == (1, 2) and y._base is None, MOVED
    y.register_hook(lambda _: private.after_backward(lambda: order.append("end")))
    x.register_hook(lambda _: order.append("x"))
    y.sum().backward()
    assert order == ["x", "end"], MOVED


def test_a_dispatch_mode_sees_operators():
    class Noting(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args)

    x, seen = torch.ones(1), []
    with Noting():
        x.neg()
    assert seen == [torch.ops.aten.neg.default], MOVED


def test_export_is_told_from_compile():
    class Asks(torch.nn.Module):
        def forward(self, x):
            return x + int(private.in_export())

    x = torch.zeros(1)
    programs = [torch.export.export(Asks(), (x,), strict=strict).module() for strict in (False, True)]
    assert [run(x).item() for run in (*programs, torch.compile(Asks(), backend="eager"))] == [1, 1, 0], MOVED


def test_what_only_a_gpu_runs():
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    assert "def _cuda_getCurrentRawStream(" in stubs and callable(torch.cuda._sleep), MOVED
    assert "out_dtype" in str(torch.ops.aten._scaled_mm.default._schema), MOVED
    private.allow_recompiles(torch._dynamo.config.recompile_limit)


def test_the_library_reaches_openmp():
    assert ctypes.CDLL(private.library_path()).GOMP_parallel_loop_dynamic, MOVED


def test_modules():
    from torch.distributed.fsdp._fully_shard import _fully_shard
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    layer = torch.nn.Linear(1, 1)
    assert private.own_parameters(layer) == dict(layer.named_parameters()), MOVED
    assert hasattr(layer, "_apply") and hasattr(layer, "_load_from_state_dict"), MOVED  # modules override these
    private.hide_from_ddp(layer, ["bias"])
    private.hide_from_ddp(layer, ["weight"])
    assert list(layer._ddp_params_and_buffers_to_ignore) == ["bias", "weight"], MOVED
    assert "_is_fsdp_managed_module" in inspect.getsource(_fully_shard), MOVED
    inspect.signature(compute_local_shape_and_global_offset).bind("shape", "mesh", "placements")


def test_a_modules_tables():
    layer, twin = torch.nn.Sequential(torch.nn.BatchNorm1d(1)), torch.nn.Module()
    private.share_contents(twin, layer)
    layer.register_buffer("late", torch.ones(1), persistent=False)
    assert list(twin.state_dict()) == list(layer.state_dict()) and twin.late is layer.late, MOVED
    assert [list(table) for table in private.own_tensors(layer)] == [[], ["late"]], MOVED
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        assert not private.has_hooks(layer), MOVED
        with getattr(layer, f"register_{kind}_hook")(print):
            assert private.has_hooks(layer), MOVED


def test_a_constant_function_runs_only_while_compiling():
    counter = itertools.count(1)
    constant = private.constant_when_compiled(lambda: next(counter))
    compiled = torch.compile(lambda x: x + constant(), fullgraph=True, backend="eager")
    assert compiled(torch.zeros(())) == compiled(torch.zeros(())) == 1, MOVED


def test_no_other_module_uses_one():
    pattern = re.compile(r"\btorch(?:\.(?!ops\.)[a-z]\w*)*\._[A-Za-z]\w*")
    paths = [path for path in (ROOT / "moec").rglob("*.py") if path.name != "torch_private.py"]
    code = {str(path.relative_to(ROOT)): re.sub(r'"[^"\n]*"', "", path.read_text()) for path in paths}
    assert {path: found for path, text in code.items() if (found := pattern.findall(text))} == {}
