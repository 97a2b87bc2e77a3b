"""The `moec` command. Commands import the compiler, and torch, only once they run."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from moec.cli.bench import bench
from moec.cli.check import check
from moec.cli.compile import compile
from moec.cli.presets import presets
from moec.cli.tune import tune
from moec.errors import MoecError
from moec.version import VERSION

# typer gives this class no name of its own, and releases differ in where it lives.
UsageError: Any = typer.BadParameter.__base__

_FOR_SOME_OPTIONS = {"pyparsing": "a graph", "matplotlib": "--plot"}

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
app.command()(compile)
app.command()(check)
app.command()(tune)
app.command()(bench)
app.command()(presets)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Compile Mixture-of-Experts layers to tuned kernels."""
    if version:
        print(f"moec {VERSION}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and give its exit status: 1 if it fails, 2 if it is misspelt, and 130 if it is interrupted."""
    try:
        return typer.main.get_command(app).main(arguments, "moec", standalone_mode=False) or 0
    except UsageError as error:
        return _fail(error.format_message(), 2)
    except (MoecError, OSError) as error:
        return _fail(str(error), 1)
    except ModuleNotFoundError as error:  # as where moec was installed with --no-deps
        missing = (error.name or "").partition(".")[0]
        if missing not in _FOR_SOME_OPTIONS:
            raise
        return _fail(f"{_FOR_SOME_OPTIONS[missing]} needs {missing}: pip install {missing}", 1)
    except (KeyboardInterrupt, typer.Abort):
        return 130


def _fail(cause: str, status: int) -> int:
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(cause.split()))
    print(f"moec: {line}", file=sys.stderr)
    return status
