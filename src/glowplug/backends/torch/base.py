"""Warmup for the torch back end."""

from abc import abstractmethod
from functools import partial
from typing import Generic, TypeVar

import torch

from glowplug.backends.protocol import Plan
from glowplug.backends.units import B12xWarmupUnit, Limits
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec

S = TypeVar("S", bound=Spec)


class TorchPlan(Plan, Generic[S]):
    def __init__(self, spec: S, runtime: Runtime | None) -> None:
        self.spec = spec
        self.runtime = runtime

    def warmup_unit(self, limits: Limits) -> B12xWarmupUnit:
        key = "torch", self.spec, self.runtime, limits.token_counts
        return B12xWarmupUnit(f"torch {self.spec}", key, partial(self._load, limits))

    def _load(self, limits: Limits) -> None:
        # Nothing compiles, but CUDA loads each of torch's and cuBLAS's kernels at its first use.
        if self.runtime is not None and self.runtime.on_gpu:
            with torch.no_grad():
                self.rehearse(limits, self.runtime.device)

    @abstractmethod
    def rehearse(self, limits: Limits, device: torch.device) -> None:
        """Run the op on throwaway tensors."""
