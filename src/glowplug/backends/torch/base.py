"""What the torch back end's plans share."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor

from glowplug.backends.base import Plan
from glowplug.backends.units import WarmupUnit
from glowplug.jit.runtime import Runtime
from glowplug.ops import OPS, Spec
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits
from glowplug.ops.samples import RandomTensors

S = TypeVar("S", bound=Spec)
Run = TypeVar("Run", bound=Callable[..., Any])


def without_autocast(run: Run) -> Run:
    """Make a plan's `run` keep to the layer's dtype under `torch.autocast`, as the kernels do."""

    @wraps(run)
    def wrapper(
        plan: Plan, buffers: Buffers, first_input: Tensor, *others: Any, **options: Any
    ) -> Any:
        device_type = first_input.device.type
        if device_type == "meta" or not torch.is_autocast_enabled(device_type):
            return run(plan, buffers, first_input, *others, **options)
        with torch.autocast(device_type, enabled=False):
            return run(plan, buffers, first_input, *others, **options)

    return cast(Run, wrapper)


class TorchPlan(Plan, Generic[S]):
    """A plan in plain torch. A subclass defines `run`.

    Nothing compiles, but CUDA loads each of torch's and cuBLAS's kernels at its first use. So on
    a GPU, warmup runs the op on throwaway inputs.
    """

    spec: S
    runtime: Runtime | None
    is_fallback = True

    def warmup_unit(self, limits: Limits, buffers: Buffers | None = None) -> WarmupUnit:
        return WarmupUnit(
            name=f"torch {self.spec}",
            key=("torch", self.spec, self.runtime, limits.token_counts),
            compile=partial(self._warm_up, limits, buffers),
        )

    def _warm_up(self, limits: Limits, buffers: Buffers | None) -> None:
        if self.runtime is not None and self.runtime.on_gpu:
            with torch.no_grad():
                self.load_kernels(limits, buffers, self.runtime.device)

    def load_kernels(self, limits: Limits, buffers: Buffers | None, device: torch.device) -> None:
        """Run the op on throwaway inputs: by default, once on a sample of one token.

        `buffers` is None when a spec is warmed without its layer. A plan whose `run` reads buffers
        must therefore override this, and make stand-ins for them.
        """
        op = OPS[self.spec.op]
        inputs = op.sample_inputs(self.spec, op.typical_size(1), RandomTensors(device))
        self.run({} if buffers is None else buffers, *inputs)
