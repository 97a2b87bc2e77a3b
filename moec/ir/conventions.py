"""The attributes that an input gets by default if it has one of the names that specs use.

Only `moec.ir.ops.tensor` reads these. Everything after it goes by the attributes, which any input may have.
"""

from __future__ import annotations

from typing import Any

# A keyword that supplies two inputs at once, the first one's rows first, and the dimension that they share.
STACKED = {
    "gate_up": ("gate", "up", 1),
    "gate_up_bias": ("gate_bias", "up_bias", 1),
    "gate_up_scale": ("gate_scale", "up_scale", 1),
    "shared_gate_up": ("shared_gate_proj", "shared_up", 0),
    "shared_gate_up_scale": ("shared_gate_proj_scale", "shared_up_scale", 0),
}

DEFAULT_ATTRIBUTES: dict[str, dict[str, Any]] = {
    **{
        name: {"stack": keyword, "axis": axis, "half": half}
        for keyword, (*pair, axis) in STACKED.items()
        for half, name in enumerate(pair)
    },
    **{name: {"usual": "f32"} for name in ("selection_bias", "gates")},
}
