"""The errors that moec raises on purpose. The command line prints each as one line."""

import math


class MoecError(Exception):
    """Base of every error below."""


class SpecError(MoecError, ValueError):
    """A spec, config or expression that is malformed, or whose meaning moec does not know."""


class IRError(MoecError, ValueError):
    """A program that breaks a rule of its IR level."""


class InputError(MoecError, ValueError):
    """Arguments that do not fit the op or the command."""


class CheckpointError(MoecError, ValueError):
    """A checkpoint that is incomplete, damaged, or at odds with its config."""


class TargetError(MoecError, RuntimeError):
    """A device, toolchain or schedule that cannot build or run the kernels."""


class BundleError(MoecError, RuntimeError):
    """A bundle that is damaged, is for another machine or release, or has no kernel for a call."""


class ExchangeError(MoecError, RuntimeError):
    """A collective that failed or timed out, as when another rank has died."""


class SimulationError(MoecError, RuntimeError):
    """A simulated kernel did something that would be undefined on a GPU."""


def check_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise InputError(f"{name} must be a finite number that is not negative, not {value!r}")
