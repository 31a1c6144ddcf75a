"""The largest calls that a server makes, which is what warmup prepares for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from glowplug._util.checks import MAX_COUNT, check_count


def b12x_warmup_token_counts(
    *, max_tokens: int, cudagraph_capture_sizes: Iterable[int] = ()
) -> tuple[int, ...]:
    """Return the token counts that a server warms up for, as vLLM's function of this name does.

    Args:
        max_tokens: The most tokens in one call.
        cudagraph_capture_sizes: The token counts at which CUDA graphs are captured.

    Returns:
        1, each positive capture size and a positive `max_tokens`, sorted and without repeats.

    Raises:
        TypeError: A count is not an integer, or the capture sizes are not a list.
        ValueError: A count does not fit in 32 bits.
    """
    max_tokens = check_count("max_tokens", max_tokens, minimum=-MAX_COUNT)
    return _token_counts(max_tokens, _check_capture_sizes(cudagraph_capture_sizes))


def _check_capture_sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    """Sizes of zero or less are allowed here, and ignored by `_token_counts`."""
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        raise TypeError(f"capture sizes must be a list of integers, got {sizes!r:.60}")
    return tuple(check_count("a capture size", size, minimum=-MAX_COUNT) for size in sizes)


# Every layer of a model asks for the same counts.
@lru_cache(maxsize=16)
def _token_counts(max_tokens: int, capture_sizes: tuple[int, ...]) -> tuple[int, ...]:
    counts = {1, max_tokens, *capture_sizes}
    return tuple(sorted(count for count in counts if count > 0))


@dataclass(frozen=True)
class Limits:
    """The largest calls that warmup prepares for.

    Attributes:
        max_tokens: The most tokens in one call.
        cudagraph_capture_sizes: The token counts at which CUDA graphs are captured.
        max_seqs: The most sequences in one attention call.
        max_seq_len: The most tokens in one sequence, cached ones included.
    """

    max_tokens: int = 8192
    cudagraph_capture_sizes: tuple[int, ...] = ()
    max_seqs: int = 256
    max_seq_len: int = 32768

    def __post_init__(self) -> None:
        for name in ("max_tokens", "max_seqs", "max_seq_len"):
            object.__setattr__(self, name, check_count(name, getattr(self, name)))
        sizes = _check_capture_sizes(self.cudagraph_capture_sizes)
        object.__setattr__(self, "cudagraph_capture_sizes", sizes)

    @property
    def token_counts(self) -> tuple[int, ...]:
        """1, each capture size and `max_tokens`, sorted and without repeats."""
        return _token_counts(self.max_tokens, self.cudagraph_capture_sizes)

    @property
    def tokens(self) -> int:
        """The most tokens in one call: a capture size may exceed `max_tokens`."""
        return self.token_counts[-1]


def widest(limits: Sequence[Limits]) -> Limits:
    """Return the least limits that cover all of these."""
    capture_sizes = [size for each in limits for size in each.cudagraph_capture_sizes]
    return Limits(
        max_tokens=max(each.max_tokens for each in limits),
        cudagraph_capture_sizes=tuple(dict.fromkeys(capture_sizes)),
        max_seqs=max(each.max_seqs for each in limits),
        max_seq_len=max(each.max_seq_len for each in limits),
    )
