"""Options for the grid's pytest-benchmark suite: `python -m pytest bench [--peers NAMES] [--toy]`."""

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--peers", action="append", default=[], help="as for `moec bench`")
    parser.addoption("--toy", action="store_true", help="check shrunk layers in simulation, and time nothing")


def pytest_runtest_setup(item):
    if not (item.config.getoption("--toy") or torch.cuda.is_available()):
        pytest.skip("the grid needs a GPU; --toy rehearses it without one")
