"""`moec compile`: lower a layer, build its kernels, and report on each."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moec.cli import common, kernel_report, serving
from moec.cli.options import Options, TokenCounts, with_options
from moec.errors import InputError

if TYPE_CHECKING:
    from moec.backends.base import KernelReport
    from moec.ir.target import Target
    from moec.runtime.definition import Definition, Plan

_SHOWN_LEVELS = {"simplify": "graph", "pack_launches": "kernel"}
_USUAL_TOKENS = 4096


@with_options
def compile(
    options: Options,
    tokens: TokenCounts = None,
    out: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Write a bundle, and each launch's source and binary.")
    ] = None,
    min_tokens: Annotated[
        int, typer.Option("--min-tokens", metavar="N", min=1, help="The bundle serves from here to the most --tokens.")
    ] = 1,
    entries: Annotated[
        list[str] | None,
        typer.Option("--entry", metavar="NAME", help="A further entry point for the bundle; may be repeated."),
    ] = None,
    vocabulary: Annotated[
        int | None,
        typer.Option("--vocabulary", metavar="N", min=1, max=2**24, help="Rows of a hash-routed layer's table."),
    ] = None,
    shard: serving.Shard = 1,
    vllm: serving.Vllm = False,
    expert_parallel: serving.ExpertParallel = False,
    print_ir: Annotated[bool, typer.Option("--print-ir", help="Also print the three levels of IR.")] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also count each kernel's blocks, registers and instructions.")
    ] = False,
) -> None:
    """Lower a layer, build its kernels and report on each.

    This needs no GPU. The default target is this machine's GPU, or else h100, and the default call has 4096
    tokens. Of several token counts, the largest is the one whose sources --out writes and whose IR is printed.
    """
    from moec.bundles.folder import prepare, replace_files
    from moec.ir.target import load_target
    from moec.ir.text import to_text
    from moec.runtime import summary
    from moec.runtime.definition import Definition
    from moec.runtime.entry import full_backward
    from moec.runtime.layout import usual_layouts
    from moec.scheduling.buckets import bucket

    if vllm and (options.backward or entries):
        raise InputError("--vllm chooses the entry points, so it takes neither --backward nor --entry")
    given, model = options.load()
    given, held = serving.rank_layer(given, shard, vllm, expert_parallel)
    definition = Definition(given, backend=options.backend)
    vocabulary = vocabulary or getattr(definition.layer, "vocabulary", None) or 2**17
    chosen = (
        (common.local_gpu() or load_target(common.DEFAULT_GPU))
        if options.target == "auto"
        else load_target(options.target)
    )
    if chosen.device == "cpu":
        chosen = common.where(chosen.name, options.backend)[0]  # this very CPU, whose tuned schedules count
    if out is not None:
        out = out.expanduser()
        prepare(out)
    elif entries or min_tokens > 1:
        raise InputError("--entry and --min-tokens describe a bundle, so they need --out")
    levels: dict[str, Any] = {}

    def observe(name: str, ir: Any) -> None:
        if name not in ("lower", "split_k"):
            levels[_SHOWN_LEVELS.get(name, "tile")] = ir

    entry = full_backward(definition.graph(), model) if options.backward else "forward"
    layouts = usual_layouts(definition.graph(entry), model, vocabulary)
    if vllm:
        calls, entry, layouts = serving.plugin_calls(definition, model, chosen, held)
    weight_bytes = summary.weight_bytes(layouts if vllm else usual_layouts(definition.graph(), model, vocabulary))
    reported = []
    for count in sorted(set(tokens or [_USUAL_TOKENS])):
        plan = definition.plan(entry, layouts, chosen, bucket(count), observe=observe)
        reports = plan.executable.report(min(count, bucket(count)))
        reported.append(_call(plan, reports, chosen, count, options.backward))
    result: dict[str, Any] = {
        "spec": options.spec,
        "target": chosen.name,
        "backend": chosen.backend if options.backend == "auto" else options.backend,
        "dtype": model.name,
        "formats": definition.formats(chosen),
        "backward": options.backward,
        "layer": _understood(definition),
        "weight_bytes": weight_bytes,
        **reported[-1],
        "calls": reported,
    }
    if out is not None:
        from moec.runtime.compiled import CompiledLayer
        from moec.runtime.export import bundle_files
        from moec.runtime.kinds import examples

        calls = calls if vllm else examples(CompiledLayer(definition), {}, model.to_torch(), vocabulary)
        files = {
            f"{position}_{report.name}{suffix}": data
            for position, report in enumerate(reports, 1)
            for suffix, data in report.files.items()
        }
        files |= bundle_files(calls, chosen, min_tokens, count, entries or (), options.backward)
        result["files"] = list(map(str, replace_files(out, files)))
    if print_ir:
        result["ir"] = {level: to_text(ir) for level, ir in levels.items()}
    common.print_json(result) if options.as_json else kernel_report.show(result, verbose)


def _understood(definition: Definition) -> dict[str, str]:
    from moec.runtime import layout, summary
    from moec.spec import LayerSpec

    layer, sizes = definition.layer, summary.sizes(definition)
    if isinstance(layer, LayerSpec):
        return {"layer": sizes, "router": summary.router(layer), "experts": summary.experts(layer)}
    shapes = {key: ",".join(str(n or "T") for n in layout.expected_shape(layer, key)) for key in layout.keywords(layer)}
    return {"layer": sizes, "inputs": " ".join(f"{key}[{shape}]" for key, shape in shapes.items())}


def _call(plan: Plan, reports: list[KernelReport], target: Target, tokens: int, backward: bool) -> dict[str, Any]:
    """The report for one token count. A CPU's has no times, since its cost model only ranks."""
    from moec.scheduling.buckets import bucket
    from moec.scheduling.predict import launch_times
    from moec.scheduling.roofline import launch_rooflines, layer_floor

    sliced = min(tokens, bucket(tokens))
    total: dict[str, Any] = {"predicted_us": None, "floor_us": None}
    each = [total | {"bound": None}] * len(reports)
    if target.device != "cpu":
        times = launch_times(plan.problems, plan.schedule, target, sliced, [report.facts for report in reports])
        rooflines = launch_rooflines(plan.problems, target, sliced)
        total = {"predicted_us": round(sum(times), 2), "floor_us": round(layer_floor(rooflines), 2)}
        each = [
            {"predicted_us": round(time, 2), "floor_us": round(roofline.floor, 2), "bound": roofline.bound(time)}
            for time, roofline in zip(times, rooflines, strict=True)
        ]
    return {
        "tokens": tokens,
        "bucket": bucket(tokens),
        "schedule": {"origin": plan.origin, **plan.schedule.to_dict()},
        "scratch_bytes": plan.executable.scratch_bytes(sliced),
        **total,
        "kernels": [
            {
                "name": report.name,
                "job": kernel_report.job(problems, backward),
                "problems": [problem.key for problem in problems],
                "blocks": report.blocks,
                **timed,
                **report.facts,
            }
            for report, problems, timed in zip(reports, plan.problems, each, strict=True)
        ],
    }
