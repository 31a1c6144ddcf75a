"""What a Triton plan offers to tuning at warmup, and how it follows the choices."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from glowplug._util.checks import MAX_COUNT
from glowplug.backends.base import Refusal
from glowplug.backends.choices import (
    TRITON,
    Choice,
    Contest,
    Subject,
    choices_in_force,
    overlay,
    sizes_to_time,
    token_ranges,
)
from glowplug.backends.triton.neighbours import height_suits, neighbours
from glowplug.backends.triton.tables import CHOICES, Table, Variant, variant_at
from glowplug.ops import MoeSpec
from glowplug.ops.limits import Limits
from glowplug.ops.samples import CallSize

if TYPE_CHECKING:
    from glowplug.backends.triton.base import TritonPlan

P = TypeVar("P", bound="TritonPlan")

# What the settings of MoE's second product start with.
_DOWN = "down."
# The calls that attention's variants are timed on, as far as the limits allow.
_DECODE_BATCHES = (
    CallSize(tokens=1, seqs=1, context=4096),
    CallSize(tokens=1, seqs=32, context=1024),
)
_PREFILL_TOKENS = 2048


def candidates_of(plan: "TritonPlan") -> "Candidates":
    """Return the candidates for the plan's op. An op with fixed tiles has none."""
    return _BY_OP.get(plan.spec.op, Candidates)(plan)


def as_measured(plan: P) -> P:
    """Return `plan` with the measured choices for a layer of its spec, pinned to Triton."""
    choices = choices_in_force(plan.runtime).get(Subject.of(plan.spec, TRITON, pinned=True))
    if choices:
        # Selection warns of choices that do not fit.
        with suppress(Refusal):
            return plan.with_choices(choices)
    return plan


class Candidates:
    """The three steps of tuning, as `Plan` describes them. This base class offers nothing."""

    def __init__(self, plan: Any) -> None:
        self.plan = plan
        self.op: str = plan.spec.op

    def contests(self, limits: Limits) -> list[Contest]:
        return []

    def challengers(self, choice: Choice) -> list[Choice]:
        return []

    def table_with(self, choices: Sequence[Choice]) -> Table:
        """Return the table with which a new plan follows `choices`."""
        raise Refusal(f"Triton has no variants of {self.op}")

    def _settings(self, variant: Variant) -> tuple[tuple[str, int], ...]:
        settings = {key: getattr(variant, key) for key in CHOICES[self.op]}
        if variant.down is not None:
            settings |= {_DOWN + key: getattr(variant.down, key) for key in CHOICES[self.op]}
        return tuple(sorted((key, int(value)) for key, value in settings.items()))

    def _variant(self, choice: Choice) -> Variant:
        """Undo `_settings`. A choice may come from a file, so every value is checked."""
        if choice.kernel != TRITON:
            raise Refusal(f"Triton cannot hand {self.op} to {choice.kernel!r:.40}")
        settings = dict(choice.settings)
        variant = Variant(**self._take_keys(settings, prefix=""))
        if self.op == "moe" and settings:
            down = Variant(**self._take_keys(settings, prefix=_DOWN))
            if down.block_m != variant.block_m:
                raise Refusal("both products of an MoE need the same block_m")
            variant = replace(variant, down=down)
        if settings:
            raise Refusal(f"a variant of {self.op} has no key {next(iter(settings))!r:.40}")
        return variant

    def _take_keys(self, settings: dict[str, int], prefix: str) -> dict[str, Any]:
        """Remove one variant's keys from `settings`, and return them."""
        taken = {}
        for key, allowed in CHOICES[self.op].items():
            value = settings.pop(prefix + key, None)
            if value not in allowed:
                raise Refusal(f"{prefix}{key} must be one of {allowed}, got {value!r:.40}")
            # This turns 1 back into True.
            taken[key] = allowed[allowed.index(value)]
        return taken

    def _in_place_of(self, choice: Choice, variants: Sequence[Variant]) -> list[Choice]:
        """Return each of `variants` that the plan can run, as a challenger of `choice`."""
        challengers = []
        for settings in dict.fromkeys(map(self._settings, variants)):
            challenger = replace(choice, kernel=TRITON, settings=settings)
            if challenger != choice and self._accepts(challenger):
                challengers.append(challenger)
        return challengers

    def _accepts(self, choice: Choice) -> bool:
        try:
            self.plan.with_choices([choice])
        except Refusal:
            return False
        return True


class _ProductCandidates(Candidates):
    """GEMM and MoE: a variant for each range of token counts."""

    def contests(self, limits: Limits) -> list[Contest]:
        contests = []
        for first, last in token_ranges(self.plan.last_tokens, limits):
            span = self._span_at(first)
            default = Choice(first, last, TRITON, self._settings(span.variant))
            contests.append(Contest(default, sizes_to_time(first, last, limits), span.quantized))
        return contests

    def challengers(self, choice: Choice) -> list[Choice]:
        span = self._span_at(choice.first)
        # Another's kernel is challenged by what Triton would run there.
        variant = self._variant(choice) if choice.kernel == TRITON else span.variant
        # The plan's other variants come before the neighbours, since they are built already.
        built = [each.variant for each in self.plan.spans if each.quantized == span.quantized]
        kind = "quantized" if span.quantized else "a16"
        others = [*built, *neighbours(self.op, kind, replace(variant, up_to=None))]
        rows = self._rows_at(choice.last)
        suitable = [
            other
            for other in others
            if other.block_m == variant.block_m or height_suits(other, rows)
        ]
        return self._in_place_of(choice, [variant, *suitable])

    def table_with(self, choices: Sequence[Choice]) -> Table:
        # A default covers the counts up to its last one, unless a smaller default covers them.
        defaults = [
            (1, last, replace(span.variant, up_to=None))
            for span, last in zip(self.plan.spans, self.plan.last_tokens, strict=True)
        ]
        chosen = [(choice.first, choice.last, self._variant(choice)) for choice in choices]
        ranges = overlay([*reversed(defaults), *chosen])
        variants = tuple(replace(variant, up_to=last) for _, last, variant in ranges)
        return replace(self.plan.table, by_tokens=variants)

    def _span_at(self, tokens: int) -> Any:
        return self.plan.spans[bisect_left(self.plan.last_tokens, tokens)]

    def _rows_at(self, tokens: int) -> int:
        """Return the rows that a matrix multiplies, on average."""
        spec = self.plan.spec
        if isinstance(spec, MoeSpec):
            return tokens * spec.top_k // (spec.global_experts or spec.num_experts)
        return tokens


class _AttentionCandidates(Candidates):
    """One variant for decode and one for prefill, whatever the size of the batch."""

    def contests(self, limits: Limits) -> list[Contest]:
        most_seqs = min(limits.max_seqs, limits.tokens)
        decode = [
            CallSize(size.tokens, min(size.seqs, most_seqs), min(size.context, limits.max_seq_len))
            for size in _DECODE_BATCHES
        ]
        sizes_by_phase = {"decode": tuple(dict.fromkeys(decode))}
        prompt = min(_PREFILL_TOKENS, limits.tokens, limits.max_seq_len)
        if prompt > self.plan.split_len:
            sizes_by_phase["prefill"] = (CallSize(prompt, seqs=1, context=prompt),)
        return [
            Contest(
                Choice(1, MAX_COUNT, TRITON, self._settings(self._default(phase)), phase), sizes
            )
            for phase, sizes in sizes_by_phase.items()
        ]

    def challengers(self, choice: Choice) -> list[Choice]:
        variant = self._variant(choice)
        return self._in_place_of(choice, neighbours(self.op, choice.phase, variant))

    def table_with(self, choices: Sequence[Choice]) -> Table:
        section = self.plan.table.sections[self.op]
        lists = dict(section.lists)
        for choice in choices:
            if choice.phase not in lists:
                raise Refusal(f"attention has no phase {choice.phase!r:.40}")
            lists[choice.phase] = (self._variant(choice),)
        return self.plan.table.with_section(self.op, replace(section, lists=lists))

    def _default(self, phase: str) -> Variant:
        return variant_at(self.plan.table.sections[self.op].lists[phase], self.plan.spec.head_dim)


_BY_OP: dict[str, type[Candidates]] = {
    "gemm": _ProductCandidates,
    "moe": _ProductCandidates,
    "attention": _AttentionCandidates,
}
