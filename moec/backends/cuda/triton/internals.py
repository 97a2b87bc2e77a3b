"""Every name of Triton's that moec uses and Triton does not document. Importing this module imports Triton.

Triton's modules import each other, so two threads must not begin at once: import it under `LANGUAGE_LOCK`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton import knobs
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.language.semantic import TritonSemantic
from triton.runtime import JITFunction, interpreter
from triton.runtime.interpreter import ASTTransformer, InterpreterBuilder, ReduceOps, TensorHandle

__all__ = ["ASTTransformer", "InterpreterBuilder", "JITFunction", "ReduceOps", "TensorHandle", "TritonSemantic"]

TOWARDS_ZERO, TF32 = ir.ROUNDING_MODE.RTZ, ir.INPUT_PRECISION.TF32
# The classes of Triton's library functions, the second under TRITON_INTERPRET=1. A call of that one patches the
# language again, slowly and over the simulator's patches.
FUNCTION_TYPES = (JITFunction, interpreter.InterpretedFunction)
numpy_type = interpreter._get_np_dtype


def disassembler() -> str:
    """The path of `cuobjdump`."""
    return knobs.nvidia.cuobjdump.path


class Compilation:
    """One kernel on its way through Triton's stages: ttir, ttgir, llir, ptx and cubin.

    `triton.compile` runs the same stages, but first spends a second on hashing its own library, and then stores
    every stage in a cache of its own, which has to be writable. Making one reads `triton.language`; its stages do not.
    """

    def __init__(
        self, kernel: Any, types: Mapping[str, str], aligned: Sequence[int], capability: int, **options: Any
    ) -> None:
        target = GPUTarget("cuda", capability, 32)
        backend = make_backend(target)
        parsed = backend.parse_options(options)
        source = ASTSource(kernel, types, attrs={(position,): [["tt.divisibility", 16]] for position in aligned})
        self._context = ir.context()
        ir.load_dialects(self._context)
        backend.load_dialects(self._context)
        codegen = backend.get_codegen_implementation(parsed)
        self._module = source.make_ir(target, parsed, codegen, backend.get_module_map(), self._context)
        self._stages: dict[str, Callable[[Any, dict[str, Any]], Any]] = {}
        backend.add_stages(self._stages, parsed, source.language)
        self._metadata = {"target": target, **vars(parsed)}

    def lower(self) -> tuple[str, str]:
        """The TTGIR and the PTX. The properties below are known from then on."""
        ttgir = self._run("ttgir", self._run("ttir", self._module))
        return str(ttgir), self._run("ptx", self._run("llir", ttgir))

    def assemble(self, ptx: str) -> bytes:
        return self._run("cubin", ptx)

    def _run(self, stage: str, given: Any) -> Any:
        return self._stages[stage](given, self._metadata)

    @property
    def shared_bytes(self) -> int:
        return self._metadata["shared"]

    @property
    def warps(self) -> int:
        return self._metadata["num_warps"]

    @property
    def needs_scratch(self) -> bool:
        return bool(self._metadata["global_scratch_size"] or self._metadata["profile_scratch_size"])

    @property
    def tensor_maps(self) -> list[tuple[int, int, int, tuple[int, ...]]]:
        """For each: its element's type, in the device's numbering, and bytes; its swizzle; and the box of one copy."""
        maps = self._metadata["tensordesc_meta"] or ()
        return [(one["elem_type"], one["elem_size"], one["swizzle"], tuple(one["block_size"])) for one in maps]


def error_text(error: BaseException) -> str | None:
    """What went wrong, without the quotation of the kernel that begins a compilation error's message."""
    return getattr(error, "error_message", None)


def current_builder() -> Any:
    return interpreter.interpreter_builder


@contextmanager
def interpreted_by(builder: Any, semantic: Any) -> Iterator[Callable[[Any, str, Any], None]]:
    """Patch `triton.language` to run on `builder`. Gives a `setattr` for further patches, which end with these."""
    outer = interpreter._LangPatchScope()
    outer.set_attr(interpreter, "interpreter_builder", builder)
    outer.set_attr(interpreter, "interpreter_semantic", semantic)
    # Triton patches the language modules that a function can see; its own library functions use `core`.
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        yield scope.set_attr
    finally:
        scope.restore()
        outer.restore()
