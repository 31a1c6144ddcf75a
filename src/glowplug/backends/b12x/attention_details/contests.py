"""What tuning may choose for an attention layer on b12x: each bucket's kernel, and Triton's tiles.

Triton has one variant for a whole phase, so its range overlaps those of all buckets. The ranges of
one phase must not overlap. So the contests for Triton's tiles are given phases of their own.
"""

from dataclasses import replace
from itertools import pairwise

from glowplug._util.integers import ceil_div
from glowplug.backends.b12x.attention_details.buckets import decode_sizes, extend_sizes
from glowplug.backends.b12x.attention_details.routing import DECODE, PREFILL, Routing
from glowplug.backends.choices import TRITON, Choice, Contest
from glowplug.backends.triton.attention import TritonAttention
from glowplug.ops.limits import Limits
from glowplug.ops.samples import CallSize

_ON_TRITON = " on Triton"
# A timed decode batch has this context, unless its cache would then hold too many keys.
_DECODE_CONTEXT = 4096
_MAX_DECODE_KEYS = 2**17


def list_contests(routing: Routing, triton: TritonAttention, limits: Limits) -> list[Contest]:
    """Return a contest for each bucket size, and those of `triton` that a call would reach."""
    contests = _decode_contests(routing, limits) + _prefill_contests(routing, triton, limits)
    for contest in triton.contests(limits):
        # Triton's own sizes may run on b12x, where a tile makes no difference.
        sizes_on_triton = [
            each.sizes
            for each in contests
            if each.default.phase == contest.default.phase and each.default.kernel == TRITON
        ]
        if sizes_on_triton:
            # The smallest decode batch is the most common. The longest prefill gains the most.
            sizes = sizes_on_triton[0 if contest.default.phase == DECODE else -1]
            contests.append(Contest(from_triton(contest.default), sizes))
    return contests


def is_for_triton(choice: Choice) -> bool:
    """Whether this chooses Triton's tiles. It then moves no call between b12x and Triton."""
    return choice.kernel == TRITON and bool(choice.settings)


def to_triton(choice: Choice) -> Choice:
    return replace(choice, phase=choice.phase.removesuffix(_ON_TRITON))


def from_triton(choice: Choice) -> Choice:
    return replace(choice, phase=choice.phase + _ON_TRITON)


def _decode_contests(routing: Routing, limits: Limits) -> list[Contest]:
    contests = []
    most_seqs = min(limits.max_seqs, limits.tokens)
    for before, last in pairwise([0, *decode_sizes(most_seqs)]):
        seqs = min(last, most_seqs)
        context = min(_DECODE_CONTEXT, limits.max_seq_len, ceil_div(_MAX_DECODE_KEYS, seqs))
        default = Choice(before + 1, last, routing.kernel_at(DECODE, last), phase=DECODE)
        contests.append(Contest(default, (CallSize(tokens=1, seqs=seqs, context=context),)))
    return contests


def _prefill_contests(routing: Routing, triton: TritonAttention, limits: Limits) -> list[Contest]:
    """Each is timed on the fewest prompts that fill its bucket."""
    contests = []
    for before, last in pairwise([0, *extend_sizes(limits.tokens)]):
        tokens = min(last, limits.tokens)
        seqs = min(ceil_div(tokens, limits.max_seq_len), limits.max_seqs)
        prompt = min(tokens // seqs, limits.max_seq_len)
        b12x_can_take_it = prompt > max(triton.split_len, 1) and seqs * prompt > before
        if b12x_can_take_it:
            default = Choice(before + 1, last, routing.kernel_at(PREFILL, last), phase=PREFILL)
            contests.append(Contest(default, (CallSize(tokens=prompt, seqs=seqs, context=prompt),)))
    return contests
