"""The token counts that share kernels."""

from __future__ import annotations

from moec.ir.schedule import power_of_two

MAX_TOKENS = 65536  # a longer call runs in slices, which bounds its scratch


def bucket(tokens: int, stretch: int = 1) -> int:
    """Token counts share kernels up to the next power of two."""
    return min(power_of_two(tokens), MAX_TOKENS * stretch)
