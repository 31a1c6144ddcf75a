"""`Fusion`, the `torch.compile` back end."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from glowplug._util.checks import check_flag
from glowplug.fusion.provider import FusedWarmupProvider
from glowplug.fusion.report import FusionReport, Match
from glowplug.fusion.rewrite import rewrite
from glowplug.layers import Linear

logger = logging.getLogger(__name__)


class Fusion:
    """A back end for `torch.compile` that fuses norms and gates with activation quantization.

    Where one of them computes the input of a quantizing `Linear`, one kernel does both, and the
    16-bit result is never written. The rewritten graph then goes to `backend`.

    Make the `Fusion` before calling `warm_up`: it sets up the model's `Linear` layers so that their
    fused kernels are built too.

    Args:
        model: The module that will be compiled.
        rms_norm: Fuse RMSNorm, and the residual addition before it.
        silu_mul: Fuse `silu(gate) * up`.
        backend: The `torch.compile` back end for the rewritten graph, as a name or a callable.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The model has no `glowplug.Linear`, or torch does not know `backend`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        rms_norm: bool = True,
        silu_mul: bool = True,
        backend: str | Callable[..., Any] = "inductor",
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        switches = {"rms_norm": rms_norm, "silu_mul": silu_mul}
        self._kinds = tuple(kind for kind, is_on in switches.items() if check_flag(kind, is_on))
        self._compile = _find_backend(backend)
        # By place in the model, so that compiling a place again does not count it again.
        self._matches: dict[Hashable, Match] = {}
        self._num_graphs = 0

        layers = [module for module in model.modules() if isinstance(module, Linear)]
        if not layers:
            raise ValueError(
                f"{type(model).__name__} has no glowplug.Linear to fuse with; convert it first"
            )
        if self._kinds:
            for layer in layers:
                # An earlier `Fusion` of the same model may still be in use.
                earlier_kinds = getattr(layer.b12x_warmup_provider, "kinds", ())
                kinds = tuple(sorted({*earlier_kinds, *self._kinds}))
                layer.b12x_warmup_provider = FusedWarmupProvider(kinds)

    @property
    def report(self) -> FusionReport:
        """What was fused and what was not, in all graphs that have been compiled so far."""
        matches = list(self._matches.values())
        return FusionReport(
            matches=tuple(match for match in matches if match.reason is None),
            skipped=tuple(match for match in matches if match.reason is not None),
            graphs=self._num_graphs,
        )

    def __call__(self, module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        """Rewrite one graph and compile it. `torch.compile` calls this."""
        # The caches of AOTAutograd and Inductor key on the rewritten graph, so no hit skips this.
        matches: dict[Hashable, Match] = {}
        occurrences: Counter[Hashable] = Counter()
        for submodule in module.modules():
            if not isinstance(submodule, GraphModule):
                continue
            for place, match in rewrite(submodule.graph, self._kinds):
                # A loop that is unrolled puts one place into the graph several times.
                occurrences[place] += 1
                matches[place, occurrences[place]] = match
                logger.debug("%s before %s: %s", match.kind, match.layers, match.reason or "fused")
            submodule.recompile()
        compiled = self._compile(module, inputs, **settings)
        self._matches |= matches
        self._num_graphs += 1
        return compiled

    def reset(self) -> None:
        """Drop Inductor's CUDA graphs along with their code. `torch.compiler.reset` calls this."""
        if self._compile is _compile_with_inductor and torch.cuda.is_initialized():
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


def _find_backend(backend: object) -> Callable[..., Any]:
    if callable(backend):
        return backend
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name or a callable, got {type(backend).__name__}")
    if backend == "inductor":
        return _compile_with_inductor
    if backend not in torch.compiler.list_backends(exclude_tags=()):
        raise ValueError(f"backend must be one of torch.compile's back ends, got {backend!r}")
    return torch._dynamo.lookup_backend(backend)


def _compile_with_inductor(
    module: GraphModule, inputs: Any, mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    """Turn `mode` and `options` into Inductor's config, as `torch.compile` does for Inductor."""
    from torch import _inductor as inductor

    config: dict[str, Any] = {}
    if mode:
        config |= inductor.list_mode_options(mode)
    if options:
        for name, value in options.items():
            config[name.replace("-", "_")] = value
    return inductor.compile(module, inputs, config)
