"""Warmup units, and the serving sizes that they are built for."""

import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from glowplug.cache.entries import cache_folder
from glowplug.errors import TrialError
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec


@dataclass(frozen=True)
class WarmupUnit:
    """Work to do before serving. Units with equal keys run once."""

    name: str
    key: Hashable
    compile: Callable[[], object]


@dataclass(frozen=True)
class LoadBinaries:
    """The `compile` of a Triton unit. The scheduler reads `binaries` to build them in parallel.

    decode: those of them that a single token needs, which are built first.
    """

    runtime: Runtime
    binaries: tuple[Binary, ...]
    scratch_bytes: int
    decode: tuple[Binary, ...] = field(default=(), kw_only=True)

    def __call__(self) -> None:
        for binary in self.binaries:
            self.runtime.load(binary)


@dataclass(frozen=True)
class LoadBuckets(LoadBinaries):
    """The `compile` of a b12x unit. The scheduler first builds `buckets` in other processes.

    try_out: loads the buckets and, on a GPU, checks them. It raises `TrialError`.
    recover: takes that error, and returns the unit of the next back end or raises.
    """

    spec: Spec
    buckets: tuple[tuple[int, ...], ...]
    try_out: Callable[[], None]
    recover: Callable[[TrialError], WarmupUnit] | None = None

    def attempt(self) -> WarmupUnit | None:
        """Return the unit that has to run in this one's place, if any."""
        super().__call__()
        try:
            self.try_out()
        except TrialError as error:
            if self.recover is None:
                raise
            # The frames hold the trial's stand-ins, and repacking needs that memory.
            traceback.clear_frames((error.__cause__ or error).__traceback__)
            return self.recover(error)
        return None

    def __call__(self) -> None:
        from glowplug.backends.b12x.cache import b12x_folder

        with b12x_folder(cache_folder()):
            other = self.attempt()
        if other is not None:
            other.compile()


@dataclass(frozen=True)
class AfterKernels:
    """The `compile` of a unit that runs layers, and so must come after all other units."""

    run: Callable[[], object]

    def __call__(self) -> None:
        self.run()
