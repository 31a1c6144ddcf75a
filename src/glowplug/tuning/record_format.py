"""What tuning has found, and its JSON form. docs/deployment.md describes the format."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any

from glowplug._util import schema
from glowplug._util.files import MAX_FILE_BYTES, check_table, check_version, naming
from glowplug.backends.choices import Choice, Subject

VERSION = 1
# Far more than any plan has contests. It bounds the time that merging takes.
MAX_FINDINGS = 1024
_INT64_MAX = 2**63 - 1


@dataclass(frozen=True)
class Finding:
    """The winner of one contest. It may be the default.

    Attributes:
        choice: The winner.
        time_us: Its time.
        default_us: The default's time for the same calls.
    """

    choice: Choice
    time_us: float
    default_us: float


@dataclass(frozen=True)
class Tuned:
    """What tuning has found for one subject.

    Attributes:
        findings: One for each contest that was timed. Within a phase, no two ranges overlap.
        budget: The seconds that the whole search was given.
        max_tokens: The token limit of the warmup that searched.
        complete: The search ran out of candidates, and not out of time.
    """

    findings: tuple[Finding, ...]
    budget: float
    max_tokens: int
    complete: bool

    @property
    def choices(self) -> tuple[Choice, ...]:
        return tuple(finding.choice for finding in self.findings)


TunedBySubject = Mapping[Subject, Tuned]


@dataclass(frozen=True)
class _Entry:
    """The JSON object of one subject."""

    spec: str
    backend: str
    pinned: bool
    tuned: Tuned


@dataclass(frozen=True)
class _Document:
    subjects: list[_Entry]


def to_fields(tuned: TunedBySubject) -> dict[str, Any]:
    """Return the fields of the JSON object that `from_fields` reads back as `tuned`."""
    entries = [_Entry(*subject, _with_integer_settings(tuned[subject])) for subject in tuned]
    return {"version": VERSION, **asdict(_Document(entries))}


def _with_integer_settings(tuned: Tuned) -> Tuned:
    """A flag is stored as 0 or 1, which Python takes as equal to False or True."""
    findings = []
    for finding in tuned.findings:
        settings = tuple((name, int(value)) for name, value in finding.choice.settings)
        findings.append(replace(finding, choice=replace(finding.choice, settings=settings)))
    return replace(tuned, findings=tuple(findings))


def from_fields(fields: Mapping[str, Any]) -> dict[Subject, Tuned]:
    """Check a parsed JSON object, and return its content. Any fault raises `ValueError`."""
    # First, since a later version may have other fields.
    check_version("it", fields.get("version"), VERSION)
    document = schema.convert("a field is wrong", fields, _Document)
    found: dict[Subject, Tuned] = {}
    for entry in document.subjects:
        subject = Subject(entry.spec, entry.backend, entry.pinned)
        with naming(f"{subject.spec:.200}"):
            if subject in found:
                raise ValueError("it is listed twice")
            _check_tuned(entry.tuned)
        found[subject] = entry.tuned
    return found


def _check_tuned(tuned: Tuned) -> None:
    _check_amount("budget", tuned.budget)
    if not 1 <= tuned.max_tokens <= _INT64_MAX:
        raise ValueError(f"max_tokens is out of range: {tuned.max_tokens!s:.30}")
    if len(tuned.findings) > MAX_FINDINGS:
        raise ValueError(f"it has more than the limit of {MAX_FINDINGS} findings")
    for finding in tuned.findings:
        _check_amount("time_us", finding.time_us)
        _check_amount("default_us", finding.default_us)
        _check_choice(finding.choice)
    for lower, higher in pairwise(sorted(tuned.choices, key=_position)):
        if _overlap(lower, higher):
            raise ValueError(f"the ranges {_range_of(lower)} and {_range_of(higher)} overlap")


def _check_amount(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")


def _check_choice(choice: Choice) -> None:
    if not 1 <= choice.first <= choice.last <= _INT64_MAX:
        raise ValueError(f"{_range_of(choice)} is no range of token counts")
    if len(dict(choice.settings)) < len(choice.settings):
        raise ValueError(f"the range {_range_of(choice)} has a setting twice")
    for name, value in choice.settings:
        if abs(value) > _INT64_MAX:
            raise ValueError(f"the setting {name:.60} is out of range: {value!s:.30}")


def _range_of(choice: Choice) -> str:
    return f"{choice.first!s:.30}-{choice.last!s:.30}"


def _position(choice: Choice) -> tuple[str, int]:
    return choice.phase, choice.first


def _overlap(one: Choice, other: Choice) -> bool:
    return one.phase == other.phase and one.first <= other.last and other.first <= one.last


def merge(preferred: Tuned, other: Tuned) -> Tuned:
    """Return `preferred`, with the findings of `other` for the calls that it does not cover."""
    choices = preferred.choices
    extra = [
        finding
        for finding in other.findings
        if not any(_overlap(finding.choice, choice) for choice in choices)
    ]
    if not extra:
        return preferred
    findings = sorted([*preferred.findings, *extra], key=lambda each: _position(each.choice))
    return replace(preferred, findings=tuple(findings))


def encode(tuned: TunedBySubject) -> bytes:
    """Return `tuned` as JSON, to send to another rank."""
    return json.dumps(to_fields(tuned)).encode()


def decode(data: bytes) -> dict[Subject, Tuned]:
    """Read what `encode` gave. Any fault raises `ValueError`."""
    with naming("the measured choices"):
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
        try:
            parsed = json.loads(data)
        except RecursionError:
            raise ValueError("nested too deeply") from None
        return from_fields(check_table("the JSON", parsed))
