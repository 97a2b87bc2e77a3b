"""`moec presets`."""

from __future__ import annotations

from moec.cli import common
from moec.cli.options import Json


def presets(as_json: Json = False) -> None:
    """List the published models that SPEC may name."""
    from moec.spec import LayerSpec
    from moec.spec.presets import PRESETS

    specs = {name: LayerSpec.load(name) for name in sorted(PRESETS)}
    if as_json:
        common.print_json({"presets": {name: spec.to_dict() for name, spec in specs.items()}})
        return
    rows = []
    for name, spec in specs.items():
        sizes = spec.hidden, spec.intermediate, spec.experts, spec.top_k, spec.shared or None, spec.latent or None
        rows.append([name, *sizes, spec.score, "bf16" if spec.weights == "model" else spec.weights])
    common.print_table(["preset", "hidden", "width", "experts", "top-k", "shared", "latent", "score", "weights"], rows)
