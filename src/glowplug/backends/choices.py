"""What tuning chooses between, and the choices that are in force in this process."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeVar

from glowplug._util.checks import MAX_COUNT
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.limits import Limits
from glowplug.ops.samples import CallSize
from glowplug.ops.spec import WeightedSpec, is_batch_invariant

T = TypeVar("T")

# The names of two kernels that can stand in for those of several back ends.
TRITON = "triton"
VENDOR = "vendor"
# No tile has fewer rows, so tuning treats this many tokens alike.
_SMALLEST_RANGE = 8


@dataclass(frozen=True)
class Choice:
    """What runs the calls of `first` to `last` tokens.

    Attributes:
        first: The smallest token count of a call, over all of its sequences.
        last: The largest.
        kernel: Whose kernel it is, such as "triton", "vendor" or "b12x".
        settings: That kernel's own options as pairs of a name and a value, such as a tile's sizes.
        phase: Tells apart calls with equal token counts, such as attention's "decode" and
            "prefill". The ranges of one phase must not overlap. GEMM and MoE leave it empty.
    """

    first: int
    last: int
    kernel: str
    settings: tuple[tuple[str, int], ...] = ()
    phase: str = ""


@dataclass(frozen=True)
class Contest:
    """One range of calls for which tuning picks a kernel.

    Attributes:
        default: What runs there until something faster is measured.
        sizes: The calls to time.
        quantized: Whether activations are quantized. That holds for every challenger too.
    """

    default: Choice
    sizes: tuple[CallSize, ...]
    quantized: bool = False


class Subject(NamedTuple):
    """The layers that a set of choices is for. It is plain text, so that it can be stored.

    Attributes:
        spec: The `repr` of their spec, and then the fields that it leaves out, where they are set.
        backend: The name of the back end that they select.
        pinned: They asked for that back end by name, so no other's kernel may run them.
    """

    spec: str
    backend: str
    pinned: bool

    @classmethod
    def of(cls, spec: Spec, backend: str, pinned: bool) -> "Subject":
        suffix = " batch-invariant" if is_batch_invariant(spec) else ""
        if isinstance(spec, WeightedSpec) and spec.group_size is not None:
            suffix += "".join(f" {name}={value}" for name, value in spec.group_fields.items())
        return cls(repr(spec) + suffix, backend, pinned)


ChoicesBySubject = Mapping[Subject, tuple[Choice, ...]]

_in_force: dict[Runtime | None, ChoicesBySubject] = {}


def token_ranges(boundaries: Iterable[int], limits: Limits) -> list[tuple[int, int]]:
    """Cut the token counts at each boundary, and then at each power of two above the first.

    A boundary is the last count of a range. Returns those ranges that start within `limits`.
    """
    cuts = {*boundaries, MAX_COUNT}
    smallest = min(*cuts, _SMALLEST_RANGE)
    cuts |= {2**power for power in range(MAX_COUNT.bit_length()) if 2**power >= smallest}
    ranges = [(before + 1, last) for before, last in pairwise([0, *sorted(cuts)])]
    return [(first, last) for first, last in ranges if first <= limits.tokens]


def overlay(ranges: Sequence[tuple[int, int, T]]) -> list[tuple[int, int, T]]:
    """Flatten ranges `(first, last, value)` that together cover every token count.

    Where they overlap, the later one counts. The result is disjoint and in rising order, and
    neighbours with equal values are joined.
    """
    ends = {end for first, last, _ in ranges for end in (first - 1, last)}
    flat: list[tuple[int, int, T]] = []
    start = 1
    for end in sorted(end for end in ends if 0 < end <= MAX_COUNT):
        value = next(value for first, last, value in reversed(ranges) if first <= end <= last)
        if flat and flat[-1][2] == value:
            start, _, _ = flat.pop()
        flat.append((start, end, value))
        start = end + 1
    return flat


def sizes_to_time(first: int, last: int, limits: Limits) -> tuple[CallSize, ...]:
    """Return both ends of a range, since a kernel may fill its last wave at only one of them."""
    return tuple(CallSize(tokens) for tokens in dict.fromkeys([first, min(last, limits.tokens)]))


def choices_in_force(runtime: Runtime | None) -> ChoicesBySubject:
    """Return the measured choices for a device. `selection.use_choices` sets them."""
    return _in_force.get(runtime, {})


def set_choices_in_force(runtime: Runtime, choices: ChoicesBySubject) -> None:
    _in_force[runtime] = dict(choices)
