"""A `.mlir` file as a graph."""

from __future__ import annotations

import os
from pathlib import Path

from moec.errors import InputError, IRError
from moec.ir.functions import FUNCTIONS
from moec.ir.graph import Graph


def load_graph(source: str | os.PathLike[str]) -> Graph:
    from moec.ir.parse import MAX_LENGTH, parse_graph  # a server that only loads specs' bundles has no pyparsing

    try:
        with Path(source).expanduser().open(encoding="utf-8-sig") as file:
            graph = parse_graph(file.read(MAX_LENGTH + 1), FUNCTIONS)
    except OSError as error:
        raise InputError(f"{source}: cannot read the file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{source}: the file is not UTF-8 text") from None
    except IRError as error:
        raise IRError(f"{source}: {error}") from None
    if graph.lead is not graph.inputs.get("x"):
        raise IRError(f"{source}: a layer's input must be %x, of type tensor<token x ... x model>")
    return graph
