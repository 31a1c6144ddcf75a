"""The measured choices of one warmup: read them, agree on them, put them in force, store them."""

import json
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, replace

from glowplug.backends.base import Refusal
from glowplug.backends.choices import Choice, Subject, choices_in_force
from glowplug.backends.units import WarmupUnit
from glowplug.ops.limits import Limits
from glowplug.selection import use_choices
from glowplug.target import Target
from glowplug.tuning.entrants import Entrant
from glowplug.tuning.record_format import Tuned, merge
from glowplug.tuning.records import choices_of, decode, encode, read_records, write_records
from glowplug.tuning.report import ChoiceReport
from glowplug.warmup import history
from glowplug.warmup.roster import Roster
from glowplug.warmup.run import Run

Records = dict[Target, dict[Subject, Tuned]]


class MeasuredChoices:
    """What is known about the layers of a roster, on each kind of GPU that they are on.

    The choices of other layers stay out of force, since this warmup would not build their kernels.

    Attributes:
        records: By GPU and subject, what has been measured.
    """

    def __init__(self, roster: Roster, run: Run) -> None:
        self.roster = roster
        self.records: Records = {runtime.target: {} for runtime in roster.runtimes}
        self._run = run
        # The keys of the units of earlier warmups, from before this one put any choice in force.
        self._warm_keys: set[Hashable] | None = None

    def read(self) -> None:
        """Read this rank's cache. If that has no records, nothing is selected."""
        stored = {target: read_records(self._run.folder, target) for target in self.records}
        if not any(stored.values()):
            return
        # By spec, since a layer changes its subject if its back end fails a trial later on.
        specs = {entrant.selection.subject.spec for entrant in self.roster.entrants()}
        for target, tuned in stored.items():
            self.records[target] = {each: tuned[each] for each in tuned if each.spec in specs}

    def agree(self) -> None:
        """Take, for each subject, the most thorough record that any rank with an equal GPU has."""
        if self._run.ranks.size == 1:
            return
        offers = self.exchange(self.records)
        specs = set()
        if any(tuned for offer in offers for tuned in offer.values()):
            specs = {entrant.selection.subject.spec for entrant in self.roster.entrants()}
        for target, own in self.records.items():
            own.clear()
            for offer in offers:
                for subject, tuned in offer.get(target, {}).items():
                    if subject.spec in specs:
                        # In a tie `max` takes the first, which is the lower rank's.
                        own[subject] = max(own.get(subject, tuned), tuned, key=_thoroughness)

    def exchange(self, records: Records) -> list[Records]:
        """Return what each rank gives here, for the kinds of GPU that this one has too."""
        own = {key_of(target): encode(tuned).decode() for target, tuned in records.items() if tuned}
        return [
            {
                target: decode(texts[key_of(target)].encode())
                for target in self.records
                if key_of(target) in texts
            }
            for texts in (each or {} for each in self._run.ranks.gather(own or None))
        ]

    def put_in_force(self) -> None:
        """Make the layers follow as much of `records` as they can. The new plans are not warm."""
        if not any(self.records.values()):
            return
        if self._warm_keys is None:
            self._warm_keys = {unit.key for unit in history.kernel_units(self.roster.runtimes)}
        self._use_records()
        if self._drop_refused():
            self._use_records()

    def _use_records(self) -> None:
        for runtime in self.roster.runtimes:
            use_choices(runtime, choices_of(self.records[runtime.target]))

    @contextmanager
    def in_force_for_now(self) -> Iterator[None]:
        """Put `records` in force, and afterwards go back to the choices whose kernels are warm."""
        before = {runtime: choices_in_force(runtime) for runtime in self.roster.runtimes}
        try:
            self.put_in_force()
            yield
        finally:
            for runtime, choices in before.items():
                use_choices(runtime, {**dict.fromkeys(self.records[runtime.target], ()), **choices})

    def units_gone_cold(self) -> list[WarmupUnit]:
        """Return the units that the models of earlier warmups need since `put_in_force`."""
        if self._warm_keys is None:
            return []
        units = history.kernel_units(self.roster.runtimes)
        return [unit for unit in units if unit.key not in self._warm_keys]

    def followed_by(self, entrant: Entrant) -> Tuned | None:
        """Return the entrant's record, unless it has none or its plan has refused that."""
        tuned = self.records[entrant.runtime.target].get(entrant.selection.subject)
        is_followed = tuned is not None and tuned.choices == entrant.selection.measured
        return tuned if is_followed else None

    def add(self, new: Records) -> None:
        """New findings replace the old ones for the same calls, as they do in the cache."""
        for target, tuned_by_subject in new.items():
            known = self.records[target]
            for subject, tuned in tuned_by_subject.items():
                known[subject] = merge(tuned, known[subject]) if subject in known else tuned

    def _drop_refused(self) -> bool:
        """Keep what each plan can still follow, if it refuses its record. Return whether any did.

        A kernel may be gone even where it had won: it is turned off, or has failed a trial.
        """
        any_refused = False
        for entrant in self.roster.entrants():
            known, subject = self.records[entrant.runtime.target], entrant.selection.subject
            if subject in known and self.followed_by(entrant) is None:
                findings = known[subject].findings
                kept = tuple(each for each in findings if _can_follow(entrant, each.choice))
                known[subject] = replace(known[subject], findings=kept)
                any_refused = True
        return any_refused

    def store(self, which: Mapping[Target, Collection[Subject]]) -> None:
        for target, subjects in which.items():
            known = self.records[target]
            write_records(self._run.folder, target, {each: known[each] for each in subjects})

    def describe(self, limits: Limits, new: Records) -> Iterator[ChoiceReport]:
        """Yield each choice that is in force within `limits`. `new` was measured by this warmup."""
        if not any(self.records.values()):
            return
        for entrant in self.roster.entrants():
            selection, tuned = entrant.selection, self.followed_by(entrant)
            if tuned is None:
                continue
            just_tuned = new.get(entrant.runtime.target, {}).get(selection.subject)
            defaults = {contest.default for contest in selection.untuned_plan.contests(limits)}
            for finding in tuned.findings:
                if finding.choice.first <= limits.tokens:
                    yield ChoiceReport(
                        layer=entrant.name,
                        choice=finding.choice,
                        time_us=finding.time_us,
                        default_us=finding.default_us,
                        changed=finding.choice not in defaults,
                        measured_now=just_tuned is not None and finding in just_tuned.findings,
                    )


def key_of(target: Target) -> str:
    """Return a text that is equal on the ranks that have equal GPUs."""
    return json.dumps(astuple(target))


def _thoroughness(tuned: Tuned) -> tuple[int, bool, float]:
    return tuned.max_tokens, tuned.complete, tuned.budget


def _can_follow(entrant: Entrant, choice: Choice) -> bool:
    try:
        entrant.selection.untuned_plan.with_choices([choice])
    except Refusal:
        return False
    return True
