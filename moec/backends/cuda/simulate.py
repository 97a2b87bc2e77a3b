"""Runs GPU launches on CPU tensors, and refuses whatever a GPU would leave undefined."""

from __future__ import annotations

import random
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from moec.backends.cuda.launch import IntParam, Launch, PointerParam, Region, TensorMap, TensorMapParam
from moec.backends.cuda.model.memory import EVERYWHERE, Buffer, Extent, Memory, UnwatchedReadError
from moec.backends.cuda.model.tma import ALIGNMENT, Descriptor
from moec.backends.cuda.triton.frontend import LANGUAGE_LOCK
from moec.errors import SimulationError

if TYPE_CHECKING:
    import torch


def simulate(launches: Sequence[Launch], tensors: Sequence[torch.Tensor], seed: int = 0) -> None:
    """Run `launches` in order under Triton's interpreter, with slot i at `tensors[i].data_ptr()`.

    `seed` shuffles each launch's blocks. A `SimulationError` names the kernel, block and parameter at fault.
    """
    shuffler = random.Random(seed)
    in_flight = [EVERYWHERE]  # the launch before ours is unknown
    with LANGUAGE_LOCK:
        from moec.backends.cuda.triton.interpreter import interpreting

        with interpreting():
            for launch in launches:
                if launch.blocks:
                    order = shuffler.sample(range(launch.blocks), launch.blocks)
                    if launch.source.backend == "tvm":
                        in_flight = _run_tvm(launch, tensors, order, in_flight, shuffler.getrandbits(64))
                    else:
                        in_flight = _run(launch, tensors, order, in_flight)


def _run_tvm(
    launch: Launch, tensors: Sequence[torch.Tensor], order: list[int], in_flight: list[Extent], seed: int
) -> list[Extent]:
    from moec.backends.cuda.tvm.simulate import run

    return run(launch, _checked(launch, tensors), order, in_flight, seed)


def _run(launch: Launch, tensors: Sequence[torch.Tensor], order: list[int], in_flight: list[Extent]) -> list[Extent]:
    """Run one launch. Returns what may still be written when the next starts."""
    from moec.backends.cuda.triton.interpreter import builder, load

    source = launch.source
    place = source.name
    watched: set[str] = set()
    try:
        kernel = load(source)
        buffers, arguments = _bind(launch, tensors)
        builder.set_grid_dim(launch.blocks, 1, 1)
        while True:
            memory = builder.memory = Memory(buffers, watched, source.dependent, in_flight)
            try:
                for block in order:
                    place = f"{source.name}, block {block}"
                    builder.set_grid_idx(block, 0, 0)
                    memory.start_block(block)
                    kernel(*arguments)
                break
            except UnwatchedReadError:
                memory.roll_back()
    except Exception as error:
        cause = str(error) if isinstance(error, SimulationError) else repr(error)
        raise SimulationError(f"{place}: {cause}{_line(error, source.name)}") from error
    finally:
        builder.memory = Memory([], set(), False, [])  # lets go of the shadows
    if source.dependent and not memory.any_waited:
        raise SimulationError(f"{source.name}: no block calls gdc_wait, so later launches may overtake earlier ones")
    return memory.still_in_flight()


def _line(error: Exception, kernel: str) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == kernel]
    return f", at line {frames[0].lineno}: {frames[0].line}" if frames else ""


def _bind(launch: Launch, tensors: Sequence[torch.Tensor]) -> tuple[list[Buffer], list[Any]]:
    """The launch's buffers, and the interpreter's value for each parameter."""
    from moec.backends.cuda.triton.interpreter import integer, pointer, tensor_descriptor

    buffers: list[Buffer] = []
    arguments = []
    for param, item in zip(launch.source.params, _checked(launch, tensors), strict=True):
        if isinstance(param, IntParam) or isinstance(item, int):
            arguments.append(integer(item))  # type: ignore[arg-type]
        elif isinstance(item, Buffer):
            arguments.append(pointer(len(buffers), param.dtype))
            buffers.append(item)
        else:
            arguments.append(tensor_descriptor(item, param.dtype))
            buffers.append(item.buffer)
    return buffers, arguments


def _checked(launch: Launch, tensors: Sequence[torch.Tensor]) -> list[int | Buffer | Descriptor]:
    """What each parameter stands for."""
    found: list[int | Buffer | Descriptor] = []
    for param, argument in zip(launch.source.params, launch.args, strict=True):
        match param, argument:
            case IntParam(), int(value) if -(2**31) <= value < 2**31:
                found.append(value)
            case PointerParam() as param, Region() as region:
                found.append(buffer := _buffer(param, region, tensors))
                alignment = ALIGNMENT if param.aligned else param.dtype.size
                if buffer.address % alignment:
                    raise SimulationError(f"{param.name} is not aligned to {alignment} bytes")
            case TensorMapParam() as param, TensorMap() as view:
                found.append(Descriptor(param, view, _buffer(param, view.region, tensors)))
            case _:
                raise SimulationError(f"{argument} does not fit {param}")
    return found


def _buffer(param: PointerParam | TensorMapParam, region: Region, tensors: Sequence[torch.Tensor]) -> Buffer:
    tensor = tensors[region.slot]
    if not tensor.is_cpu:
        raise SimulationError(f"{param.name} is on {tensor.device}, not on the CPU")
    storage = tensor.untyped_storage()
    address = tensor.data_ptr() + region.offset
    if region.size and not 0 <= address - storage.data_ptr() <= storage.nbytes() - region.size:
        raise SimulationError(f"{param.name}'s {region} is outside its tensor's storage of {storage.nbytes()} bytes")
    whole = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    return Buffer(param.name, address, region.size, param.dtype.size, whole)
