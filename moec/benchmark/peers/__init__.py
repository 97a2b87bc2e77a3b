"""The implementations that moec is timed beside. Each is optional: its adapter imports it only when it is to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from moec.benchmark.peers import liger, monomoe, sonicmoe, transformers, triton_kernels, vllm
from moec.benchmark.peers.base import Setting, Side
from moec.errors import InputError
from moec.spec import LayerSpec


@dataclass(frozen=True)
class Peer:
    name: str
    scope: str  # "layer" or "experts"
    package: str  # whose version a result records
    adapt: Callable[[Setting], Side]
    default: bool = True  # False where a first call takes a minute
    trains: bool = True
    # The packed weights that it takes as they are, by keyword. It gets the others dequantised.
    keeps: Callable[[LayerSpec], Sequence[str]] = lambda _: ()


PEERS = (
    *(
        Peer(f"transformers-{kind}", "layer", "transformers", partial(transformers.adapt, implementation=kind))
        for kind in ("eager", "grouped_mm", "batched_mm")
    ),
    Peer("transformers-compiled", "layer", "transformers", transformers.adapt_compiled, default=False),
    Peer("vllm", "layer", "vllm", vllm.adapt_layer, trains=False, keeps=vllm.keeps),
    Peer("triton_kernels", "layer", "triton_kernels", triton_kernels.adapt, trains=False, keeps=triton_kernels.keeps),
    Peer("sonicmoe", "layer", "sonic-moe", sonicmoe.adapt, default=False),
    Peer("monomoe", "layer", "flashinfer-python", monomoe.adapt, trains=False, keeps=monomoe.keeps),
    Peer("vllm-experts", "experts", "vllm", vllm.adapt_experts, trains=False, keeps=vllm.keeps),
    Peer("liger", "experts", "liger-kernel", liger.adapt),
)


def select(names: Sequence[str]) -> list[Peer]:
    """Peers by name, alone or with commas between. `transformers` is its three uncompiled forms."""
    known = {peer.name: [peer] for peer in PEERS} | {
        "transformers": [peer for peer in PEERS if peer.package == "transformers" and peer.default],
        "default": [peer for peer in PEERS if peer.default],
        "all": list(PEERS),
        "none": [],
    }
    wanted = [name.strip() for text in names or ["default"] for name in text.split(",")]
    for name in wanted:
        if name not in known:
            raise InputError(f"unknown peer {name!r}; the choices are {', '.join(known)}")
    return [peer for peer in PEERS if any(peer in known[name] for name in wanted)]
