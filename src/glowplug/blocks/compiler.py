"""Calls through `torch.compile` that `freeze` can see, and that never drop to eager unnoticed."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch._dynamo

from glowplug._util.checks import MAX_COUNT, dtype_name
from glowplug.blocks.forward import Forward
from glowplug.blocks.trees import tensors_in
from glowplug.jit.guard import is_frozen, report_miss

_SHOWN = 4
# torch counts graphs per function, so blocks that each need their own, as for an index into a KV
# cache, would use up its limits together. `_on_compile` counts per block instead.
_LIFTED: dict[str, Any] = {"recompile_limit": MAX_COUNT, "accumulated_recompile_limit": MAX_COUNT}
# Without these guards, a block with a hook on one of its modules takes the others' graph.
_GUARDED: dict[str, Any] = {"skip_nnmodule_hook_guards": False}


@dataclass
class _Call:
    """error: what `_on_compile` raised. Dynamo hands it on only as the text of its own."""

    forward: Forward
    inputs: Any
    limit: int
    error: Exception | None = None

    def __str__(self) -> str:
        tensors = tensors_in(self.inputs)
        shown = [f"{dtype_name(t.dtype)} {list(t.shape)}" for t in tensors[:_SHOWN]]
        mode = "gradients on" if torch.is_grad_enabled() else "no_grad"
        mode = "inference_mode" if torch.is_inference_mode_enabled() else mode
        return f"{', '.join(shown) or 'no tensors'}{', ...' * (len(tensors) > _SHOWN)} ({mode})"


class _Current(threading.local):
    call: _Call | None = None


_current = _Current()


def _on_compile(event: Any) -> None:
    """Dynamo calls this before it traces a frame, which includes the rest after a graph break."""
    if (call := _current.call) is None or event.callback_trigger.name != "DYNAMO":
        return
    forward, name = call.forward, type(call.forward.module).__name__
    try:
        report_miss(f"the block {name}", str(call))
        # The id is "frame/attempt", and a frame's first compile is no recompile.
        if not event.compile_id.endswith("/0"):
            forward.compiles += 1
            if forward.compiles == call.limit:
                warnings.warn(
                    f"one {name} has been recompiled {call.limit} times, now for {call}; pass "
                    "dynamic=True, or set TORCH_LOGS=recompiles to see why",
                    RuntimeWarning,
                    stacklevel=1,
                )
    except Exception as error:
        call.error = error
        raise


class Compiler:
    """The keyword arguments of `torch.compile` that a model's blocks share."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiler":
        """A copy of the back end would count as another, and compile again."""
        return self

    @property
    def why_no_offload(self) -> str | None:
        """What makes the graphs depend on weights that stay where they are."""
        options, mode = self._arguments.get("options") or {}, self._arguments.get("mode")
        if mode in ("reduce-overhead", "max-autotune"):
            return f"mode={mode!r}, which records CUDA graphs"
        if options.get("triton.cudagraphs") or self._arguments.get("backend") == "cudagraphs":
            return "CUDA graphs"
        return "freezing, which makes weights constants" if options.get("freezing") else None

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Check the arguments. Nothing is traced until the first call."""
        try:
            return torch.compile(function, **self._arguments)
        except RuntimeError as error:
            raise ValueError(f"torch.compile refuses these arguments: {error}") from error

    def run(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if forward.compiled is None:
            forward.compiled = self.compile(forward.function)
        config, callbacks = torch._dynamo.config, torch._dynamo.callback_handler
        # `torch.compiler.reset` drops all callbacks.
        if _on_compile not in callbacks.start_callbacks:
            callbacks.register_start_callback(_on_compile)
        settings = _LIFTED
        if self._arguments.get("recompile_limit") is not None:
            settings = {"fail_on_recompile_limit_hit": True, "suppress_errors": False}
        elif is_frozen():
            settings = {**settings, "suppress_errors": False}
        settings = settings | _GUARDED
        call, outer = _Call(forward, (args, kwargs), config.recompile_limit), _current.call
        _current.call = call
        # `config.patch` defines a class each time, which costs more than a small block's graph.
        before = {n: old for n, new in settings.items() if (old := getattr(config, n)) != new}
        for name in before:
            setattr(config, name, settings[name])
        try:
            return forward.compiled(*args, **kwargs)
        except Exception:
            if call.error is None:
                raise
            raise call.error from None
        finally:
            _current.call = outer
            for name, value in before.items():
                setattr(config, name, value)
