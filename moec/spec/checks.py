"""Checks on single values, shared by specs and model configs. Each returns the value as a plain Python type."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from moec.errors import SpecError

# Anything from here up rounds to infinity in fp32.
_FP32_OVERFLOW = 2.0**128 - 2.0**103

_brief = reprlib.Repr()
_brief.maxstring = 120


def show(value: object) -> str:
    """A value for a message: on one line, and cut short."""
    if isinstance(value, int) and value.bit_length() > 256:  # repr refuses the largest
        return "a huge integer"
    return " ".join(_brief.repr(value).splitlines())


def suggest(word: str, known: Collection[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    close = difflib.get_close_matches(word[:100].lower(), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"expected one of {', '.join(known)}"


def integer(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise SpecError(f"{name} must be an integer, not {show(value)}")
    if not low <= int(value) <= high:
        raise SpecError(f"{name} must be from {low} to {high}, not {show(value)}")
    return int(value)


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise SpecError(f"{name} must be a number, not {show(value)}")
    # float() would overflow on a huge integer.
    if not abs(value if isinstance(value, int) else float(value)) < _FP32_OVERFLOW:
        raise SpecError(f"{name} must be finite in fp32, not {show(value)}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise SpecError(f"{name} must be true or false, not {show(value)}")
    return value


def string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise SpecError(f"{name} must be a string, not {show(value)}")
    return value


def choice(name: str, value: Any, known: Collection[str]) -> str:
    if string(name, value) not in known:
        raise SpecError(f"unknown {name} {show(value)}: {suggest(value, known)}")
    return value
