"""The undocumented names of Triton's that moec uses are where it expects them, and one module has them all."""

import ast
import pkgutil

import pytest

from tests.support import ROOT

DOCUMENTED = {"triton", "triton.language", "triton.language.extra"}
NAMES = [
    "triton._C.libtriton:ir.context",
    "triton._C.libtriton:ir.load_dialects",
    "triton._C.libtriton:ir.ROUNDING_MODE.RTZ",
    "triton._C.libtriton:ir.INPUT_PRECISION.TF32",
    "triton.backends.compiler:GPUTarget",
    "triton.compiler:ASTSource.make_ir",
    "triton.compiler:make_backend",
    "triton.language.semantic:TritonSemantic.to_tensor",
    "triton.runtime:JITFunction",
    "triton:knobs.nvidia.cuobjdump.path",
    *(
        f"triton.backends.nvidia.compiler:CUDABackend.{name}"
        for name in ("parse_options", "load_dialects", "get_codegen_implementation", "get_module_map", "add_stages")
    ),
    *(
        f"triton.runtime.interpreter:{name}"
        for name in (
            *("ASTTransformer", "ReduceOps.apply", "TensorHandle.get_element_ty", "_get_np_dtype", "_patch_lang"),
            *("_LangPatchScope.set_attr", "_LangPatchScope.restore", "interpreter_builder", "interpreter_semantic"),
            "InterpretedFunction",
        )
    ),
]


def test_each_name_is_in_its_place():
    def missing(name):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return True
        return False

    if moved := list(filter(missing, NAMES)):
        pytest.fail(f"this Triton has moved {moved}; follow them in moec/backends/cuda/triton/internals.py")


def test_the_simulator_overrides_methods_that_triton_has():
    """A renamed one would silently run Triton's own, with no check of memory."""
    from moec.backends.cuda.triton.interpreter import Builder

    (stock,) = Builder.__bases__
    overrides = [name for name, value in vars(Builder).items() if callable(value) and not name.startswith("_")]
    assert {name for name in overrides if not hasattr(stock, name)} <= {"get_bf16"}


def test_no_other_module_imports_them():
    for path in (ROOT / "moec/backends").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        private = {name for name in modules if name.split(".")[0] == "triton"} - DOCUMENTED
        assert not private or path.name == "internals.py", path
