"""Real processes for the tests of expert parallelism. They outlive a test, and so keep their imports and kernels."""

import math
import multiprocessing
import os
import signal
import tempfile
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import moec
from moec.ir.graph import Graph, TopK
from moec.ir.interpret import interpret
from moec.runtime import layout
from moec.runtime.check import distance, graph_inputs, misrouted, random_inputs, tolerances
from tests.support.machines import SIMULATED

_PRELOAD = [
    *("pytest", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"),
    *("moec.parallel.layer", "moec.ir.parse", "moec.backends.cuda.simulate"),
]
_TIMEOUT = 600  # a rank may be building kernels on a busy machine
_GRACE = 15


class Ranks:
    def __init__(self):
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(_PRELOAD)
        self.workers, self.ids = {}, {}

    def outcomes(self, size, function, *arguments, timeout=_TIMEOUT):
        """Call the function in each process of a new gloo world. Gives each one's result or exception."""
        with tempfile.TemporaryDirectory() as folder:
            futures = []
            for rank in range(size):
                if rank not in self.workers:
                    self.workers[rank] = ProcessPoolExecutor(1, self.context)
                    self.ids[rank] = self.workers[rank].submit(os.getpid).result()
                futures.append(self.workers[rank].submit(_join, folder, rank, size, timeout, function, arguments))
            wait(futures, return_when=FIRST_EXCEPTION)
            # A rank that has failed leaves the others waiting for it.
            for future in wait(futures, _GRACE).not_done:
                os.kill(self.ids[futures.index(future)], signal.SIGKILL)
            wait(futures)
        for rank, future in enumerate(futures):
            if isinstance(future.exception(), BrokenProcessPool):
                self.workers.pop(rank).shutdown()
        return [future.exception() or future.result() for future in futures]

    def run(self, size, function, *arguments):
        """Each rank's result. A rank that fails takes the others with it, so its own error goes first."""
        outcomes = self.outcomes(size, function, *arguments)
        if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            raise min(errors, key=lambda error: isinstance(error, BrokenProcessPool) or "gloo" in str(error).lower())
        return outcomes

    def close(self):
        for worker in self.workers.values():
            worker.shutdown()


def _join(folder, rank, size, timeout, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # so that `torch.empty` gives NaN
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=timeout), world_size=size, rank=rank)
    try:
        result = function(*arguments)
        dist.barrier()
        return result
    finally:
        dist.destroy_process_group()


def rank_and_size():
    return dist.get_rank(), dist.get_world_size()


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor.itemsize > 1:
        return tensor.full_tensor()
    raw = tensor.to_local().view(torch.uint8)  # gloo has no float8
    raw = DTensor.from_local(raw, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())
    return raw.full_tensor().view(tensor.dtype)


def whole_state(module):
    return {name: whole(tensor).clone() for name, tensor in module.state_dict().items()}


def sharded(spec, dtype=torch.bfloat16, machine=SIMULATED, kind=moec.MoE, **options):
    options = {"expert_parallel": dist.group.WORLD, **options}
    return kind(spec, dtype=dtype, target=machine.target, simulate=machine.simulate, **options)


def assert_matches_one_process(layer, counts, given=(), backward=True, call=None):
    """Rank r passes `counts[r]` tokens. Holds the output and every gradient to the float64 reference on all tokens."""
    rank, size = rank_and_size()
    weights = whole_state(layer)
    graph = layer.op.definition.graph("forward_with_ids", [*given, *weights], fp8=layer.op.target.fp8)
    dtype, own = weights["router"].dtype, slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    names = [name for name in layout.keywords(graph) if name not in weights]
    tokens = random_inputs(graph, sum(counts), dtype, keywords=names)
    seed = torch.randn(tokens["x"].shape, generator=torch.Generator().manual_seed(1)).to(dtype)

    inputs = {
        name: one[own].clone().requires_grad_(backward and one.is_floating_point()) for name, one in tokens.items()
    }
    layer.zero_grad()
    seating, found = layer.op.seating, [None] * size
    with torch.set_grad_enabled(backward), mock.patch.object(seating, "seats", wraps=seating.seats) as seats:
        y = (call or layer)(**inputs)
    dist.all_gather_object(found, seats.call_args.args[0])
    ids = torch.cat(found)

    learned = {name for name, one in layer.named_parameters() if one.requires_grad} | set(tokens)
    wide = {
        name: one.double().requires_grad_() if name in learned and one.is_floating_point() else one
        for name, one in (weights | tokens).items()
        if layout.supplied(graph, name)
    }
    choice = graph.results["chosen"]
    ranked = isinstance(choice, TopK)
    wanted = Graph({"y": graph.results["y"], "keys": choice.operands[0] if ranked else choice})
    expected, keys = interpret(wanted, graph_inputs(graph, wide), ids=ids).values()
    assert not misrouted(choice, keys.detach(), ids) if ranked else torch.equal(keys, ids)
    overall, each = tolerances(graph, dtype)
    _assert_within(y, expected[own], "y", overall, each)
    if backward:
        y.backward(seed[own])
        expected.backward(seed.double())
        for name, one in wide.items():
            if one.requires_grad and name in tokens:
                _assert_within(
                    inputs[name].grad, one.grad[own], name, 2 * overall, 2 * each if name == "x" else math.inf
                )
            elif one.requires_grad:
                _assert_within(whole(getattr(layer, name).grad), one.grad / size, name, 2 * overall)
    return ids


def _assert_within(found, expected, name, tolerance, token_tolerance=math.inf):
    assert found.shape == expected.shape, name
    if len(found):
        overall, worst = distance(found, expected)
        assert overall <= tolerance and worst <= token_tolerance, (name, overall, worst)
