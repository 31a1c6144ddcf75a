"""What the torch back end's plans share."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from glowplug.backends.base import Buffers, Plan
from glowplug.backends.units import WarmupUnit
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.limits import Limits

S = TypeVar("S", bound=Spec)


def without_autocast(run: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keep to the layer's dtype, as the kernels do. The second argument of `run` is a tensor."""

    @wraps(run)
    def exact(plan: Plan, *arguments: Any) -> Tensor:
        kind = arguments[1].device.type
        if kind == "meta" or not torch.is_autocast_enabled(kind):
            return run(plan, *arguments)
        with torch.autocast(kind, enabled=False):
            return run(plan, *arguments)

    return exact


class TorchPlan(Plan, Generic[S]):
    def __init__(self, spec: S, runtime: Runtime | None) -> None:
        self.spec = spec
        self.runtime = runtime

    def warmup_unit(self, limits: Limits, buffers: Buffers | None = None) -> WarmupUnit:
        key = "torch", self.spec, self.runtime, limits.token_counts
        return WarmupUnit(f"torch {self.spec}", key, partial(self._load, limits, buffers))

    def _load(self, limits: Limits, buffers: Buffers | None) -> None:
        # Nothing compiles, but CUDA loads each of torch's and cuBLAS's kernels at its first use.
        if self.runtime is not None and self.runtime.on_gpu:
            with torch.no_grad():
                self.rehearse(limits, buffers, self.runtime.device)

    @abstractmethod
    def rehearse(self, limits: Limits, buffers: Buffers | None, device: torch.device) -> None:
        """Run the op on throwaway inputs."""
