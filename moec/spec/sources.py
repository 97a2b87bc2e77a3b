"""Where specs come from and go to: presets, files, folders and the model hub."""

from __future__ import annotations

import json
import os
import re
import tomllib
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from moec.errors import SpecError
from moec.spec import checks, families, presets, quantization

FORMAT_VERSION = 1
MAX_FILE_BYTES = {"JSON": 16 * 2**20, "TOML": 2**16}  # a config may list every tensor, and TOML is slow to parse

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def label(source: object) -> str:
    """How a message names a source."""
    text = os.fspath(source) if isinstance(source, os.PathLike) else source
    return text if isinstance(text, str) and text.isprintable() and 0 < len(text) < 400 else checks.show(text)


def read(source: str | os.PathLike[str], layer: int | None, any_format: bool = False) -> dict[str, Any]:
    """The fields of the spec that `source` names. A string is first a preset, then a path, then a hub id."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise SpecError("expected a preset, a path or a hub id; from_config takes a config object")
    if isinstance(source, str) and (config := presets.find(source)):
        return families.read(config, layer, any_format)
    path, repository = Path(os.path.expanduser(source)), None
    if os.path.isdir(path):
        path /= "config.json"
        if not os.path.exists(path):
            raise SpecError("the folder has no config.json")
    elif not os.path.exists(path):
        if not isinstance(source, str) or path.suffix.lower() in (".json", ".toml"):
            raise SpecError("no such file or folder")
        if not HUB_ID.fullmatch(source):
            hint = "" if "/" in source else f"; {presets.suggest(source)}"
            raise SpecError(f"no such preset, file or folder{hint}")
        path, repository = _download_config(source), source
    if path.suffix.lower() != ".toml":
        return families.read(_config(path, repository), layer, any_format)
    if layer is not None:
        raise SpecError("a .toml spec describes one layer, so it takes no layer index")
    fields = _parse(path, "TOML", tomllib.loads)
    # A file written by hand may leave the version out, and then means the first.
    version = checks.integer("version", fields.pop("version", 1), 1, 2**63)
    if version > FORMAT_VERSION:
        raise SpecError(f"format version {version} is newer than this moec reads ({FORMAT_VERSION}): upgrade moec")
    return fields


def write_spec(destination: str | os.PathLike[str], fields: Mapping[str, Any]) -> None:
    import tomli_w

    path = Path(os.path.expanduser(destination))
    if path.suffix.lower() != ".toml":
        raise SpecError(f"{label(path)}: the name of a spec file must end in .toml")
    # TOML has no null. The fields that may be None default to it.
    text = tomli_w.dumps({"version": FORMAT_VERSION} | {k: v for k, v in fields.items() if v is not None})
    path = Path(os.path.realpath(path))  # write through a link, rather than replace it
    partial = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with partial.open("x", encoding="utf-8") as file:
            try:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise SpecError(f"{label(destination)}: cannot write the file: {error.strerror}") from error


def _config(path: Path, repository: str | None) -> Any:
    """A model's config, with the files beside it. One under another name may be far from its model's folder."""

    def beside(name: str) -> Any:
        found = _download_beside(repository, name, path.parent.name) if repository else path.with_name(name)
        try:
            return found and _parse(found, "JSON", json.loads)
        except SpecError as error:
            raise SpecError(f"{name}: {error}") from error.__cause__

    config = _parse(path, "JSON", json.loads)
    if path.name != "config.json":
        return config
    return quantization.with_files(config, None if repository else (it.name for it in path.parent.glob("*")), beside)


def _parse(path: Path, language: str, loads: Callable[[str], Any]) -> Any:
    most = MAX_FILE_BYTES[language]
    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
    except OSError as error:
        raise SpecError(f"cannot read the file: {error.strerror}") from error
    if len(data) > most:
        raise SpecError(f"the file is over {most:,} bytes, too large for a spec in {language}")
    try:
        return loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise SpecError(f"not valid {language} in UTF-8: {error}") from None


def _download_config(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "config.json"))
    except Exception as error:  # the hub's errors, and those of its HTTP client, share no other base
        raise SpecError(f"no such file or folder, and the model hub gave no config.json ({cause(error)})") from error


def _download_beside(repository: str, name: str, commit: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(repository, name, revision=commit))
    except EntryNotFoundError:
        return None
    except Exception as error:
        raise SpecError(f"the model hub gave no {name} ({cause(error)})") from error


def cause(error: Exception) -> str:
    """Another library's error, on one short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
