"""What a layer computes: `LayerSpec`, its expressions, and the published models that it can be read from."""

from moec.spec.layer import LayerSpec
from moec.spec.presets import PRESETS

__all__ = ["PRESETS", "LayerSpec"]
