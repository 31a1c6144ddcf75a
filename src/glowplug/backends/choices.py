"""What tuning chooses between, and the choices that are in force in this process."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.samples import CallSize


@dataclass(frozen=True)
class Choice:
    """What runs the calls of `first` to `last` tokens.

    Attributes:
        first: The smallest token count of a call, over all of its sequences.
        last: The largest.
        kernel: Whose kernel it is, such as "triton", "vendor" or "b12x".
        settings: That kernel's own options as pairs of a name and a value, such as a tile's sizes.
        phase: For attention, "decode" or "prefill". Other ops leave it empty.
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
        spec: The `repr` of their spec.
        backend: The name of the back end that they select.
        pinned: They asked for that back end by name, so no other's kernel may run them.
    """

    spec: str
    backend: str
    pinned: bool

    @classmethod
    def of(cls, spec: Spec, backend: str, pinned: bool) -> "Subject":
        return cls(repr(spec), backend, pinned)


ChoicesBySubject = Mapping[Subject, tuple[Choice, ...]]

_in_force: dict[Runtime | None, ChoicesBySubject] = {}


def choices_in_force(runtime: Runtime | None) -> ChoicesBySubject:
    """Return the measured choices for a device. `selection.use_choices` sets them."""
    return _in_force.get(runtime, {})


def set_choices_in_force(runtime: Runtime, choices: ChoicesBySubject) -> None:
    _in_force[runtime] = dict(choices)
