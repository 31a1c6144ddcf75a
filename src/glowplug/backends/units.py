"""Warmup units, and the serving sizes that they are built for."""

import traceback
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from glowplug.checks import MAX_COUNT, check_count
from glowplug.errors import TrialError
from glowplug.jit.binary import Binary
from glowplug.jit.cache import cache_folder
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec


@dataclass(frozen=True)
class B12xWarmupUnit:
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
    recover: Callable[[TrialError], B12xWarmupUnit] | None = None

    def attempt(self) -> B12xWarmupUnit | None:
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


def _check_sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        raise TypeError(f"capture sizes must be a list of integers, got {sizes!r:.60}")
    return tuple(check_count("a capture size", size, -MAX_COUNT) for size in sizes)


def b12x_warmup_token_counts(
    *, max_tokens: int, cudagraph_capture_sizes: Iterable[int] = ()
) -> tuple[int, ...]:
    """Return 1, each positive capture size and a positive `max_tokens`, sorted, without repeats."""
    largest = check_count("max_tokens", max_tokens, -MAX_COUNT)
    return _token_counts(largest, _check_sizes(cudagraph_capture_sizes))


@lru_cache(maxsize=16)
def _token_counts(largest: int, sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(count for count in {1, largest, *sizes} if count > 0))


@dataclass(frozen=True)
class Limits:
    """The largest calls that warmup prepares for."""

    max_tokens: int = 8192
    cudagraph_capture_sizes: tuple[int, ...] = ()
    max_seqs: int = 256
    max_seq_len: int = 32768

    def __post_init__(self) -> None:
        for name in ("max_tokens", "max_seqs", "max_seq_len"):
            object.__setattr__(self, name, check_count(name, getattr(self, name)))
        sizes = _check_sizes(self.cudagraph_capture_sizes)
        object.__setattr__(self, "cudagraph_capture_sizes", sizes)

    @property
    def token_counts(self) -> tuple[int, ...]:
        return _token_counts(self.max_tokens, self.cudagraph_capture_sizes)

    @property
    def tokens(self) -> int:
        """The most tokens in one call: a capture size may exceed `max_tokens`."""
        return self.token_counts[-1]


def widest(limits: Sequence[Limits]) -> Limits:
    """Return the least limits that cover all of these."""
    return Limits(
        max(each.max_tokens for each in limits),
        tuple(dict.fromkeys(size for each in limits for size in each.cudagraph_capture_sizes)),
        max(each.max_seqs for each in limits),
        max(each.max_seq_len for each in limits),
    )
