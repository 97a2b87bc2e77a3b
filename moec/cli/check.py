"""`moec check`: the generated kernels against the float64 reference, on this machine."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import typer

from moec.cli import common
from moec.cli.options import Options, TokenCounts, with_options
from moec.errors import InputError

if TYPE_CHECKING:
    from moec.ir.dtype import DType
    from moec.ir.target import Target
    from moec.runtime.definition import Definition

# None fills its bucket but the first, so that every kind of tile has a ragged end.
_LADDER = (1, 3, 13, 50, 200, 900, 2000, 4000, 8000, 16000, 32000)
_SIMULATED_TOKENS = 8192


@with_options
def check(
    options: Options,
    tokens: TokenCounts = None,
) -> None:
    """Compare the generated kernels with the reference.

    They run on this machine's GPU, or else on its CPU. A GPU target with no GPU is simulated. By default, there is a
    token count for each family of schedules. With --backward, every gradient is compared too.
    """
    (given, model), tokens = options.load(), sorted(set(tokens or ()))
    chosen, simulate = common.where(options.target, options.backend)

    from moec.runtime.check import compare, compare_gradients, random_inputs
    from moec.runtime.compiled import compile
    from moec.runtime.definition import Definition

    device = "cpu" if simulate else chosen.device
    if simulate and max(tokens or [0]) > _SIMULATED_TOKENS:
        raise InputError(f"with no GPU, {chosen.name} is simulated, and that takes at most {_SIMULATED_TOKENS} tokens")
    counts = tokens or _counts(Definition(given), model, chosen, simulate)
    shrunk = None
    if obstacle := common.obstacle(Definition(given), model, max(counts), device, simulate, options.backward):
        given, shrunk = common.shrink(given, obstacle)
        counts = tokens or _counts(Definition(given), model, chosen, simulate)
        if obstacle := common.obstacle(Definition(given), model, max(counts), device, simulate, options.backward):
            raise InputError(f"at {max(counts)} tokens, even a shrunk layer {obstacle}")
    op = compile(given, chosen.name, options.backend, simulate)
    formats = op.definition.formats(chosen)
    if not options.as_json:
        place = "simulated on the CPU" if simulate else f"run on {device}"
        print(f"{options.spec} for {chosen.name}, {place}: {common.precision(model, formats)}")
        if shrunk:
            common.print_wrapped(shrunk)
        print(flush=True)

    calls: list[dict[str, Any]] = []
    for count in counts:
        tensors = random_inputs(op.definition.graph(), count, model.to_torch(), device)
        found = compare(op, tensors)
        family = _family(op.definition, model, chosen, count)
        call, passed = {"tokens": count, "family": family, **asdict(found)}, found.passed
        if options.backward:
            errors, allowed = compare_gradients(op, tensors), 2 * found.tolerance
            call |= {"gradients": errors, "gradient_tolerance": allowed}
            passed = passed and all(error <= allowed for error in errors.values())
        calls.append(call | {"passed": passed})
    failed = [str(call["tokens"]) for call in calls if not call["passed"]]
    if options.as_json:
        run = {
            "spec": options.spec,
            "target": chosen.name,
            "dtype": model.name,
            "simulated": simulate,
            "shrunk": shrunk,
        }
        common.print_json(run | {"formats": formats, "calls": calls, "passed": not failed})
    else:
        _show(calls)
    if failed:
        typer.echo(f"moec: the kernels do not match the reference at {', '.join(failed)} tokens", err=True)
        raise typer.Exit(1)


def _show(calls: list[dict[str, Any]]) -> None:
    first = calls[0]
    columns = [key for key in first if not key.endswith("tolerance")]
    common.print_table([key.replace("_", " ") for key in columns], ([call[key] for key in columns] for call in calls))
    allowed = "{tolerance:.3g} overall, {token_tolerance:.3g} for the worst token".format_map(first)
    if "gradients" in first:
        allowed += ", {gradient_tolerance:.3g} for a gradient".format_map(first)
    print(f"\nRelative error allowed: {allowed}.")


def _family(definition: Definition, dtype: DType, target: Target, tokens: int) -> str:
    from moec.scheduling.buckets import bucket

    return definition.best_schedule(dtype, target, bucket(tokens))[0].family


def _counts(definition: Definition, dtype: DType, target: Target, simulate: bool) -> list[int]:
    """The first few counts, and then the least that reaches each further family."""
    reached: dict[str, int] = {}
    for tokens in _LADDER:
        if not simulate or tokens <= _SIMULATED_TOKENS:
            reached.setdefault(_family(definition, dtype, target, tokens), tokens)
    return sorted({*_LADDER[:3], *reached.values()})
