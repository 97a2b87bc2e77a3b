"""A SPEC argument of the form `file.py:name`."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import nn

from moec.errors import InputError, MoecError
from moec.ir.graph import Graph
from moec.nn.compiled import CompiledModule, compile
from moec.nn.moe import MoE
from moec.runtime.compiled import CompiledLayer
from moec.runtime.traced import TracedLayer
from moec.spec import LayerSpec


def load_python(file: str, name: str, dtype: torch.dtype) -> LayerSpec | Graph:
    """Run the file, and give the layer of that name: a spec, or else its graph when it computes in `dtype`."""
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"{file}: there is no such file")
    try:
        names = _run(path)
        if name not in names:
            raise InputError(f"{file} defines no `{name}`; write file.py:name, with the name of a layer in the file")
        return _layer(names[name], dtype)
    except MoecError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{file}, line {lines[-1]}" if lines else file
        raise InputError(f"{place}: {type(error).__name__}: {error}") from error


def _run(path: Path) -> dict[str, Any]:
    """As `python file.py` would, but not as `__main__`, and with anything that it prints kept out of the report."""
    found = importlib.util.spec_from_file_location("moec_layer", path)
    assert found and found.loader
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    sys.path.insert(0, str(path.parent))
    with contextlib.redirect_stdout(sys.stderr):
        found.loader.exec_module(module)
    return vars(module)


def _layer(value: Any, dtype: torch.dtype) -> LayerSpec | Graph:
    if isinstance(value, LayerSpec | Graph):
        return value
    if isinstance(value, MoE):
        return value.spec
    if not isinstance(value, CompiledLayer | TracedLayer | CompiledModule):
        value = compile(value)
    if isinstance(value, nn.Module):
        return value.to(dtype).definition.layer  # type: ignore[union-attr, return-value]
    return (
        value.definition.layer
        if isinstance(value, CompiledLayer)
        else value.specialised(value.example(dtype))[0].traced.graph
    )
