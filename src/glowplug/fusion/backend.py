"""`Fusion`, the `torch.compile` back end."""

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


class Fusion:
    """A back end for `torch.compile` that fuses, and then hands the graph to `backend`.

    It also sets the `Linear` layers of `model` up so that `warm_up` builds the fused kernels.

    rms_norm: fuse RMSNorm, and the residual addition before it, with activation quantization.
    silu_mul: likewise `silu(gate) * up`.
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
        self._kinds = tuple(name for name, on in switches.items() if check_flag(name, on))
        self._compile = _find_backend(backend)
        self._found: dict[Hashable, Match] = {}
        self._graphs = 0
        layers = [module for module in model.modules() if isinstance(module, Linear)]
        if not layers:
            raise ValueError(
                f"{type(model).__name__} has no glowplug.Linear to fuse with; convert it first"
            )
        for layer in layers if self._kinds else ():
            kinds = {*getattr(layer.b12x_warmup_provider, "kinds", ()), *self._kinds}
            layer.b12x_warmup_provider = FusedWarmupProvider(tuple(sorted(kinds)))

    @property
    def report(self) -> FusionReport:
        """The matches in all that has been compiled so far."""
        found = list(self._found.values())
        fused = tuple(match for match in found if match.reason is None)
        return FusionReport(fused, tuple(m for m in found if m.reason is not None), self._graphs)

    def __call__(self, module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        # This comes before every cache of AOTAutograd and Inductor, which key on its result.
        found: dict[Hashable, Match] = {}
        repeats: Counter[Hashable] = Counter()
        for part in module.modules():
            if isinstance(part, GraphModule):
                for place, match in rewrite(part.graph, self._kinds):
                    repeats[place] += 1
                    found[place, repeats[place]] = match
                part.recompile()
        compiled = self._compile(module, inputs, **settings)
        self._found |= found
        self._graphs += 1
        return compiled

    def reset(self) -> None:
        """`torch.compiler.reset` calls this. Inductor's CUDA graphs must go with their code."""
        if self._compile is _inductor and torch.cuda.is_initialized():
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


def _find_backend(backend: Any) -> Callable[..., Any]:
    if callable(backend):
        return backend
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name or a callable, got {type(backend).__name__}")
    if backend == "inductor":
        return _inductor
    if backend not in torch.compiler.list_backends(exclude_tags=()):
        raise ValueError(f"backend must be one of torch.compile's back ends, got {backend!r}")
    return torch._dynamo.lookup_backend(backend)


def _inductor(
    module: GraphModule, inputs: Any, mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    from torch import _inductor as inductor

    patches = dict(inductor.list_mode_options(mode)) if mode else {}
    patches |= {name.replace("-", "_"): value for name, value in (options or {}).items()}
    return inductor.compile(module, inputs, patches)
