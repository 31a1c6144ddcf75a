"""The part of `glowplug explain` on the choices that tuning has measured."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from glowplug._util.checks import MAX_COUNT
from glowplug.backends.choices import TRITON, ChoicesBySubject
from glowplug.cli.output import print_line, print_table
from glowplug.decoder.planning import select_block
from glowplug.errors import NoBackendError
from glowplug.jit.runtime import Runtime
from glowplug.models import ModelSpecs
from glowplug.ops import GemmSpec
from glowplug.selection import BackendChoice, Selection, select_on
from glowplug.tuning.record_format import Finding, TunedBySubject
from glowplug.tuning.report import describe_calls


@dataclass(frozen=True)
class _Measured:
    """A finding that is in force.

    joined: It is for a fused block's product that joins several layers, and not for one layer.
    """

    selection: Selection
    joined: bool
    finding: Finding

    def to_dict(self) -> dict[str, Any]:
        spec, choice = self.selection.spec, self.finding.choice
        return {
            "op": spec.op,
            "spec": spec.to_dict(),
            "joined": self.joined,
            **asdict(choice),
            "last": None if choice.last >= MAX_COUNT else choice.last,
            "settings": dict(choice.settings),
            "time_us": self.finding.time_us,
            "default_us": self.finding.default_us,
        }

    def to_row(self) -> list[object]:
        finding, choice = self.finding, self.finding.choice
        layer = f"joined {self.selection.spec}" if self.joined else str(self.selection.spec)
        settings = " ".join(f"{name}={value}" for name, value in choice.settings)
        kernel = f"{choice.kernel} {settings}".rstrip()
        times = f"{finding.time_us:.1f} us", f"{finding.default_us:.1f} us"
        return [layer, describe_calls(choice), *times, kernel]


class ChoicesExplanation:
    """Which of the `stored` findings the model's layers and blocks follow on `runtime`."""

    def __init__(
        self, model: ModelSpecs, runtime: Runtime, backend: BackendChoice, stored: TunedBySubject
    ) -> None:
        self._target = runtime.target
        self._measured: list[_Measured] = []
        for selection, joined in _selections(model, runtime, backend):
            # A plan may have refused its stored choices. It has then warned, and has none.
            if selection.measured and selection.subject in stored:
                findings = stored[selection.subject].findings
                self._measured += [_Measured(selection, joined, each) for each in findings]

    @property
    def followed(self) -> ChoicesBySubject:
        """The stored choices that the model uses, without those that a plan has refused."""
        return {each.selection.subject: each.selection.measured for each in self._measured}

    def to_dict(self) -> dict[str, Any]:
        return {"measured_choices": [each.to_dict() for each in self._measured]}

    def print(self) -> None:
        if not self._measured:
            print_line(f"Choices measured on {self._target}: none, so all are defaults")
            return
        print_line(f"Choices measured on {self._target}; all others are defaults:")
        print()
        header = ("layer", "calls", "time", "default's time", "kernel")
        print_table(header, [each.to_row() for each in self._measured])


def _selections(
    model: ModelSpecs, runtime: Runtime, backend: BackendChoice
) -> Iterator[tuple[Selection, bool]]:
    """Yield the selection of each layer and of each joined product, and whether it is joined."""
    for spec in dict.fromkeys(group.spec for group in model.layers):
        with suppress(NoBackendError):
            yield select_on(spec, runtime, backend), False
    joined_specs: list[GemmSpec] = []
    for group in model.blocks:
        with suppress(NoBackendError):
            plan = select_block(group.spec, runtime, backend).plan
            if plan is not None:
                joined_specs += plan.joined_specs
    for spec in dict.fromkeys(joined_specs):
        with suppress(NoBackendError):
            yield select_on(spec, runtime, TRITON), True
