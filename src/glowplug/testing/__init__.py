"""Run Triton kernels on CPU tensors, to test their values on a machine without a GPU."""

from glowplug.jit import compiler
from glowplug.jit.runtime import set_cpu_runtime
from glowplug.target import Target

__all__ = ["use_interpreter"]


def use_interpreter(target: str | Target = "sm120") -> None:
    """Let layers with `backend="triton"` run on the CPU, in Triton's interpreter.

    The interpreter is corrected to round bfloat16 and FP8 as a GPU does, and a kernel that touches
    memory outside its tensors raises an error. It is slow, so keep layers small. The corrections
    last for the rest of the process, which cannot compile kernels.

    The environment must have `TRITON_INTERPRET=1` from before Triton is imported. Calling this
    again changes the target for layers that are made or moved afterwards.

    Args:
        target: The architecture or card whose variants and weight layouts to use, such as
            `"sm120"` or `"h100"`.

    Raises:
        RuntimeError: If `TRITON_INTERPRET=1` is not set, or was set after Triton was imported.
        ValueError: If `target` is unknown.
    """
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction

    # Triton's own jitted functions, such as `tl.zeros`, show what the variable was at its import.
    imported_to_interpret = isinstance(tl.zeros, InterpretedFunction)
    if not compiler.interpreting() or not imported_to_interpret:
        raise RuntimeError(
            "use_interpreter needs TRITON_INTERPRET=1, set before Triton is imported"
        )
    from glowplug.testing.interpreter import interpreter_runtime

    set_cpu_runtime(interpreter_runtime(Target.parse(target)))
