"""Real processes for the tests of expert parallelism. They outlive a test, and so keep their imports and kernels."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from datetime import timedelta

import torch
import torch.distributed as dist

_PRELOAD = ["pytest", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "moec.parallel.layer"]
_TIMEOUT = 600  # a rank may be building kernels on a busy machine


class Ranks:
    def __init__(self):
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(_PRELOAD)
        self.workers = {}

    def outcomes(self, size, function, *arguments, timeout=_TIMEOUT):
        """Call the function in each process of a new gloo world. Gives each one's result or exception."""
        with tempfile.TemporaryDirectory() as folder:
            futures = []
            for rank in range(size):
                if rank not in self.workers:
                    self.workers[rank] = ProcessPoolExecutor(1, self.context)
                futures.append(self.workers[rank].submit(_join, folder, rank, size, timeout, function, arguments))
            wait(futures)
        for rank, future in enumerate(futures):
            if isinstance(future.exception(), BrokenProcessPool):
                self.workers.pop(rank).shutdown()
        return [future.exception() or future.result() for future in futures]

    def run(self, size, function, *arguments):
        """Each rank's result. A rank that fails takes the others with it, so its own error goes first."""
        outcomes = self.outcomes(size, function, *arguments)
        if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            raise min(errors, key=lambda error: "gloo" in str(error).lower())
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
