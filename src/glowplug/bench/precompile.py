"""Compile many layers' binaries in parallel, ahead of the cases that launch them one by one."""

from collections.abc import Iterable
from contextlib import suppress

from glowplug.decoder.planning import select_block
from glowplug.errors import NoBackendError
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.block import BlockSpec
from glowplug.ops.limits import Limits
from glowplug.selection import select_on
from glowplug.warmup import WarmupError, WarmupRegistry
from glowplug.warmup.run import Run
from glowplug.warmup.scheduler import run_units


def precompile(
    specs: Iterable[Spec | BlockSpec],
    runtime: Runtime,
    backend: str,
    limits: Limits,
    progress: bool | None,
) -> None:
    """Fill the cache. Unlike `warm_up`, which may try kernels out, this launches nothing.

    A layer that cannot be built says why when its case runs.
    """
    units = WarmupRegistry()
    for spec in dict.fromkeys(specs):
        with suppress(NoBackendError, ValueError):
            for layer in spec.layers if isinstance(spec, BlockSpec) else (spec,):
                units.add(select_on(layer, runtime, backend).warmup_unit(limits))
            if isinstance(spec, BlockSpec):
                fused = select_block(spec, runtime, backend).warmup_unit(limits)
                if fused is not None:
                    units.add(fused)
    with suppress(WarmupError):
        run_units(units.counted(), Run(progress=progress, builds_only=True))
