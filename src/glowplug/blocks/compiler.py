"""Run blocks through `torch.compile`, with compiles that `freeze` sees and no eager fallback."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch._dynamo

from glowplug._util.checks import MAX_COUNT, dtype_name
from glowplug._util.messages import give_warning
from glowplug.blocks.forward import BlockForward
from glowplug.blocks.trees import tensors_in
from glowplug.jit.guard import is_frozen, report_miss

_MAX_TENSORS_SHOWN = 4

# Dynamo's settings for the time of a block's call. Without guards on hooks, a block with a hook on
# one of its modules would run the graph of the other blocks.
_GUARD_HOOKS: dict[str, Any] = {"skip_nnmodule_hook_guards": False}
# torch counts graphs per function, so blocks that each need their own, as for an index into a KV
# cache, would use up its limits together. `_on_compile` counts per block instead.
_USUAL_SETTINGS = _GUARD_HOOKS | {
    "recompile_limit": MAX_COUNT,
    "accumulated_recompile_limit": MAX_COUNT,
}
# Dynamo must not swallow the error for a late compile.
_FROZEN_SETTINGS = _USUAL_SETTINGS | {"suppress_errors": False}
# A limit that the user has given raises, and does not make the block run eagerly.
_USER_LIMIT_SETTINGS = _GUARD_HOOKS | {
    "fail_on_recompile_limit_hit": True,
    "suppress_errors": False,
}


@dataclass
class _BlockCall:
    """A call of a compiled block that is in progress.

    Attributes:
        recompile_limit: Dynamo's setting outside the call. That many recompiles give a warning.
        error: What `_on_compile` raised. Dynamo passes on only its text, in an error of its own.
    """

    forward: BlockForward
    inputs: Any
    recompile_limit: int
    error: Exception | None = None

    def describe(self) -> str:
        """Return the dtypes and shapes of the inputs and the gradient mode, which graphs guard."""
        tensors = tensors_in(self.inputs)
        shown = [f"{dtype_name(t.dtype)} {list(t.shape)}" for t in tensors[:_MAX_TENSORS_SHOWN]]
        if len(tensors) > _MAX_TENSORS_SHOWN:
            shown.append("...")
        inputs = ", ".join(shown) if shown else "no tensors"
        if torch.is_inference_mode_enabled():
            mode = "inference_mode"
        elif torch.is_grad_enabled():
            mode = "gradients on"
        else:
            mode = "no_grad"
        return f"{inputs} ({mode})"


class _ThreadState(threading.local):
    call: _BlockCall | None = None


_this_thread = _ThreadState()


def _on_compile(event: Any) -> None:
    """Dynamo calls this before it traces a frame, which includes the rest after a graph break."""
    call = _this_thread.call
    if call is None or event.callback_trigger.name != "DYNAMO":
        return
    forward = call.forward
    block_name = type(forward.module).__name__
    try:
        report_miss(f"the block {block_name}", call.describe())
        # The id is "frame/compile", and both count from 0.
        is_recompile = not event.compile_id.endswith("/0")
        if is_recompile:
            forward.num_recompiles += 1
            if forward.num_recompiles == call.recompile_limit:
                give_warning(
                    f"one {block_name} has been recompiled {call.recompile_limit} times, now for "
                    f"{call.describe()}; pass dynamic=True, or set TORCH_LOGS=recompiles to see "
                    "why",
                    RuntimeWarning,
                    stacklevel=1,
                )
    except Exception as error:
        call.error = error
        raise


class BlockCompiler:
    """Compiles and runs a model's blocks, with one set of keyword arguments for `torch.compile`."""

    def __init__(self, compile_kwargs: dict[str, Any]) -> None:
        self._compile_kwargs = compile_kwargs

    def __deepcopy__(self, memo: dict[int, Any]) -> "BlockCompiler":
        """Copies of a model share this. To Dynamo, a copy of the back end would be another one."""
        return self

    @property
    def offload_conflict(self) -> str | None:
        """The option, if any, with which the graphs need weights that stay where they are."""
        mode = self._compile_kwargs.get("mode")
        options = self._compile_kwargs.get("options") or {}
        if mode in ("reduce-overhead", "max-autotune"):
            return f"mode={mode!r}, which records CUDA graphs"
        if options.get("triton.cudagraphs") or self._compile_kwargs.get("backend") == "cudagraphs":
            return "CUDA graphs"
        if options.get("freezing"):
            return "freezing, which makes weights constants"
        return None

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function`. This checks the arguments, and traces nothing until the first call."""
        try:
            return torch.compile(function, **self._compile_kwargs)
        except RuntimeError as error:
            raise ValueError(f"torch.compile refuses these arguments: {error}") from error

    def run(self, forward: BlockForward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a block's compiled function."""
        if forward.compiled_function is None:
            forward.compiled_function = self.compile(forward.function)
        # Checked at every call, since `torch.compiler.reset` drops all callbacks.
        callbacks = torch._dynamo.callback_handler
        if _on_compile not in callbacks.start_callbacks:
            callbacks.register_start_callback(_on_compile)

        config = torch._dynamo.config
        call = _BlockCall(forward, (args, kwargs), config.recompile_limit)
        outer_call = _this_thread.call
        _this_thread.call = call
        # `config.patch` defines a class each time, which costs more than a small block's graph.
        old_settings = {}
        for name, value in self._dynamo_settings().items():
            old_value = getattr(config, name)
            if old_value != value:
                old_settings[name] = old_value
                setattr(config, name, value)
        try:
            return forward.compiled_function(*args, **kwargs)
        except Exception:
            if call.error is None:
                raise
            raise call.error from None
        finally:
            _this_thread.call = outer_call
            for name, old_value in old_settings.items():
                setattr(config, name, old_value)

    def _dynamo_settings(self) -> dict[str, Any]:
        if self._compile_kwargs.get("recompile_limit") is not None:
            return _USER_LIMIT_SETTINGS
        return _FROZEN_SETTINGS if is_frozen() else _USUAL_SETTINGS
