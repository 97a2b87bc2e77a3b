"""A tuner worker whose back end is faulty for the schedules that `PLANTED` marks by their combine's rows."""

import os
import time
from dataclasses import replace

from moec.backends.cuda import executable
from moec.tuning.worker import serve

PLANTED = {"wrong": 2, "crash": 4, "hang": 8}


def plant():
    emit, runner = executable.emit, executable.Executable.runner

    def faulty_emit(kernel, *options):
        source, operands = emit(kernel, *options)
        if kernel.name == "combine" and kernel.tiling.rows == PLANTED["wrong"]:
            assert "slot_sum = tl.sum(" in source.text
            source = replace(source, text=source.text.replace("slot_sum = tl.sum(", "slot_sum = 1.1 * tl.sum("))
        return source, operands

    def faulty_runner(self, *args):
        rows = self.program.kernels[-1].tiling.rows
        if self.program.kernels[-1].name == "combine" and rows == PLANTED["crash"]:
            os._exit(9)
        if self.program.kernels[-1].name == "combine" and rows == PLANTED["hang"]:
            time.sleep(1000)
        return runner(self, *args)

    executable.emit, executable.Executable.runner = faulty_emit, faulty_runner


if __name__ == "__main__":
    plant()
    serve()
