"""What tuning found, as a warmup's report gives it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from glowplug._util.checks import MAX_COUNT
from glowplug._util.text import printable
from glowplug.backends.choices import Choice


@dataclass(frozen=True)
class ChoiceReport:
    """The winner for one range of calls. Each time is a geometric mean over the timed sizes.

    Attributes:
        layer: The layers' spec.
        choice: The range, and the kernel that runs it.
        time_us: The winner's time.
        default_us: The default's time.
        changed: The winner is not the default.
        measured_now: This warmup measured it, and not an earlier one.
    """

    layer: str
    choice: Choice
    time_us: float
    default_us: float
    changed: bool
    measured_now: bool

    def __str__(self) -> str:
        outcome = f"was {self.default_us:.1f} us" if self.changed else "the default"
        when = "now" if self.measured_now else "earlier"
        times = f"{self.time_us:.1f} us, {outcome}, measured {when}"
        return printable(f"{self.layer}, {describe_choice(self.choice)}: {times}")


@dataclass(frozen=True)
class DroppedCandidate:
    """A candidate that did not compile, did not fit, raised or gave a wrong answer."""

    layer: str
    choice: Choice
    reason: str

    def __str__(self) -> str:
        return printable(f"{self.layer}, {describe_choice(self.choice)}: dropped: {self.reason}")


@dataclass
class TuningReport:
    """The measured choices that a warmup put in force. `str` gives a line for each.

    Attributes:
        budget: The `tune` argument, or None.
        seconds: How long this process searched.
        timed: How many candidates it timed, defaults included.
        compiled: How many binaries it compiled for them.
        complete: With `tune`, whether no range of calls has a candidate left to try.
        not_timed: Why `tune` was ignored, if there was something left to time.
        choices: The winner of each range within the limits that has been measured.
        dropped: The candidates that this process dropped.
    """

    budget: float | None = None
    seconds: float = 0.0
    timed: int = 0
    compiled: int = 0
    complete: bool = False
    not_timed: str | None = None
    choices: list[ChoiceReport] = field(default_factory=list)
    dropped: list[DroppedCandidate] = field(default_factory=list)

    def summary(self) -> str:
        """Return the counts, in one line."""
        now = len([each for each in self.choices if each.measured_now])
        changed = len([each for each in self.choices if each.changed])
        earlier = len(self.choices) - now
        text = f"{now} choices measured now and {earlier} earlier, {changed} changed"
        if self.timed or self.dropped:
            counts = f"{self.timed} candidates timed and {len(self.dropped)} dropped"
            text += f"; {counts} in {self.seconds:.1f} s"
        if self.not_timed is not None:
            text += f"; tune was ignored, since {self.not_timed}"
        return text

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        values = asdict(self)
        for entry in *values["choices"], *values["dropped"]:
            entry["choice"]["settings"] = dict(entry["choice"]["settings"])
        return values | {"seconds": round(self.seconds, 3)}

    def __str__(self) -> str:
        return "\n".join(map(str, [*self.choices, *self.dropped, self.summary()]))


def describe_choice(choice: Choice) -> str:
    """Return words such as "9-16 tokens on triton (block_m=16, warps=4)"."""
    settings = ", ".join(f"{name}={value}" for name, value in choice.settings)
    return f"{describe_calls(choice)} on {choice.kernel}" + (f" ({settings})" if settings else "")


def describe_calls(choice: Choice) -> str:
    """Return words such as "9-16 tokens", "decode" or "prefill of 513+ tokens"."""
    calls = [choice.phase] if choice.phase else []
    if choice.last < MAX_COUNT:
        calls.append(f"{choice.first}-{choice.last} tokens")
    elif choice.first > 1 or not calls:
        calls.append(f"{choice.first}+ tokens")
    return " of ".join(calls)
