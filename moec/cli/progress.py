"""What a long command is doing, on standard error."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

Say = Callable[[str], None]


@contextmanager
def progress() -> Iterator[Say]:
    """A terminal gets one live line with a clock, gone at the end. A log gets a line for each step."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console, start = Console(stderr=True), time.monotonic()
    quiet = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0"
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    live = console.is_interactive and not quiet
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("starting", total=None)

    def say(news: str) -> None:
        if live:
            bar.update(task, description=news, refresh=True)
        elif not quiet:
            print(f"{time.monotonic() - start:4.0f} s  {news}", file=sys.stderr, flush=True)

    with bar if live else nullcontext():
        if "torch" not in sys.modules:
            say("loading torch")
        yield say
