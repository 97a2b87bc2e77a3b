"""`moec compile`: lower a layer, build its kernels, and report on each."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moec.cli import common
from moec.errors import InputError

if TYPE_CHECKING:
    from moec.backends.base import KernelReport

MANIFEST = ".moec-files.json"  # the checksum of each file that the last run wrote

_SHOWN_LEVELS = {"simplify": "graph", "fuse": "kernel"}
# The table's columns, by the fact that each shows. --json has every fact.
_COLUMNS = {
    "warps": "warps",
    "registers": "registers",
    "shared": "shared bytes",
    "spills": "spills",
    "matrix_instructions": "matrix instructions",
    "tma_loads": "TMA loads",
    "tma_stores": "TMA stores",
    "pipelined": "pipelined",
}


def compile(
    spec: common.Spec,
    layer: common.Layer = None,
    target: common.TargetName = "auto",
    backend: common.Backend = "auto",
    tokens: common.Tokens = 4096,
    dtype: common.DTypeName = "bf16",
    backward: common.Backward = False,
    out: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Write each launch's source and binary here.")
    ] = None,
    print_ir: Annotated[bool, typer.Option("--print-ir", help="Also print the three levels of IR.")] = False,
    as_json: common.Json = False,
) -> None:
    """Lower a layer, build its kernels and report on each.

    This needs no GPU. The default target is this machine's GPU, or else h100.
    """
    from moec.ir.target import load_target
    from moec.ir.text import to_text
    from moec.runtime.definition import Definition
    from moec.runtime.entry import full_backward
    from moec.runtime.layout import usual_layouts
    from moec.scheduling.shape import bucket

    definition, model = Definition(common.load_layer(spec, layer), backend=backend), common.load_dtype(dtype)
    chosen = (common.local_gpu() or load_target(common.DEFAULT_GPU)) if target == "auto" else load_target(target)
    levels: dict[str, Any] = {}

    def observe(name: str, ir: Any) -> None:
        if name not in ("build", "lower"):
            levels[_SHOWN_LEVELS.get(name, "tile")] = ir

    most = bucket(tokens)
    entry = full_backward(definition.graph(), model) if backward else "forward"
    plan = definition.plan(entry, usual_layouts(definition.graph(entry), model), chosen, most, observe=observe)
    reports = plan.executable.report(min(tokens, most))
    result: dict[str, Any] = {
        "spec": spec,
        "target": chosen.name,
        "backend": chosen.backend if backend == "auto" else backend,
        "dtype": model.name,
        "tokens": tokens,
        "backward": backward,
        "bucket": most,
        "schedule": {"origin": plan.origin, **asdict(plan.schedule)},
        "kernels": [{"name": report.name, "blocks": report.blocks, **report.facts} for report in reports],
    }
    if out is not None:
        result["files"] = _write(out.expanduser(), reports)
    if print_ir:
        result["ir"] = {level: to_text(ir) for level, ir in levels.items()}
    common.print_json(result) if as_json else _show(result, reports)


def _show(result: dict[str, Any], reports: list[KernelReport]) -> None:
    for level, text in result.get("ir", {}).items():
        print(f"// {level} level\n{text}")
    print(
        "{spec} for {target} through {backend}: {dtype}, {tokens}-token call".format_map(result)
        + ", backward" * result["backward"]
    )
    print("{family} schedule ({origin})".format_map(result["schedule"]))
    if result["tokens"] > result["bucket"]:
        print(f"The call runs in slices of {result['bucket']} tokens, and this is one slice.")
    print()
    facts = reports[0].facts
    columns = [fact for fact in _COLUMNS if fact in facts] if "registers" in facts else list(facts)
    common.print_table(
        ["kernel", "blocks", *(_COLUMNS.get(fact, fact.replace("_", " ")) for fact in columns)],
        ([report.name, report.blocks, *map(report.facts.get, columns)] for report in reports),
    )
    if "files" in result:
        print(f"\nWrote {len(result['files'])} files to {Path(result['files'][0]).parent}")


def _write(folder: Path, reports: list[KernelReport]) -> list[str]:
    """Replace the last run's files. One that moec did not write, or that has been edited since, is never lost."""
    files = {
        f"{position}_{report.name}{suffix}": data
        for position, report in enumerate(reports, 1)
        for suffix, data in report.files.items()
    }
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    recorded = _recorded(folder / MANIFEST)
    earlier = [path for path in sorted(folder.iterdir()) if path.name in files or path.name in recorded]
    for path in earlier:
        found = _checksum(path.read_bytes()) if path.is_file() else None
        if found is None or found not in (recorded.get(path.name), _checksum(files.get(path.name, b""))):
            why = "has changed since moec wrote it" if path.name in recorded else "was not written by moec"
            raise InputError(f"{path} {why}; move it, or give --out another folder")
    for path in earlier:
        path.unlink()
    (folder / MANIFEST).write_text(json.dumps({name: _checksum(data) for name, data in files.items()}, indent=2))
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return [str(folder / name) for name in files]


def _recorded(manifest: Path) -> dict[str, str]:
    try:
        return dict(json.loads(manifest.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
