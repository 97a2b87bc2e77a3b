"""What `moec compile` prints. It reads the object that `--json` gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moec.cli import common

if TYPE_CHECKING:
    from moec.ir.problem import Problem

_JOBS = {
    "router": "router",
    "select": "scores and slots",
    "count": "count by expert",
    "scan": "row offsets",
    "scatter": "sort by expert",
    "gemm": "dense",
    "narrow": "dense",
    "gather_gemm": "gather, experts",
    "grouped_gemm": "experts",
    "outer": "weight gradient",
    "combine": "combine",
    "map": "elementwise",
    "row": "row reduction",
    "sum": "sum",
    "quantize": "round to FP8",
}
# The tables of --verbose, each with its headers by the fact that they show. --json has every fact.
_GPU_TABLES = (
    {"backend": "back end", "blocks": "blocks", "warps": "warps", "registers": "registers", "shared": "shared bytes"}
    | {"stack": "stack bytes"},
    {"matrix_instructions": "matrix instructions", "tma_loads": "TMA loads", "tma_stores": "TMA stores"}
    | {"buffers": "buffers"},
)
_CPU_TABLES = (
    {"blocks": "blocks", "form": "ISA", "vector_bits": "vector bits", "instructions": "instructions"}
    | {"multiply_adds": "FMAs", "bf16_dots": "bf16 dots"},
)


def job(problems: Sequence[Problem], backward: bool) -> str:
    """What a launch does, such as "gather, experts 7168→2×2048 + shared"."""

    def words(problem: Problem) -> str:
        text = "top-k" if problem.kind == "select" and not backward else _JOBS.get(problem.kind, problem.kind)
        if not problem.products:
            return text
        main, *others = problem.products
        text += f" {main.depth}{'×' if problem.kind == 'outer' else '→'}"
        text += f"{main.accumulators}×{main.cols}" if main.accumulators > 1 else str(main.cols)
        if main.grouped and not all(one.grouped for one in others):
            text += " + dense" if problem.kind == "outer" else " + shared"
        return f"{text}, combine" if problem.combines else text

    return ", ".join(dict.fromkeys(map(words, problems)))


def warnings(kernel: Mapping[str, Any]) -> list[str]:
    spill = [f"spills registers to {kernel['stack']} bytes of stack a thread"] if kernel.get("spills") else []
    return [f"warning: {kernel['name']} {text}" for text in (*spill, *kernel.get("warnings", ()))]


def show(result: Mapping[str, Any], verbose: bool) -> None:
    for level, text in result.get("ir", {}).items():
        print(f"// {level} level\n{text}")
    common.print_wrapped("{spec} for {target}, through {backend}".format_map(result))
    weights = f"{common.size(result['weight_bytes'])}, {result['dtype']}"
    weights += f" with {result['formats']}" if result["formats"] else ""
    for label, text in (*result["layer"].items(), ("weights", weights)):
        common.print_wrapped(text, f"  {label:<9}")
    for call in result["calls"]:
        print()
        _show_call(call, result["backward"], verbose)
    if "files" in result:
        print(f"\nWrote {len(result['files'])} files to {Path(result['files'][0]).parent}")


def _show_call(call: Mapping[str, Any], backward: bool, verbose: bool) -> None:
    kernels, predicted = call["kernels"], call["predicted_us"] is not None
    heading = common.counted(call["tokens"], "token") + (", backward" if backward else "")
    if call["tokens"] > call["bucket"]:
        heading += f", for each slice of {call['bucket']:,}"
    facts = [common.counted(len(kernels), "kernel"), f"{common.size(call['scratch_bytes'])} of scratch"]
    if predicted:
        facts.insert(0, "{predicted_us:,.1f} µs predicted against a floor of {floor_us:,.1f}".format_map(call))
    common.print_wrapped(f"{heading}: {', '.join(facts)}")
    common.print_wrapped("{family} schedule ({origin})".format_map(call["schedule"]))
    print()
    times = {"predicted_us": "predicted µs", "floor_us": "floor µs", "bound": "bound"} if predicted else {}
    _table(kernels, {"job": "job", **times})
    for columns in (_GPU_TABLES if predicted else _CPU_TABLES) if verbose else ():
        print()
        _table(kernels, columns)
    for kernel in kernels:
        for text in warnings(kernel):
            common.print_wrapped(text)


def _table(kernels: Sequence[Mapping[str, Any]], columns: Mapping[str, str]) -> None:
    def cell(value: object) -> object:
        return f"{value:,.1f}" if isinstance(value, float) else value

    rows = ([kernel["name"].removeprefix("moec_"), *(cell(kernel[key]) for key in columns)] for kernel in kernels)
    common.print_table(["kernel", *columns.values()], rows, common.WIDTH)
