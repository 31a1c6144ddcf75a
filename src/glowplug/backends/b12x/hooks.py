"""Let `freeze` see b12x's compiles."""

import sys
from typing import Any

from glowplug.jit.guard import report_miss
from glowplug.jit.hooks import CompileHook

# b12x calls this function before it compiles or loads any kernel. It has no public callback.
_MODULE = "b12x._lib.runtime_control"
_FUNCTION = "raise_if_kernel_resolution_frozen"


def compile_hooks() -> list[CompileHook]:
    """Return no hook unless b12x has been imported, since importing it is slow."""
    module = sys.modules.get(_MODULE)
    if not hasattr(module, _FUNCTION):
        return []
    return [CompileHook(module, _FUNCTION, _before_compile, package="b12x")]


def _before_compile(result: Any, kind: str, target: Any = None, **_: Any) -> None:
    # b12x also announces its Triton kernels, which Triton's own hook reports.
    if "cute" in kind.lower():
        name = getattr(target, "__name__", type(target).__name__) if target else "kernel"
        report_miss(f"b12x's {name}", kind)
