"""The largest calls that a server makes, which is what warmup prepares for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from glowplug._util.checks import MAX_COUNT, check_count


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
