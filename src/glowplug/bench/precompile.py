"""Compile many layers' binaries in parallel, ahead of the cases that launch them one by one."""

from collections.abc import Iterable
from contextlib import suppress

from glowplug.errors import NoBackendError
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.limits import Limits
from glowplug.parallel.ranks import RankGroup
from glowplug.selection import select_on
from glowplug.warmup import WarmupError, WarmupRegistry
from glowplug.warmup.run import Run
from glowplug.warmup.scheduler import run_units


def precompile(
    specs: Iterable[Spec], runtime: Runtime, backend: str, limits: Limits, progress: bool | None
) -> None:
    """Fill the cache. Unlike `warm_up`, which tries out b12x's kernels, this launches nothing.

    A layer that cannot be built says why when its case runs.
    """
    units = WarmupRegistry()
    for spec in dict.fromkeys(specs):
        with suppress(NoBackendError, ValueError):
            units.add(select_on(spec, runtime, backend).warmup_unit(limits))
    run = Run.of(jobs=None, cache_dir=None, progress=progress, team=RankGroup(None))
    run.builds_only = True
    with suppress(WarmupError):
        run_units(units.counted(), run)
