"""aten's operators that only rearrange a tensor. Nodes know dimensions by identity, so only a value's axes change.

Each rule takes the result's shape, the operand's axes, and the operator's other arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from moec.tracing.nodes import Axis, Dimension, Refusal, size_of

Axes = tuple[Axis, ...]


def _regrouped(shape: Sequence[int], axes: Axes, *_: object) -> Axes:
    left, result = [dim for axis in axes for dim in axis], []
    for size in shape:
        axis: Axis = (left.pop(0),) if size == 1 and left and left[0].size == 1 else ()
        while left and size_of(axis) < size:
            dim = left.pop(0)
            axis += (dim,) if dim.size > 1 else ()
        if size_of(axis) != size:
            raise Refusal("splits a dimension in two, which the graph cannot; `chunk` and slices take parts of one")
        result.append(axis)
    return tuple(result)


def _transposed(shape: Sequence[int], axes: Axes, first: int = 0, second: int = -1) -> Axes:
    swapped = list(axes)
    if axes:
        swapped[first], swapped[second] = axes[second], axes[first]
    return tuple(swapped)


def _unsqueezed(shape: Sequence[int], axes: Axes, dim: int) -> Axes:
    at = dim % len(shape)
    return (*axes[:at], (), *axes[at:])


def expanded(shape: Sequence[int], axes: Axes, *_: object, **__: object) -> Axes:
    """A repeated axis gets a dimension of its own, which no node has."""
    padded = ((),) * (len(shape) - len(axes)) + axes
    pairs = zip(shape, padded, strict=True)
    return tuple(axis if size_of(axis) == size else (Dimension(size, "repeated"),) for size, axis in pairs)


VIEWS: dict[str, Callable[..., Axes]] = {
    **dict.fromkeys(("view", "_unsafe_view", "_reshape_alias", "squeeze", "alias"), _regrouped),
    "t": _transposed,
    "transpose": _transposed,
    "permute": lambda shape, axes, dims: tuple(axes[dim] for dim in dims),
    "unsqueeze": _unsqueezed,
    "expand": expanded,
}
