"""What the builder and the simulator share: a `Source` as Triton's front end sees it."""

from __future__ import annotations

import ast
import hashlib
import linecache
import threading
from typing import Any

from moec.backends.cuda.launch import Source
from moec.ir.dtype import BF16, BOOL, F8, F16, F32, I16, I32, I64, U8

# The simulator patches `triton.language` while it runs, and the compiler's front end reads it.
LANGUAGE_LOCK = threading.RLock()

TYPE_NAMES = {
    **{BOOL: "u1", U8: "u8", I16: "i16", I32: "i32", I64: "i64"},
    **{F8: "fp8e4nv", F16: "fp16", BF16: "bf16", F32: "fp32"},
}


def load_kernel(source: Source, tree: ast.Module | None = None, **names: Any) -> Any:
    """Run the module, or `tree` in its place, with `names` as further globals. Returns the `@triton.jit` function."""
    filename = f"moec-{hashlib.sha256(source.text.encode()).hexdigest()[:16]}/{source.name}.py"
    # Triton reads a kernel's text through `inspect`. This serves it with no file, so no folder has to be writable.
    linecache.cache[filename] = (len(source.text), None, source.text.splitlines(keepends=True), filename)
    module = {"__name__": source.name, **names}
    exec(compile(tree or source.text, filename, "exec", dont_inherit=True), module)
    kernel = module[source.name]
    declared = [param.name for param in source.params]
    if kernel.arg_names != declared:
        raise ValueError(f"the kernel takes {kernel.arg_names}, but its source declares {declared}")
    return kernel
