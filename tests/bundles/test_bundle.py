"""Bundles: what they hold, where they run, and what they refuse."""

import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import moec
from moec.backends.cpu import instruction_sets
from moec.backends.cpu import program as cpu
from moec.backends.cuda.program import GpuProgram
from moec.bundles import bundle, folder, records
from moec.cli import main
from moec.errors import BundleError, InputError, TargetError
from moec.ir.target import load_target
from moec.runtime import call, loaded
from moec.runtime.check import TOLERANCE, compare_gradients, random_inputs
from moec.runtime.definition import Definition
from tests.support import ROOT
from tests.support.machines import SIMULATED, SMALL, assert_exact, offset
from tests.support.mock_cuda import mock_cuda_fixture  # noqa: F401


@pytest.fixture(autouse=True)
def nothing_loaded(monkeypatch):
    monkeypatch.setattr(loaded, "_loaded", {})
    monkeypatch.setattr(call, "_calls", {})


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(call, "cached_plan", lambda *_: pytest.fail("this call went to the compiler"))


def compiled(home, *options):
    spec = home / "small.toml"
    spec.write_text("hidden = 64\nintermediate = 32\nexperts = 6\ntop_k = 2\n")
    assert main(["compile", str(spec), "--out", str(home / "out"), *map(str, options)]) == 0
    return home / "out"


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("cpu"), "--target", "cpu", "--min-tokens", 3, "--tokens", 4)


@pytest.fixture(scope="module")
def on_hopper(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("hopper"), "--target", "h100", "--min-tokens", 7, "--tokens", 13)


@pytest.fixture
def copy(on_cpu, tmp_path):
    return shutil.copytree(on_cpu, tmp_path / "copy")


def inputs(tokens, dtype=torch.bfloat16, entry="forward"):
    return random_inputs(Definition(SMALL).graph(entry), tokens, dtype)


@pytest.mark.parametrize("tokens", [1, 3, 4])
def test_a_cpu_bundle_is_exact(on_cpu, no_compiler, tokens):
    assert_exact(moec.load(on_cpu), inputs(tokens))


@pytest.mark.parametrize("tokens", [1, 7, 13])
def test_a_hopper_bundle_is_exact_in_the_simulator(on_hopper, no_compiler, tokens):
    assert_exact(moec.load(on_hopper, simulate=True), inputs(tokens))


def test_a_bundle_names_no_folder_of_this_machine(on_cpu, on_hopper):
    for path in (*on_cpu.iterdir(), *on_hopper.iterdir()):
        assert not any(folder.encode() in path.read_bytes() for folder in (sys.prefix, str(ROOT), str(path.parent)))


def test_a_bundle_of_another_release_opens(copy):
    rewrite(copy, lambda content: content.update(moec="0.0.1"))
    assert_exact(moec.load(copy), inputs(3))


def test_a_hopper_bundle_launches_as_the_compiled_op_does(on_hopper, mock_cuda, monkeypatch):
    # CPU tensors stand in for those of GPU 1, an H200: the mock driver only records their addresses.
    runner = GpuProgram.runner
    monkeypatch.setattr(GpuProgram, "runner", lambda self, n, *_: runner(self, n, torch.device("cuda", 1), False))
    monkeypatch.setattr(call, "resolve_target", lambda *_: load_target("h200"))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0x7000 + index, raising=False)

    def launches(op, tensors):
        mock_cuda.clear()
        y = op(**tensors)
        found = mock_cuda.launches()
        addresses = {getattr(param, "address", param) for launch in found for param in launch.params}
        assert {tensor.data_ptr() for tensor in (*tensors.values(), y)} <= addresses
        return [{**vars(launch), "params": len(launch.params)} for launch in found]

    expected = {tokens: launches(moec.compile(SMALL, "h100"), inputs(tokens)) for tokens in (7, 13)}
    monkeypatch.setattr(call, "cached_plan", None)
    found = {tokens: launches(moec.load(on_hopper), inputs(tokens)) for tokens in (7, 13)}
    assert found == expected and found[7] != found[13]
    assert {(launch["device"], launch["stream"]) for launch in found[13]} == {(1, 0x7001)}
    assert len(found[13]) == len(list(on_hopper.rglob("*.cubin")))


def test_a_loaded_bundle_serves_equal_layers_and_no_others(on_cpu, monkeypatch):
    moec.load(on_cpu)
    monkeypatch.setattr(call, "cached_plan", lambda *_: 1 / 0)
    assert_exact(moec.compile(SMALL), inputs(3))
    for op, tokens in ((moec.compile(SMALL), 5), (moec.compile(SMALL.replace(scale=2.0)), 3)):
        with pytest.raises(ZeroDivisionError):
            op(**inputs(tokens))


def test_export_follows_a_calls_tensors_and_holds_a_training_step(tmp_path, monkeypatch):
    tensors = inputs(13, entry="experts")
    tensors["down"] = tensors["down"].mT.contiguous().mT
    # The simulator runs a bundle's sources, so this need not wait for binaries.
    monkeypatch.setattr("moec.backends.cuda.executable.Executable.binaries", lambda self: [])
    moec.export(moec.compile(SMALL, "h100"), tmp_path, 13, min_tokens=13, backward=True, **tensors)
    monkeypatch.setattr(call, "cached_plan", None)
    monkeypatch.setattr("moec.backends.cuda.libcuda.driver_release", lambda: None)
    op = moec.load(tmp_path, simulate=True)
    assert_exact(op, tensors, entry="experts")
    errors = compare_gradients(op, dict(reversed(tensors.items())), "experts")
    assert len(errors) == 4 and max(errors.values()) <= 2 * TOLERANCE[torch.bfloat16]
    with pytest.raises(BundleError, match=r"and this call wants x \(bf16\)$"):
        op.experts(**tensors | {"x": tensors["x"].requires_grad_()}).sum().backward()


def test_a_bundle_carries_packed_weights(tmp_path, monkeypatch):
    home = compiled(tmp_path, "--target", "h100", "--weights", "int4", "--tokens", 1)
    monkeypatch.setattr(call, "cached_plan", None)
    op = moec.load(home, simulate=True)
    tensors = random_inputs(op.definition.graph(), 1, torch.bfloat16)
    assert tensors["down"].dtype == torch.uint8 and "down_scale" in tensors
    assert_exact(op, tensors)


def test_export_takes_a_module_with_one_kind_of_layer(on_cpu, tmp_path):
    layer = moec.MoE(SMALL, dtype=torch.bfloat16)
    moec.export(torch.nn.Sequential(layer, layer), tmp_path, 4, min_tokens=3)
    assert (tmp_path / bundle.INDEX).read_bytes() == (on_cpu / bundle.INDEX).read_bytes()
    with pytest.raises(InputError, match="this model has 2"):
        moec.export(torch.nn.Sequential(layer, moec.MoE(SMALL.replace(top_k=1))), tmp_path)
    with pytest.raises(InputError, match=r"dtype is torch\.float16, and the module computes in torch\.bfloat16"):
        moec.export(layer, tmp_path, dtype=torch.float16)
    with pytest.raises(InputError, match="`residual` goes with an op"):
        moec.export(layer, tmp_path, residual=torch.zeros(3, 64))


def test_a_module_refuses_another_layers_bundle(on_cpu):
    layer = moec.MoE(SMALL.replace(activation="relu(g) * u"), dtype=torch.bfloat16)
    with pytest.raises(InputError, match=r"the bundle has activation='silu.*this layer activation='relu"):
        layer.op = moec.load(on_cpu)
    assert not layer.op.definition.bundle


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda op, t: op(**inputs(5)), "serves at most 4 tokens"),
        (lambda op, t: op(**inputs(3, torch.float32)), "`x` has dtype f32, and it was built for bf16"),
        (lambda op, t: op(**t | {"down": t["down"].mT.contiguous().mT}), r"`down` has strides \(2048, 1, 64\)"),
        (lambda op, t: op(**t | {"router": offset(t["router"])}), "`router` has aligned False"),
        (lambda op, t: op(**t, residual=t["x"]), "built without `residual`"),
        (lambda op, t: op.experts(**inputs(3, entry="experts")), "holds forward, route, and not experts"),
        (lambda op, t: op(**t | {"x": t["x"].requires_grad_()}), "for inference.*no_grad"),
    ],
)
def test_a_call_with_no_kernel_is_refused(on_cpu, no_compiler, make, message):
    with pytest.raises(BundleError, match=message):
        make(moec.load(on_cpu), inputs(3))


def rewrite(home, edit, sign=True):
    content = json.loads((home / bundle.INDEX).read_text())
    signature = content.pop("sha256")
    edit(content)
    (home / bundle.INDEX).write_text(json.dumps({"sha256": bundle._digest(content) if sign else signature, **content}))


def change(path, edit):
    path.write_bytes(edit(path.read_bytes()))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda home: rewrite(home, lambda c: c.update(format=99)), "version 99, and this moec reads 1"),
        (lambda home: rewrite(home, lambda c: c["definition"].__setitem__(1, "z900")), "unknown target 'z900'"),
        (lambda home: rewrite(home, lambda c: c["records"].pop(), sign=False), r"bundle\.json is damaged"),
        (lambda home: rewrite(home, lambda c: c["records"][0].update({"class": "os.system"})), "cannot hold a os"),
        (lambda home: rewrite(home, lambda c: c["records"][0].update(new=1)), "DType has the fields"),
        (lambda home: change(home / bundle.INDEX, lambda data: data[:-99]), r"bundle\.json is damaged"),
        (lambda home: change(home / bundle.INDEX, lambda data: b"[1]"), "not moec's"),
        (lambda home: change(home / bundle.BLOB, lambda data: data[:-1] + b"?"), r"bundle\.bin is damaged"),
        (lambda home: (home / bundle.BLOB).unlink(), r"cannot read bundle\.bin"),
        (lambda home: os.truncate(home / bundle.BLOB, 2**29), "at most"),
        (shutil.rmtree, r"cannot read bundle\.json: No such file"),
    ],
)
def test_a_bad_bundle_is_refused(copy, spoil, message):
    spoil(copy)
    with pytest.raises(BundleError, match=message):
        moec.load(copy)
    assert not loaded._loaded


def test_a_bundle_survives_a_tool_that_changes_line_ends(copy):
    change(copy / bundle.INDEX, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    assert_exact(moec.load(copy), inputs(3))


def test_another_machine_is_refused(on_cpu, on_hopper, mock_cuda, monkeypatch):
    with pytest.raises(TargetError, match="h100 does not run on cpu tensors"):
        moec.load(on_hopper)(**inputs(3))
    mock_cuda.set("version", 11080)
    with pytest.raises(BundleError, match=r"triton 3.* built it with CUDA 1[23], and this machine's driver .* CUDA 11"):
        moec.load(on_hopper)
    monkeypatch.setattr(cpu, "missing_flags", lambda form: ["fma"])
    with pytest.raises(BundleError, match=f"instruction set {instruction_sets.chosen_isa().name}: it lacks fma"):
        moec.load(on_cpu)
    monkeypatch.setattr(cpu.platform, "machine", lambda: "riscv64")
    with pytest.raises(BundleError, match="this machine is riscv64"):
        moec.load(on_cpu)


def test_a_pickled_op_finds_its_own_bundle_or_says_so(copy, on_hopper):
    saved, tensors = pickle.dumps(moec.load(copy)), inputs(3)
    loaded._loaded.clear()
    assert_exact(pickle.loads(saved), tensors)
    loaded._loaded.clear()
    shutil.copytree(on_hopper, copy, dirs_exist_ok=True)
    with pytest.raises(BundleError, match=r"call moec\.load .* holds another bundle now"):
        pickle.loads(saved)(**inputs(2))


SERVER = """
import sys
sys.modules.update(tvm=None, tvm_ffi=None, triton=None)  # importing any of these is an error
import torch, moec

program = torch.export.load("layer.pt2").module()
x, y = torch.load("call.pt")
moec.load("hopper")
moec.load("moved")
assert torch.equal(program(x), y)
"""


def test_a_saved_program_runs_in_a_process_with_no_compiler(copy, on_hopper, tmp_path):
    layer, x = moec.MoE(SMALL, dtype=torch.bfloat16).requires_grad_(False).eval(), inputs(4)["x"]
    layer.op = moec.load(copy)
    program = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("tokens")}])
    torch.export.save(program, tmp_path / "layer.pt2")
    torch.save((x[:3], layer(x[:3])), tmp_path / "call.pt")
    copy.rename(tmp_path / "moved")
    (tmp_path / "hopper").symlink_to(on_hopper)
    paths = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"MOEC_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", SERVER], cwd=tmp_path, env=environment, check=True)
    assert not (tmp_path / "cache").exists()


def test_records_hold_only_the_compilers_own_values():
    for value in ([1], SIMULATED, Path()):
        with pytest.raises(TypeError, match="cannot hold"):
            records.Writer().add(value)


@pytest.mark.parametrize("step", ["write_bytes", "replace"])
def test_a_write_that_fails_loses_nothing_and_can_be_run_again(tmp_path, monkeypatch, step):
    folder.replace_files(tmp_path, {"a": b"1", "b": b"2"})
    (tmp_path / "mine").write_text("mine")
    original = getattr(Path, step)

    def failing(path, *arguments):
        if path.name == "c":
            raise OSError(28, "No space left on device")
        return original(path, *arguments)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(Path, step, failing)
        folder.replace_files(tmp_path, {"a": b"3", "c": b"4"})
    assert folder.current(tmp_path, "a").read_bytes() == (b"1" if step == "write_bytes" else b"3")
    folder.replace_files(tmp_path, {"d": b"5"})
    assert {path.name for path in tmp_path.iterdir()} == {folder.LEDGER, "d", "mine"}


def test_a_write_that_is_killed_at_any_step_leaves_the_old_bundle_or_the_new(on_cpu, on_hopper, tmp_path):
    old, new = ({path.name: path.read_bytes() for path in home.glob("[!.]*")} for home in (on_cpu, on_hopper))
    seen = []
    for steps in itertools.count():
        home = tmp_path / str(steps)
        folder.replace_files(home, old)
        if not (child := os.fork()):
            left = iter(range(steps))
            changes = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
            sys.addaudithook(lambda event, _, left=left: event in changes and next(left, -1) < 0 and os._exit(9))  # noqa: B023
            try:
                folder.replace_files(home, new)
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1]
        seen.append(bundle.load(home).digest)
        folder.replace_files(home, {"other": b""})
        assert [path.name for path in home.glob("[!.]*")] == ["other"]
        if not killed:
            break
    assert list(dict.fromkeys(seen)) == [bundle.load(on_cpu).digest, bundle.load(on_hopper).digest]


BARE_SERVER = """
import sys, pytest, torch, moec

class Broken:
    def find_spec(self, name, *_):
        if name == "tvm":
            raise OSError("libtvm.so: cannot open shared object file")

sys.meta_path.insert(0, Broken())
sys.modules["triton"] = None
spec = moec.LayerSpec(hidden=64, intermediate=32, experts=6, top_k=2)
layer, x = moec.MoE(spec, dtype=torch.bfloat16).eval().requires_grad_(False), torch.randn(9, 64).bfloat16()
with pytest.raises(moec.TargetError, match="needs apache-tvm, which cannot be imported .libtvm.so"):
    layer(x)
with pytest.raises(moec.TargetError, match="needs apache-tvm"):
    moec.warmup(layer, 1)
with pytest.raises(moec.TargetError, match="needs triton"):
    moec.export(moec.compile(spec, "h100"), "unused", 1)
moec.load(sys.argv[1])
with pytest.raises(moec.BundleError, match="serves at most 4 tokens; and building kernels needs apache-tvm"):
    layer(x)
assert torch.equal(layer(x[:1]), layer(x[:4])[:1])  # the kernels for four tokens stand in
"""


def test_a_call_that_needs_a_missing_compiler_says_so(on_cpu, tmp_path):
    environment = os.environ | {"MOEC_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", BARE_SERVER, on_cpu], cwd=tmp_path, env=environment, check=True)
