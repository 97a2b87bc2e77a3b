"""Where tests run, and where their kernels are cached."""

import gc
import os
import tempfile

# Workers share the processors, so an idle OpenMP thread must sleep. This has to be set before torch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

from moec.backends.cpu import instruction_sets
from moec.ir.schedule import FAMILIES
from moec.runtime.call import forget
from tests.support import ROOT
from tests.support.machines import GPU, HAS_HOPPER, MACHINES, SIMULATED

# Never the user's own cache, though a GPU run may name one to share with its other stages.
if not (HAS_HOPPER and os.environ.get("MOEC_CACHE_DIR")):
    os.environ["MOEC_CACHE_DIR"] = str(ROOT / ".pytest_cache" / "moec")
# Nor the user's tuned schedules, which would change what is tested.
_SCHEDULES = tempfile.TemporaryDirectory()
os.environ["MOEC_SCHEDULE_DIR"] = _SCHEDULES.name


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


def pytest_collection_finish():
    # Otherwise a tenth of the time goes on collections that walk all of torch and transformers.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report their frozen objects as leaks


def _in_use(machine):
    # In this mode `torch.empty` gives NaN, so outputs and scratch start dirty. The simulator poisons its own.
    if not machine.simulate:
        torch.use_deterministic_algorithms(True, warn_only=True)
    yield machine
    if not machine.simulate:
        torch.use_deterministic_algorithms(False)


@pytest.fixture(params=[pytest.param(m, id=str(m), marks=[pytest.mark.gpu] * (m.name == "gpu")) for m in MACHINES])
def machine(request, monkeypatch):
    """Each way that kernels run: simulated, on the CPU, and on a GPU."""
    monkeypatch.setattr("moec.backends.cuda.program.SEED", request.param.seed)
    yield from _in_use(request.param)


@pytest.fixture(params=[pytest.param(GPU, id="gpu", marks=pytest.mark.gpu)])
def gpu(request):
    yield from _in_use(request.param)


@pytest.fixture
def simulated():
    """For behaviour above the back ends, which one machine is enough to show."""
    return SIMULATED


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def use_isa(monkeypatch):
    """Makes the CPU back end build for the instruction set that it is given."""

    def use(form):
        monkeypatch.setitem(instruction_sets.INSTRUCTION_SETS, form.name, form)
        monkeypatch.setenv("MOEC_CPU_FORM", form.name)
        forget()

    yield use
    forget()


@pytest.fixture(scope="session")
def ranks():
    """Processes for gloo, which start when they are first needed."""
    from tests.support.ranks import Ranks

    pool = Ranks()
    yield pool
    pool.close()
