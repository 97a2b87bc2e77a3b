"""`moec compile`: lower a layer, build its kernels, and report on each."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moec.cli import common, serving
from moec.cli.options import Options, Tokens, with_options
from moec.errors import InputError

if TYPE_CHECKING:
    from moec.backends.base import KernelReport

_SHOWN_LEVELS = {"simplify": "graph", "pack_launches": "kernel"}
# The table's columns, by the fact that each shows. --json has every fact.
_COLUMNS = {
    "backend": "back end",
    "warps": "warps",
    "registers": "registers",
    "shared": "shared bytes",
    "spills": "spills",
    "matrix_instructions": "matrix instructions",
    "tma_loads": "TMA loads",
    "tma_stores": "TMA stores",
    "pipelined": "pipelined",
}


@with_options
def compile(
    options: Options,
    tokens: Tokens = 4096,
    out: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Write a bundle, and each launch's source and binary.")
    ] = None,
    min_tokens: Annotated[
        int, typer.Option("--min-tokens", metavar="N", min=1, help="The bundle has kernels from here up to --tokens.")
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
) -> None:
    """Lower a layer, build its kernels and report on each.

    This needs no GPU. The default target is this machine's GPU, or else h100.
    """
    from moec.bundles.folder import prepare, replace_files
    from moec.ir.target import load_target
    from moec.ir.text import to_text
    from moec.runtime.definition import Definition
    from moec.runtime.entry import full_backward
    from moec.runtime.layout import usual_layouts
    from moec.scheduling.buckets import bucket
    from moec.scheduling.predict import launch_times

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

    most = bucket(tokens)
    entry = full_backward(definition.graph(), model) if options.backward else "forward"
    layouts = usual_layouts(definition.graph(entry), model, vocabulary)
    if vllm:
        calls, entry, layouts = serving.plugin_calls(definition, model, chosen, held)
    plan = definition.plan(entry, layouts, chosen, most, observe=observe)
    reports = plan.executable.report(min(tokens, most))
    times: list[Any] = [None] * len(reports)  # a CPU's model only ranks
    if chosen.device != "cpu":
        audits = [report.facts for report in reports]
        times = [round(us, 2) for us in launch_times(plan.problems, plan.schedule, chosen, min(tokens, most), audits)]
    result: dict[str, Any] = {
        "spec": options.spec,
        "target": chosen.name,
        "backend": chosen.backend if options.backend == "auto" else options.backend,
        "dtype": model.name,
        "formats": definition.formats(chosen),
        "tokens": tokens,
        "backward": options.backward,
        "bucket": most,
        "schedule": {"origin": plan.origin, **plan.schedule.to_dict()},
        "predicted_us": None if None in times else round(sum(times), 2),
        "kernels": [
            {
                "name": report.name,
                "problems": [problem.key for problem in problems],
                "blocks": report.blocks,
                "predicted_us": time,
                **report.facts,
            }
            for report, problems, time in zip(reports, plan.problems, times, strict=True)
        ],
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
        files |= bundle_files(calls, chosen, min_tokens, tokens, entries or (), options.backward)
        result["files"] = list(map(str, replace_files(out, files)))
    if print_ir:
        result["ir"] = {level: to_text(ir) for level, ir in levels.items()}
    common.print_json(result) if options.as_json else _show(result, reports)


def _show(result: dict[str, Any], reports: list[KernelReport]) -> None:
    for level, text in result.get("ir", {}).items():
        print(f"// {level} level\n{text}")
    print(
        "{spec} for {target} through {backend}: {dtype}, {tokens}-token call".format_map(result)
        + ", backward" * result["backward"]
        + ", {formats}".format_map(result) * bool(result["formats"])
    )
    print("{family} schedule ({origin})".format_map(result["schedule"]))
    if result["predicted_us"] is not None:
        print("Predicted time: {predicted_us:.1f} µs".format_map(result))
    if result["tokens"] > result["bucket"]:
        print(f"The call runs in slices of {result['bucket']} tokens, and this is one slice.")
    print()
    facts = reports[0].facts
    columns = [fact for fact in _COLUMNS if fact in facts] if "registers" in facts else list(facts)
    common.print_table(
        ["kernel", "blocks", *(_COLUMNS.get(fact, fact.replace("_", " ")) for fact in columns)],
        ([report.name, report.blocks, *map(report.facts.get, columns)] for report in reports),
    )
    for report in reports:
        for warning in report.facts.get("warnings", ()):
            print(f"{report.name}: {warning}")
    if "files" in result:
        print(f"\nWrote {len(result['files'])} files to {Path(result['files'][0]).parent}")
