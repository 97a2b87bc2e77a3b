"""A TMA load faults if its view starts outside mapped memory, even where all that it reads lies within."""

from dataclasses import replace

import pytest
import torch

import moec
from bench.hazards import load_bases
from moec.backends.cuda.launch import Launch, TensorMap
from moec.backends.cuda.launcher import Launcher
from moec.backends.cuda.program import GpuProgram
from moec.backends.cuda.simulate import simulate
from moec.backends.cuda.tma import as_box
from moec.errors import SimulationError, TargetError
from moec.ir.dtype import BF16, I32
from moec.ir.expr import Var
from moec.ir.kernel import Load, dense
from moec.ir.target import load_target
from moec.ir.tile import InRange, Lane
from moec.runtime.definition import Definition
from moec.runtime.entry import full_backward
from moec.runtime.layout import usual_layouts
from tests.support.mock_cuda import mock_cuda_fixture  # noqa: F401

SPEC = moec.LayerSpec(128, 128, 4, 2)


def executable(entry, tokens, backend="auto"):
    definition = Definition(SPEC, backend=backend)
    if entry != "forward":
        entry = full_backward(definition.graph(entry), BF16).replace("forward", entry)
    return definition.plan(entry, usual_layouts(definition.graph(entry), BF16), load_target("h100"), tokens).executable


def with_views_moved(launch, slot, rows):
    """Its views of one of the call's tensors start earlier."""
    views = (isinstance(one, TensorMap) and one.region.slot == slot for one in launch.args)
    moved = (
        replace(one, start=one.start - rows * one.strides[-2]) if view else one
        for one, view in zip(launch.args, views, strict=True)
    )
    return Launch(launch.source, launch.blocks, tuple(moved))


@pytest.mark.parametrize("entry", ["experts", "grouped"])
def test_a_weight_gradients_ragged_views_start_within_the_scratch(entry):
    launches, _ = executable(entry, 16).launches(16)
    assert any(isinstance(view, TensorMap) and view.start < 0 for launch in launches for view in launch.args)
    assert min(base for launch in launches for _, base in load_bases(launch)) >= 0


def test_a_ragged_load_from_a_callers_tensor_is_no_box():
    row, column = Lane("row", I32, 64, 0), Lane("column", I32, 64, 1)
    at = Var("first", I32) + row

    def ragged(kind):
        buffer = replace(dense("rows", BF16, 4096, 64), kind=kind)
        return as_box(Load(buffer, (InRange((at, Var("end", I32))), at, column)), row)

    assert ragged("scratch").window.start < 0 and ragged("input") is None


@pytest.mark.parametrize("backend", ["triton", "tvm"])
def test_both_simulators_refuse_a_base_outside_the_storage(backend):
    built = executable("forward", 64, backend)
    launches, scratch = built.launches(64)
    places, _ = built.buffers.place(64)
    tensors = [torch.zeros(places[one].size, dtype=torch.uint8) for one in built.buffers.given]
    slot = [one.name for one in built.buffers.given].index("down")
    moved = [with_views_moved(launch, slot, 8) for launch in launches]
    with pytest.raises(SimulationError, match="a load's base to lie within its storage"):
        simulate(moved, [*tensors, torch.zeros(scratch, dtype=torch.uint8)])


def test_the_mock_driver_refuses_one_too(mock_cuda, monkeypatch):
    built = executable("grouped", 16)
    pointers = [0x7F00_0000_0000 + (slot << 32) for slot in range(len(built.buffers.given) + 1)]

    def launch():
        launches, _ = built.launches(16)
        mock_cuda.allocate([(pointer, 1 << 30) for pointer in pointers], launches)
        Launcher(launches, built.binaries(), 0)(pointers, 0)

    launch()
    regions = GpuProgram._regions

    def without_margin(self, tokens):
        found, size = regions(self, tokens)
        margin = min(region.offset for buffer, region in found.items() if buffer.kind == "scratch")
        scratch = {one: replace(at, offset=at.offset - margin) for one, at in found.items() if one.kind == "scratch"}
        return found | scratch, size

    monkeypatch.setattr(GpuProgram, "_regions", without_margin)
    with pytest.raises(TargetError, match=r"launching moec_\w+ failed with CUDA error 700"):
        launch()
