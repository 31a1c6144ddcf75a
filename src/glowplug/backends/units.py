"""Warmup units: what a plan gives to the scheduler in `warmup/`."""

import traceback
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass

from glowplug.cache.base import BuildJob
from glowplug.cache.contents import Cache
from glowplug.cache.folders import cache_folder
from glowplug.errors import TrialError
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime


@dataclass(frozen=True)
class WarmupUnit:
    """Work to do before serving.

    Attributes:
        name: what reports call it.
        key: any hashable value. Units with equal keys run once.
        compile: does the work. It takes no arguments, and runs in the thread that calls `warm_up`.
    """

    name: str
    key: Hashable
    compile: Callable[[], object]


@dataclass(frozen=True)
class LoadBinaries:
    """A unit's `compile` that says what it needs, so that warmup can build that in parallel first.

    Attributes:
        runtime: what loads the Triton binaries. With None, as on a CPU, they are left out.
        binaries: the Triton binaries.
        scratch_bytes: a bound on the temporary memory of one call.
        decode: those of the binaries that a single token needs. They are built first.
        jobs: the compiling of any other compiler.
        try_out: runs the kernels once all is loaded. A `TrialError` from it makes selection give up
            the back end for this spec.
        recover: set by selection. It takes that error, and returns the next back end's unit.
        after_layers: it depends on the back ends of other units, so it runs after their trials.
    """

    runtime: Runtime | None
    binaries: tuple[Binary, ...] = ()
    scratch_bytes: int = 0
    _: KW_ONLY
    decode: tuple[Binary, ...] = ()
    jobs: tuple[BuildJob, ...] = ()
    try_out: Callable[[], None] | None = None
    recover: Callable[[TrialError], WarmupUnit] | None = None
    after_layers: bool = False

    def load(self, cache: Cache) -> WarmupUnit | None:
        """Load everything. Return the unit that has to run in this one's place, if any."""
        if self.runtime is not None:
            for binary in self.binaries:
                self.runtime.load(binary)
        for job in self.jobs:
            job.load(cache.store_of(job.store_type.prefix))
        if self.try_out is None:
            return None
        try:
            self.try_out()
        except TrialError as error:
            if self.recover is None:
                raise
            # The traceback keeps the trial's tensors alive, and repacking needs that memory.
            traceback.clear_frames((error.__cause__ or error).__traceback__)
            return self.recover(error)
        return None

    def __call__(self) -> None:
        """Run outside Glowplug's scheduler, as vLLM's does. Nothing is built in parallel."""
        folder = cache_folder()
        with ExitStack() as stack:
            stores = [
                stack.enter_context(store_type(folder).opened(for_sharing=False))
                for store_type in {job.store_type for job in self.jobs}
            ]
            replacement = self.load(Cache(folder, stores))
        if replacement is not None:
            replacement.compile()


@dataclass(frozen=True)
class AfterKernels:
    """The `compile` of a unit that runs layers, and so must come after all other units."""

    run: Callable[[], object]

    def __call__(self) -> None:
        self.run()


def waits_for_layers(unit: WarmupUnit) -> bool:
    """Whether the unit loads kernels that depend on which back ends pass their trials."""
    return isinstance(unit.compile, LoadBinaries) and unit.compile.after_layers
