"""FlashInfer's MonoMoE, a whole decode step in one kernel."""

from __future__ import annotations

from moec.benchmark.peers.base import Setting, Side, Unsupported


def adapt(setting: Setting) -> Side:
    # With half the bytes to read, it would not be running the same layer.
    raise Unsupported("takes only FP8 weights, which moec does not")
