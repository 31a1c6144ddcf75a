"""Run the shipped Triton kernels on CPU tensors."""

from glowplug.jit import compiler
from glowplug.jit.runtime import set_cpu_runtime
from glowplug.target import Target

__all__ = ["use_interpreter"]


def use_interpreter(target: str | Target = "sm120") -> None:
    """Let `backend="triton"` run on the CPU, with the variants and layouts of `target`.

    The process must have `TRITON_INTERPRET=1` from before Triton is imported. Calling this again
    changes the target for layers that are made or moved afterwards.
    """
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction

    if not compiler.interpreting() or not isinstance(tl.zeros, InterpretedFunction):
        raise RuntimeError(
            "use_interpreter needs TRITON_INTERPRET=1, set before Triton is imported"
        )
    from glowplug.testing.interpreter import interpreter_runtime

    set_cpu_runtime(interpreter_runtime(Target.parse(target)))
