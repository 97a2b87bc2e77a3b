"""A side as training runs it: its forward pass with autograd recording, and its backward pass alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from moec.benchmark.peers.base import Arguments, Bound


def recording(bound: Bound) -> Bound:
    return replace(bound, run=torch.enable_grad()(bound.run))


def backward(bound: Bound) -> Bound:
    """Every gradient of one forward pass, again at each run, and added to nothing."""
    out = bound.run()
    leaves, seed = _leaves(out), torch.randn_like(out)
    return replace(bound, run=lambda: torch.autograd.grad(out, leaves, seed, retain_graph=True)[0])


def gradients(out: Tensor, seed: Tensor, call: Arguments) -> dict[str, Tensor]:
    """By keyword. A weight that the side holds in a layout of its own is left out."""
    leaves = _leaves(out)
    found = zip(leaves, torch.autograd.grad(out, leaves, seed), strict=True)
    keywords = {(tensor.data_ptr(), tensor.shape): key for key, tensor in call.items()}
    return {key: gradient for leaf, gradient in found if (key := keywords.get((leaf.data_ptr(), leaf.shape)))}


def saved_bytes(run: Callable[[], Tensor], activations: Iterable[Tensor]) -> int:
    """The memory that autograd keeps for `run`'s backward pass. Any leaf but `activations` is a weight, and free."""
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[_storage(tensor)] = plain = tensor.detach()
        return plain

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        out = run()
    weights = set(map(_storage, _leaves(out))) - set(map(_storage, activations))
    return sum(tensor.untyped_storage().nbytes() for at, tensor in kept.items() if at not in weights)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _leaves(out: Tensor) -> list[Tensor]:
    """From autograd's graph, since a side may wrap or repack the tensors that it is given."""
    nodes = [out.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions if node else ():
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return [node.variable for node in nodes if node and hasattr(node, "variable")]
