"""A pytest plugin for a GPU run under xdist, in which one test's fault or hang costs no other test.

A CUDA fault is sticky: every later call in that process fails. So a worker whose device is broken ends, as does one
whose test hangs, and xdist fails that test and starts another worker. Each traceback is written the moment that it is
known, since the run may be stopped before pytest's own report.
"""

import faulthandler
import os
import signal
import sys

import pytest
import torch

# What a run that is cut short should have finished, first to last. Other folders follow.
IMPORTANCE = ("runtime", "backends", "nn", "bundles", "integrations")
_LOG = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--hang-after", type=float, default=120, help="seconds, after which a test fails as hung")


def pytest_configure(config):
    config.stash[_LOG] = os.dup(sys.__stderr__.fileno())  # pytest captures the original while a test runs
    if hasattr(config, "workerinput"):
        # When the run's time is up, each worker says which test it was in.
        faulthandler.register(signal.SIGTERM, config.stash[_LOG], all_threads=False, chain=True)


def pytest_collection_modifyitems(items):
    ranks = {folder: rank for rank, folder in enumerate(IMPORTANCE)}
    items.sort(key=lambda item: min(ranks.get(part, len(ranks)) for part in item.nodeid.split("/")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    faulthandler.dump_traceback_later(item.config.getoption("--hang-after"), exit=True, file=item.config.stash[_LOG])
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report, log = (yield), item.config.stash[_LOG]
    if report.failed:
        os.write(log, f"\n==== {item.nodeid} failed\n{report.longreprtext}\n".encode())
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()  # also finds a fault that the test did not wait for
            torch.cuda.empty_cache()  # all the workers share one device's memory
        except RuntimeError as fault:
            os.write(log, f"\n==== {item.nodeid} broke the device: {fault}\n".encode())
            os._exit(1)
    return report
