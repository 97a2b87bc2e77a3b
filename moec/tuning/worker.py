"""Child processes for the tuner, so that a candidate that crashes or hangs takes nothing else with it.

They are started afresh, not forked: CUDA survives no fork, and `multiprocessing` would import the user's script.
"""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from moec.errors import MoecError

COMMAND = [sys.executable, "-m", "moec.tuning.worker"]
_PR_SET_PDEATHSIG = 1


class JobError(MoecError):
    """A job raised, crashed or ran out of time."""


class Worker:
    """Runs module-level functions, one at a time. After anything but a clean refusal, the process is replaced."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def call(self, function: Callable[..., Any], *args: Any, timeout: float) -> Any:
        if self._closed:
            raise JobError("the tuner has stopped")
        if self._process is None:
            self._start()
        try:
            self._pipe.send((function, args))
            outcome, value = self._pipe.recv() if self._pipe.poll(timeout) else ("failed", f"hung for {timeout:.0f} s")
        except (EOFError, OSError):
            self._log.seek(0)
            outcome, value = (
                "failed",
                "crashed: " + (self._log.read().decode(errors="replace").splitlines() or [""])[-1],
            )
        if outcome == "failed":
            self._stop()
        if outcome != "done":
            raise JobError(value)
        return value

    def close(self) -> None:
        self._closed = True
        self._stop()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            # In a session of its own, it does not see Ctrl-C; it ends when its pipe or this thread does.
            self._process = subprocess.Popen(
                [*COMMAND, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path), "PYTHONSAFEPATH": "1"},
            )

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()


def serve() -> None:
    # Were the tuner killed during a job that hangs, nobody else would ever end this process and free its GPU.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    pipe = Connection(int(sys.argv[-1]))
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        if pipe.poll():  # only the pipe's end can follow an unanswered job: the tuner died while this was starting
            return
        try:
            pipe.send(("done", function(*args)))
        except Exception as error:
            # moec's own refusals leave the process sound, unless they report a fault of the device.
            sound = isinstance(error, MoecError) and "CUDA error" not in str(error)
            pipe.send(("refused" if sound else "failed", " ".join(f"{error}".split())[:300] or type(error).__name__))


if __name__ == "__main__":
    serve()
