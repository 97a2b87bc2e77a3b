"""The names of TVM's that moec uses are where it expects them."""

import re

import pytest

from tests.support import ROOT

tvm = pytest.importorskip("tvm")
SOURCES = {path: path.read_text() for path in (ROOT / "moec/backends").rglob("*.py")}


def test_each_name_is_in_its_place():
    from tvm import tirx

    from moec.backends.tirx.internals import GENERATORS

    used = {name for text in SOURCES.values() for name in re.findall(r"(?<![\w./])tirx\.(\w+)", text)}
    moved = [f"tirx.{name}" for name in sorted(used) if not hasattr(tirx, name)]
    moved += [name for name in GENERATORS.values() if tvm.get_global_func(name, allow_missing=True) is None]
    moved += [] if hasattr(tvm.ir.CallingConv, "DEVICE_KERNEL_LAUNCH") else ["CallingConv.DEVICE_KERNEL_LAUNCH"]
    assert len(used) > 20
    assert not moved, f"TVM {tvm.__version__} has moved {moved}; follow them in moec/backends/tirx"


def test_only_one_module_reaches_past_the_ir():
    assert [path.name for path, text in SOURCES.items() if re.search(r"(?m)^\s*import tvm\b", text)] == ["internals.py"]
