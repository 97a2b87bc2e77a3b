"""The attributes that an input gets by default if it has one of the names that specs use.

Only `moec.ir.ops.tensor` reads these. Everything after it goes by the attributes, which any input may have.
"""

from __future__ import annotations

from typing import Any

from moec.ir.formats import SUFFIXES

# A keyword that supplies two inputs at once, the first one's rows first, and the dimension that they share.
STACKED = {
    "gate_up_lora_b": ("gate_lora_b", "up_lora_b", 1),
    "gate_up_bias": ("gate_bias", "up_bias", 1),
    **{f"gate_up{end}": (f"gate{end}", f"up{end}", 1) for end in ("", *SUFFIXES)},
    **{f"shared_gate_up{end}": (f"shared_gate_proj{end}", f"shared_up{end}", 0) for end in ("", *SUFFIXES)},
}

DEFAULT_ATTRIBUTES: dict[str, dict[str, Any]] = {
    **{
        name: {"stack": keyword, "axis": axis, "half": half}
        for keyword, (*pair, axis) in STACKED.items()
        for half, name in enumerate(pair)
    },
    **{name: {"usual": "f32"} for name in ("selection_bias", "gates")},
}
