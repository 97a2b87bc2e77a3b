"""An experts module's activation as an expression, read from the torch operations that its own code runs."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moec import torch_private
from moec.errors import SpecError
from moec.integrations.transformers import internals


def _clamp(x: str, min: str | None = None, max: str | None = None) -> str:
    # An infinite bound is how some models switch the clamp off.
    bounds = [
        f"{name}={bound}"
        for name, bound, off in (("min", min, -math.inf), ("max", max, math.inf))
        if bound not in (None, str(off))
    ]
    return f"clamp({x}, {', '.join(bounds)})" if bounds else x


def _scaled(x: str, factor: str) -> str:
    return x if factor == "1.0" else f"({factor} * {x})"


# aten's operations, with its names for the arguments, in the language of `LayerSpec.activation`.
_SPELLINGS: dict[str, Callable[..., str]] = {
    **{
        name: f"{name}({{}})".format
        for name in ("exp", "log", "log1p", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "abs", "relu", "silu")
    },
    **{
        name: f"({{}} {sign} {{}})".format
        for name, sign in dict(mul="*", pow="**", lt="<", le="<=", gt=">", ge=">=", eq="==", ne="!=").items()
    },
    **dict.fromkeys(("_to_copy", "clone", "detach", "alias"), lambda x, **_: x),
    "neg": "(-{})".format,
    "reciprocal": "(1.0 / {})".format,
    "minimum": "min({}, {})".format,
    "maximum": "max({}, {})".format,
    "where": "where({}, {}, {})".format,
    "scalar_tensor": lambda value, **_: value,
    "add": lambda a, b, alpha="1.0": f"({a} + {_scaled(b, alpha)})",
    "sub": lambda a, b, alpha="1.0": f"({a} - {_scaled(b, alpha)})",
    "rsub": lambda a, b, alpha="1.0": f"({b} - {_scaled(a, alpha)})",
    "div": "({} / {})".format,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "hardtanh": lambda x, min_val="-1.0", max_val="1.0": _clamp(x, min_val, max_val),
    "gelu": lambda x, approximate="none": f"gelu({x})" if approximate == "none" else f"gelu_tanh({x})",
    "leaky_relu": lambda x, negative_slope="0.01": f"where({x} > 0.0, {x}, {negative_slope} * {x})",
    "softplus": lambda x, beta="1.0", threshold=None: f"(softplus({_scaled(x, beta)}) / {beta})",
    "mish": lambda x: f"({x} * tanh(softplus({x})))",
    "hardswish": lambda x: f"({x} * clamp({x} + 3.0, 0.0, 6.0) / 6.0)",
}


class _Tracer(torch_private.DispatchMode):
    """Spells each result. `g` and `u` are known by their values, so the code may split them as it likes."""

    def __init__(self, variables: dict[str, Tensor]) -> None:
        super().__init__()
        self.variables = variables
        self.spelled: dict[Tensor, str] = {}

    def spell(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return str(float(value)) if isinstance(value, int | float) else value
        if value in self.spelled:
            return self.spelled[value]
        for name, known in self.variables.items():
            if value.shape == known.shape and torch.equal(value.float(), known):
                return name
        raise SpecError("its activation is not a function of one `g` and one `u` alone")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        if (func.is_view or name == "_to_copy") and args[0] not in self.spelled:
            return func(*args, **kwargs)
        if name not in _SPELLINGS:
            raise SpecError(f"its activation uses torch's `{name}`, which expressions lack")
        text = _SPELLINGS[name](*map(self.spell, args), **{key: self.spell(it) for key, it in kwargs.items()})
        result = func(*args, **kwargs)
        self.spelled[result] = text
        return result


def trace(experts: nn.Module, gated: bool, interleaved: bool) -> str:
    g, u = torch.arange(1, 9, dtype=torch.float32).view(2, 1, 4)
    both = torch.stack((g, u), -1).flatten(1) if interleaved else torch.cat((g, u), -1)
    function: Any = getattr(experts, internals.GATE) if gated else experts.act_fn
    argument = both if gated else u.clone()
    with _Tracer({"g": g, "u": u} if gated else {"u": u}) as tracer:
        result = function(argument)
    # This drops the brackets that are not needed.
    return ast.unparse(ast.parse(tracer.spell(result)))
