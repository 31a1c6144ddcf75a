"""Compile a model's binaries while its weights are still being read."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch

from glowplug.decoder.planning import select_block
from glowplug.jit.guard import is_frozen
from glowplug.jit.runtime import runtime_for
from glowplug.ops import Spec
from glowplug.ops.block import BlockSpec
from glowplug.ops.limits import Limits
from glowplug.selection import BackendChoice, select_on
from glowplug.warmup import history
from glowplug.warmup.background import WarmupHandle
from glowplug.warmup.measured import MeasuredChoices
from glowplug.warmup.registry import WarmupRegistry
from glowplug.warmup.report import WarmupReport
from glowplug.warmup.roster import Roster
from glowplug.warmup.run import Run
from glowplug.warmup.scheduler import run_units

# By model, the building that began with its loading.
head_starts: WeakKeyDictionary[torch.nn.Module, WarmupHandle] = WeakKeyDictionary()


def start_building(
    specs: Iterable[Spec | BlockSpec], device: torch.device, backend: BackendChoice
) -> WarmupHandle | None:
    """Fill the cache for these layers and blocks on another thread, if `device` needs binaries."""
    runtime = runtime_for(device)
    if runtime is None or not runtime.compiles or is_frozen():
        return None
    distinct_specs = list(dict.fromkeys(specs))
    run = Run(progress=False, builds_only=True)
    roster = Roster()
    for spec in distinct_specs:
        roster.add(spec, runtime, backend)
    # Equal layers that are warm may be serving, and this would not load their new kernels.
    if not history.has_warmed_any_of(roster):
        # On this thread, so that the layers have their measured choices from the start.
        choices = MeasuredChoices(roster, run)
        choices.read()
        choices.put_in_force()

    def build() -> WarmupReport:
        units = WarmupRegistry()
        for spec in distinct_specs:
            if not isinstance(spec, BlockSpec):
                units.add(select_on(spec, runtime, backend).warmup_unit(Limits()))
            elif unit := select_block(spec, runtime, backend).warmup_unit(Limits()):
                units.add(unit)
        return run_units(units.counted(), run)

    return WarmupHandle(build, run)


def cancel_head_start(model: torch.nn.Module) -> None:
    """Stop the building that began with the model's loading, since its warmup takes over."""
    handle = head_starts.pop(model, None)
    if handle is not None:
        handle.cancel()
