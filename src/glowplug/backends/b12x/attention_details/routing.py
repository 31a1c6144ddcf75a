"""Which attention calls b12x takes under `backend="auto"`. Triton takes the others.

A call's size is its number of sequences in decode, and its number of tokens in prefill.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

from glowplug._util.checks import MAX_COUNT
from glowplug._util.integers import ceil_div
from glowplug.backends.b12x.attention_details.buckets import decode_sizes, extend_sizes
from glowplug.backends.b12x.base import B12X
from glowplug.backends.base import Refusal, Route
from glowplug.backends.choices import TRITON, Choice
from glowplug.ops import AttentionSpec

DECODE = "decode"
PREFILL = "prefill"
# Unmeasured. Outside a CUDA graph, b12x's host code takes many times as long as a Triton launch.
# Only in a longer prefill has a layer enough work on the GPU to hide that.
SHORT_PREFILL_TOKENS = 512

# What b12x's planner assumes of its decode kernel.
_SPLIT_HEAD_DIMS = (128, 256)
_HEADS_PER_PROGRAM = 16
_PROGRAMS_PER_SM = 2
# It may plan for one program per SM with these heads, or with an FP8 cache and so few sequences.
_WIDE_HEAD_DIM = 256
_FEW_FP8_SEQS = 4


def most_split_seqs(spec: AttentionSpec, sm_count: int) -> int:
    """Return the largest decode bucket whose keys b12x splits across SMs, or 0 if there is none.

    b12x's planner answers only on a GPU, and warmup also runs without one. So this follows its main
    rule: the GPU must hold two programs for each tile of heads. Where b12x has special cases, this
    errs on the small side.
    """
    if spec.head_dim not in _SPLIT_HEAD_DIMS:
        return 0
    programs_per_seq = spec.num_kv_heads * ceil_div(spec.group_size, _HEADS_PER_PROGRAM)
    most_seqs = 0
    for seqs in decode_sizes(sm_count):
        one_per_sm = spec.head_dim == _WIDE_HEAD_DIM or (spec.fp8_cache and seqs <= _FEW_FP8_SEQS)
        resident_programs = sm_count if one_per_sm else _PROGRAMS_PER_SM * sm_count
        if 2 * seqs * programs_per_seq > resident_programs:
            break
        most_seqs = seqs
    return most_seqs


@dataclass(frozen=True)
class Routing:
    """The sizes that b12x takes, by default or by a measured choice.

    Attributes:
        most_split_seqs: By default, b12x decodes up to this many sequences.
        choices: Each covers whole buckets. Where two overlap, the first counts.
    """

    most_split_seqs: int
    choices: tuple[Choice, ...] = ()

    def kernel_at(self, phase: str, size: int) -> str:
        """Return whose kernel runs a call of this size inside a CUDA graph."""
        for choice in self.choices:
            if choice.phase == phase and choice.first <= size <= choice.last:
                return choice.kernel
        if phase == DECODE:
            return B12X if size <= self.most_split_seqs else TRITON
        return B12X if size > SHORT_PREFILL_TOKENS else TRITON

    def with_choices(self, choices: Sequence[Choice]) -> Self:
        """Return a routing in which `choices` come before the present ones."""
        for choice in choices:
            check_choice(choice)
        return replace(self, choices=(*choices, *self.choices))

    def routes(self, split_len: int) -> tuple[Route, ...]:
        """`split_len` is the most new tokens of a sequence for which Triton splits the keys."""
        decode = "decode on Triton"
        if sizes := self._describe_b12x_sizes(DECODE):
            decode = f"decode on b12x in a CUDA graph of {sizes} sequences, otherwise on Triton"
        prefill = "prefill on Triton"
        if sizes := self._describe_b12x_sizes(PREFILL):
            prefill = f"prefill on b12x in a batch of {sizes} tokens, otherwise on Triton"

        routes = [Route(1, 1, activations="a16", method=decode)]
        if split_len > 1:
            method = "Triton's decode, keys split across SMs"
            routes.append(Route(2, split_len, activations="a16", method=method))
        routes.append(Route(max(split_len, 1) + 1, None, activations="a16", method=prefill))
        return tuple(routes)

    def notes(self) -> tuple[str, ...]:
        no_split = "b12x does not split this layer's keys across SMs"
        if self.most_split_seqs > 0:
            no_split += f" for more than {self.most_split_seqs} sequences"
        return (
            f"outside a CUDA graph, Triton takes decode and batches of up to "
            f"{SHORT_PREFILL_TOKENS} tokens, since b12x's host code is slow",
            no_split,
            "Triton takes caches whose pages are not contiguous, and calls beyond warmup",
        )

    def _describe_b12x_sizes(self, phase: str) -> str:
        """Return words such as "1-4 or 17+", or none if b12x takes no call of this phase."""
        cuts = {0, self.most_split_seqs, SHORT_PREFILL_TOKENS, MAX_COUNT}
        for choice in self.choices:
            cuts |= {choice.first - 1, choice.last}
        ranges: list[tuple[int, int]] = []
        for before, last in pairwise(sorted(cuts)):
            if self.kernel_at(phase, last) != B12X:
                continue
            first = before + 1
            if ranges and ranges[-1][1] == before:
                first, _ = ranges.pop()
            ranges.append((first, last))
        return " or ".join(_describe_range(first, last) for first, last in ranges)


def _describe_range(first: int, last: int) -> str:
    if last == MAX_COUNT:
        return f"{first}+"
    return str(first) if first == last else f"{first}-{last}"


def check_choice(choice: Choice) -> None:
    """Raise `Refusal` unless this moves whole buckets to b12x or Triton. It may be from a file."""
    if choice.phase not in (DECODE, PREFILL):
        raise Refusal(f"attention has no phase {choice.phase!r:.40}")
    if choice.kernel not in (B12X, TRITON):
        raise Refusal(f"b12x cannot hand attention to {choice.kernel!r:.40}")
    if choice.settings:
        raise Refusal("b12x's attention has no settings")
    sizes = decode_sizes if choice.phase == DECODE else extend_sizes
    ends = {0, *sizes(MAX_COUNT), MAX_COUNT}
    has_whole_buckets = choice.first - 1 in ends and choice.last in ends
    if not (has_whole_buckets and 1 <= choice.first <= choice.last <= MAX_COUNT):
        raise Refusal(f"{choice.first}-{choice.last} is no range of b12x's {choice.phase} buckets")
