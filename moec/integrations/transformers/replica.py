"""Checking that a module computes what a spec says, on a narrow replica of it.

The replica runs the module's own code, with its own constants and number of experts, on small random weights. So the
check costs the same for any model, and does not care where the real weights are, or whether they are loaded.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from moec.errors import MoecError, SpecError
from moec.frontend.from_spec import build
from moec.integrations.transformers import internals
from moec.integrations.transformers.classes import own_class
from moec.integrations.transformers.weights import Weights
from moec.integrations.transformers.zero import outline
from moec.ir.graph import Graph
from moec.ir.interpret import interpret
from moec.runtime.check import graph_inputs, random_inputs
from moec.spec import LayerSpec

HIDDEN, WIDTH, _TOKENS = 16, 8, 64
_DECADES = 5  # pre-activations run from about 1 to 10⁵, past any clamp
_TOLERANCE = 1e-4
_OUTLIERS = 2  # tokens that fp32 rounding may send to another expert
_HIDDEN_NAMES = ("hidden_dim", "hidden_size", "input_size", "in_features")
_ROUTERS = ("gate", "router")
_LEFT_BEHIND = {*vars(nn.Module()), *internals.WRAPPING}

Resize = Callable[[int], int]  # from a size in the module to that in its replica
ROWS, INPUT, TOKEN_IDS = "<rows>", "<input>", "<token ids>"


@dataclass(frozen=True)
class Behaviour:
    flat: bool  # a batch of sequences comes back as rows
    paired: bool  # the output is the first of two results
    noisy: bool  # training mode changes the output
    config_keys: frozenset[str]  # what the code read from a config as it ran
    router: str  # the child's name, or ""
    # What the block passes it: ROWS, INPUT, TOKEN_IDS or the name of a tensor of its own. None if it is anything else.
    router_arguments: tuple[str, ...] | None


class _NotedConfig:
    """Stands for a config that selects the eager experts, and notes what is read from it."""

    def __init__(self, config: Any, keys: set[str]) -> None:
        self._config, self._keys = copy.copy(config), keys
        internals.select_eager(self._config)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            self._keys.add(name)
        return getattr(self._config, name)


@contextmanager
def probing() -> Iterator[None]:
    """Plain fp32 on the CPU, whatever the caller has set, leaving the caller's random numbers as they were."""
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        try:
            yield
        except MoecError:
            raise
        except Exception as error:  # the code is the model's, and may raise anything
            raise SpecError(f"its code fails on a small replica, with {error!r}") from error


def replicate(module: nn.Module, config_keys: set[str], resize: Resize = lambda _: HIDDEN) -> nn.Module:
    """The module's code and settings, with no hooks, and with its tensors left out."""
    replica = object.__new__(own_class(module))
    nn.Module.__init__(replica)
    values = {name: value for name, value in vars(module).items() if name not in _LEFT_BEHIND}
    values |= {name: resize(values[name]) for name in _HIDDEN_NAMES if name in values}
    if "config" in values:
        values["config"] = _NotedConfig(values["config"], config_keys)
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        # Only tensors with no elements stay, as in a shared expert of no width.
        sizes = [1] if tensor is None else [size and resize(size) for size in outline(tensor).shape]
        values[name] = torch.zeros(sizes, dtype=torch.float32) if 0 in sizes else None
    vars(replica).update(values)
    for name, child in module._modules.items():
        replica.add_module(name, None if child is None else replicate(child, config_keys, resize))
    return replica.eval()


def place(replica: nn.Module, path: str, tensor: Tensor) -> None:
    owner, _, name = path.rpartition(".")
    setattr(replica.get_submodule(owner), name, tensor)


def check(module: nn.Module, spec: LayerSpec, entry: str, weights: Weights) -> Behaviour:
    """Raise unless the module computes this entry point of the spec."""
    widths = dict(intermediate=WIDTH, shared=min(spec.shared, WIDTH), latent=spec.latent and HIDDEN)
    graph = build(spec.replace(hidden=HIDDEN, **widths), entry)
    bias = weights.paths.get("selection_bias")
    shapes = {"selection_bias": outline(attrgetter(bias)(module)).shape} if bias else {}
    return compare(module, graph, weights, shapes)


def compare(
    module: nn.Module,
    graph: Graph,
    weights: Weights,
    shapes: Mapping[str, Sequence[int]],
    resize: Resize = lambda _: HIDDEN,
) -> Behaviour:
    """Raise unless the replica computes the graph. `shapes` has the replica's, where a keyword's own may differ."""
    assert graph.sort is not None
    with probing():
        given, ones = _inputs(graph, weights), torch.ones(graph.sort.experts)
        keys: set[str] = set()
        replica = replicate(module, keys, resize)
        paths, weights = weights.paths, weights.plain()
        for keyword, path in paths.items():
            # transformers' FP8 module indexes its scales even where its weights are plain.
            tensor = given.pop(keyword) if keyword in weights.paths else ones
            turned = weights.transposed and keyword in ("gate_up", "up", "down")
            place(replica, path, tensor.mT if turned else tensor.view(shapes.get(keyword, tensor.shape)))
        for path in dict(module.named_parameters()):
            if path.endswith("activation_scale"):
                place(replica, path, ones)

        expected = interpret(graph, graph_inputs(graph, given | weights.read(replica)))["y"]
        router, calls = _listen_to_router(replica)
        y, paired = _call(replica, given)
        errors = (y.reshape(expected.shape) - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
        wrong = int((~(errors <= _TOLERANCE)).sum())
        if wrong > _OUTLIERS:
            raise SpecError(f"its own code disagrees with moec's reading of it, on {wrong} of {_TOKENS} test tokens")
        arguments = _described(calls, replica, given)
        noisy = not torch.equal(y, _call(replica.train(), given)[0])
        return Behaviour(y.dim() == 2, paired, noisy, frozenset(keys), router, arguments)


def _inputs(graph: Graph, weights: Weights) -> dict[str, Tensor]:
    given = random_inputs(graph, _TOKENS, torch.float32)
    # Half of the features grow from token to token. Routers do not read those, lest their scores saturate and tie.
    # A traced router cannot be kept from them, and the experts behind it have had a check of their own.
    if given.keys() & {"router", "ids"}:
        half = given["x"].shape[1] // 2
        given["x"][:, half:] *= torch.logspace(0, _DECADES, _TOKENS, dtype=torch.float32)[:, None]
        for keyword in given.keys() & {"router", "shared_gate"}:
            given[keyword][:, half:] = 0
    if "shared_gate_proj" in weights.paths:
        given["shared_gate_proj"], given["shared_up"] = given.pop("shared_gate_up").chunk(2)
    return given


def _call(replica: nn.Module, given: dict[str, Tensor]) -> tuple[Tensor, bool]:
    x = given["x"].clone()  # jitter works in place
    result: Any
    if "ids" in given:
        result = replica(x, given["ids"], given["gates"])
    else:
        result = replica(x[None], given["token_ids"][None]) if "token_ids" in given else replica(x[None])
    y, _ = result if isinstance(result, tuple) else (result, None)
    return y, y is not result


def _listen_to_router(replica: nn.Module) -> tuple[str, list[tuple[Any, Any]]]:
    """The router's name, and a list that will get the arguments and keywords of each call to it."""
    name, calls = next((name for name in _ROUTERS if replica._modules.get(name) is not None), ""), []
    if name:
        replica.get_submodule(name).register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    return name, calls


def _described(calls: list[tuple[Any, Any]], replica: nn.Module, given: dict[str, Tensor]) -> tuple[str, ...] | None:
    if len(calls) != 1 or calls[0][1]:
        return None
    known = {name: it for name, it in vars(replica).items() if isinstance(it, Tensor)}
    known |= {ROWS: given["x"], INPUT: given["x"][None]}
    if "token_ids" in given:
        known[TOKEN_IDS] = given["token_ids"][None]
    names = [
        next((name for name, it in known.items() if isinstance(argument, Tensor) and torch.equal(argument, it)), "")
        for argument in calls[0][0]
    ]
    return tuple(names) if all(names) else None
