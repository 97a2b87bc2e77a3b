"""The plugin that runs vLLM's routed experts on moec's kernels.

vLLM calls `register` in each of its processes, whenever moec is installed beside it. So this module imports nothing
heavy, and does nothing unless `MOEC_VLLM` is set.
"""

from __future__ import annotations

import importlib.metadata
import logging
import os
import re
from collections.abc import Sequence
from functools import cache
from itertools import groupby

from moec.errors import InputError, TargetError

TESTED = ("0.36",)  # vLLM promises nothing for the classes that the plugin builds on
logger = logging.getLogger("vllm.moec")  # which writes where vLLM's own log does


@cache
def register() -> None:
    mode = os.environ.get("MOEC_VLLM", "")
    if mode in ("", "0"):
        return
    if mode not in ("1", "simulate"):
        raise InputError(f"MOEC_VLLM is {mode!r}, and must be 1, simulate or 0")
    release = importlib.metadata.version("vllm")
    untested = f"moec's plugin was tested with vLLM {', '.join(TESTED)}, and this is vLLM {release}"
    if ".".join(release.split(".")[:2]) not in TESTED:
        logger.warning(untested)
    folders = [folder for folder in os.environ.get("MOEC_BUNDLES", "").split(os.pathsep) if folder]
    try:
        from moec.integrations.vllm.plugin import Plugin

        Plugin(mode == "simulate", folders).install()
    except (ImportError, AttributeError) as error:
        raise TargetError(f"{untested}, which lacks something that it needs: {error}") from error


def listed(names: Sequence[str]) -> str:
    """Such as "layers 1-3, 7". A name with no number in it stands whole."""
    found = {name: re.search(r"\.(\d+)\.", name) for name in names}
    numbers = sorted({int(match[1]) for match in found.values() if match})
    # Numbers in a run lie the same distance from their places in the list.
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return "layers " + ", ".join(parts + [name for name, match in found.items() if not match])
