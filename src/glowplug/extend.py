"""What a third party needs to add a back end or a kernel. `docs/extending.md` is the guide."""

import torch

from glowplug._util.checks import check_dtype, resolve_device
from glowplug.backends.base import Backend, Plan, Refusal, Route
from glowplug.backends.choices import Choice, Contest
from glowplug.backends.layout import Layout
from glowplug.backends.units import LoadBinaries, WarmupUnit
from glowplug.bench.selfcheck import Outcome, check_in_this_process
from glowplug.cache.base import BuildJob, BuildResult, Store
from glowplug.cache.entries import EntryStore
from glowplug.jit.binary import Binary, Kernel
from glowplug.jit.guard import report_miss
from glowplug.jit.hooks import CompileHook
from glowplug.jit.launching import launch
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits
from glowplug.ops.samples import CallSize
from glowplug.selection import register_backend, registered_for_now, unregister_backend

__all__ = [
    "Backend",
    "BackendCheckError",
    "Binary",
    "Buffers",
    "BuildJob",
    "BuildResult",
    "CallSize",
    "Choice",
    "CompileHook",
    "Contest",
    "EntryStore",
    "Kernel",
    "Layout",
    "Limits",
    "LoadBinaries",
    "Outcome",
    "Plan",
    "Refusal",
    "Route",
    "Runtime",
    "Spec",
    "Store",
    "WarmupUnit",
    "check_backend",
    "launch",
    "register_backend",
    "report_miss",
    "unregister_backend",
]

_MAX_REASONS_SHOWN = 5


class BackendCheckError(AssertionError):
    """A back end failed `check_backend`. `outcomes` has every case, the passed ones too."""

    def __init__(self, message: str, outcomes: list[Outcome] | None = None) -> None:
        super().__init__(message)
        self.outcomes = outcomes or []


def check_backend(
    backend: str | Backend,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str = torch.bfloat16,
) -> list[Outcome]:
    """Compare a back end with the float32 references, on small layers of every op and format.

    These are the cases of `glowplug check`. Those that the back end refuses are skipped.

    Args:
        backend: a registered back end's name, or an instance, which need not be registered.
        device: where to run. By default the current GPU, else the CPU. Triton kernels run on the
            CPU only after `glowplug.testing.use_interpreter`.
        dtype: that of the activations.

    Returns:
        An outcome for each case, whose `status` is "passed" or "skipped".

    Raises:
        BackendCheckError: if a case raises or gives wrong values, or if all were refused.
    """
    device, dtype = resolve_device(device), check_dtype("dtype", dtype)
    if device.type == "meta":
        raise ValueError("the meta device computes no values, so nothing can be checked on it")
    with registered_for_now(backend) as name:
        outcomes = check_in_this_process(name, device, dtype)

    failed = [outcome for outcome in outcomes if outcome.status == "failed"]
    if failed:
        raise BackendCheckError(f"{name} failed {len(failed)} cases: {_reasons(failed)}", outcomes)
    if not any(outcome.status == "passed" for outcome in outcomes):
        raise BackendCheckError(f"{name} refused every case: {_reasons(outcomes)}", outcomes)
    return outcomes


def _reasons(outcomes: list[Outcome]) -> str:
    shown = outcomes[:_MAX_REASONS_SHOWN]
    return "".join(f"\n  {each.layer}, size {each.size}: {each.reason}" for each in shown)
