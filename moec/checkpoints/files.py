"""A checkpoint's files, in a folder or on the model hub. A shard is fetched when a tensor in it is wanted."""

from __future__ import annotations

import json
import os
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moec.errors import CheckpointError, SpecError
from moec.spec import checks, sources
from moec.spec.quantization import FILES, Quantization, with_files

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_OPTIONAL = (_INDEX, "generation_config.json", *FILES)
_MAX_JSON_BYTES = 256 * 2**20


class Checkpoint:
    def __init__(self, source: str | os.PathLike[str], revision: str | None = None, **hub: Any) -> None:
        """`hub` holds those of `HUB_OPTIONS` that the downloads take."""
        if not isinstance(source, str | os.PathLike) or source == "":
            raise CheckpointError(f"expected a model's folder or hub id, not {checks.show(source)}")
        self.label, self.folder = sources.label(source), Path(os.path.expanduser(source))
        self._repository: str | None = None
        self._revision, self._hub, self._touched, self._kept = revision, hub, 0, 0
        self._paths: dict[str, Path | None] = {}
        self._open: dict[str, Any] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        if not os.path.isdir(self.folder):
            if os.path.exists(self.folder) or not (isinstance(source, str) and sources.HUB_ID.fullmatch(source)):
                raise CheckpointError(f"{self.label} is neither a model's folder nor a hub id")
            self._repository = source
        config = self.path("config.json")
        if config is None:
            raise CheckpointError(f"{self.label} has no config.json")
        if self._repository:  # every later file comes from the same commit
            self.folder, self._revision = config.parent, config.parent.name
        listing = None if self._repository else (it.name for it in self.folder.glob("*"))
        self.config = with_files(_json(config), listing, self.json)

    @cached_property
    def quantization(self) -> Quantization:
        try:
            return Quantization(self.config)
        except SpecError as error:
            raise SpecError(f"{self.label}: {error}") from None

    def json(self, file: str) -> dict[str, Any] | None:
        path = self.path(file)
        return _json(path) if path else None

    def path(self, file: str) -> Path | None:
        """None if the checkpoint has no such file."""
        if file not in self._paths:
            found = self._download(file) if self._repository else self.folder / file
            self._paths[file] = found if found and os.path.isfile(found) else None
        return self._paths[file]

    def _download(self, file: str) -> Path | None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            return Path(hf_hub_download(self._repository or "", file, revision=self._revision, **self._hub))
        except Exception as error:  # the hub's errors, and those of its HTTP client, share no other base
            # Offline, the cache cannot tell an absent file from one that was never fetched.
            if isinstance(error, EntryNotFoundError) and (
                file in _OPTIONAL or not isinstance(error, LocalEntryNotFoundError)
            ):
                return None
            raise CheckpointError(
                f"{self.label} is no folder, and the model hub gave no {file} ({sources.cause(error)})"
            ) from error

    @cached_property
    def shards(self) -> dict[str, str]:
        """The file of each tensor."""
        if index := self.path(_INDEX):
            shards = _json(index).get("weight_map")
            if not isinstance(shards, dict) or not all(isinstance(file, str) for file in shards.values()):
                raise CheckpointError(f"{index} has no weight_map from tensors to files")
            for file in set(shards.values()):
                if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
                    raise CheckpointError(f"{index} names the file {checks.show(file)}, outside the checkpoint")
            # When transformers saves one file over a sharded model, it removes the shards and leaves their index.
            if self._repository or not self.path(_SINGLE) or any(map(self.path, set(shards.values()))):
                return shards
        if not self.path(_SINGLE):
            raise CheckpointError(f"{self.label} has neither {_INDEX} nor {_SINGLE}")
        return dict.fromkeys(self._opened(_SINGLE, "its list of tensors").keys(), _SINGLE)

    def first(self, *names: str) -> str | None:
        """The first of these tensors that the checkpoint has."""
        return next((name for name in names if name in self.shards), None)

    def require(self, *names: str) -> str:
        if name := self.first(*names):
            return name
        single = not self.path(_INDEX) or set(self.shards.values()) == {_SINGLE}
        raise CheckpointError(f"{self.folder / (_SINGLE if single else _INDEX)} lacks the tensor `{names[0]}`")

    def error(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.folder / self.shards[name]}: `{name}` {problem}")

    def view(self, name: str) -> Tensor:
        """The tensor, mapped from its file: it takes memory only as it is read. Copy what you keep."""
        return self._get(name, "get_tensor")

    def outline(self, name: str) -> Tensor:
        """The tensor's shape and dtype, on the meta device. Unlike `view`, this touches none of its pages."""
        header = self._get(name, "get_slice")
        if header.get_dtype() not in self._dtypes:
            self._dtypes[header.get_dtype()] = self.view(name).dtype
        dtype = self._dtypes[header.get_dtype()]
        if dtype == torch.float4_e2m1fn_x2:  # its header counts halves of bytes
            return self.view(name).to("meta")
        return torch.empty(header.get_shape(), dtype=dtype, device="meta")

    def _get(self, name: str, method: str) -> Any:
        file = self._opened(self.shards[self.require(name)], f"`{name}`")
        try:
            return getattr(file, method)(name)
        except (SafetensorError, RuntimeError) as error:
            raise self.error(name, f"cannot be read: {error}") from None

    def note_copy(self, read: int, kept: int) -> None:
        """Pages that have been read stay in the process while their file is mapped, so this unmaps files at times."""
        self._touched, self._kept = self._touched + read, self._kept + kept
        if self._touched >= min(max(self._kept // 32, 2**20), 2**28):
            self._touched, self._open = 0, {}

    def _opened(self, file: str, wanted: str) -> Any:
        if file not in self._open:
            path = self.path(file)
            if path is None:
                raise CheckpointError(f"{self.folder / file}: cannot read {wanted}, as there is no such file")
            try:
                self._open[file] = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise CheckpointError(
                    f"{path}: cannot read {wanted}, as the file is cut short or damaged ({error})"
                ) from None
        return self._open[file]


def _json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise CheckpointError(f"it is over {_MAX_JSON_BYTES >> 20} MiB")
        values = json.loads(path.read_bytes(), object_hook=_untagged)
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(values, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return values


def _untagged(values: dict[str, Any]) -> Any:
    """transformers writes an infinity as {"__float__": "Infinity"}."""
    return float(values["__float__"]) if values.keys() == {"__float__"} else values
