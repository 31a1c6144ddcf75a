"""A GEMM plan that hands each range of token counts to one of several kernels."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from glowplug._util.checks import MAX_COUNT
from glowplug.backends.base import Plan, Refusal, Route
from glowplug.backends.choices import TRITON, VENDOR, Choice, Contest, overlay, sizes_to_time
from glowplug.backends.units import LoadBinaries, WarmupUnit
from glowplug.jit.binary import Binary
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits


class Share(NamedTuple):
    """The token counts that one kernel takes."""

    first: int
    last: int
    kernel: str

    def within(self, limits: Limits) -> Limits:
        """Return limits that end where this share does, or earlier."""
        return Limits(max_tokens=min(self.last, limits.tokens))


class MixedGemm(Plan):
    """All of its kernels read the same buffers, and quantize at the same token counts.

    Args:
        home: The kernel of the selected back end. Its plan gives the layout.
        plans: The plan of each kernel that could run the layer. Triton's is always among them.
        handovers: Which token counts go to which kernel. `home` takes the rest, and where two
            overlap the later one counts.
        refusals: Why a kernel is not among `plans`, for `notes`.

    Attributes:
        shares: Ranges that cover every token count, in rising order.
    """

    takes_quantized_input = True

    def __init__(
        self,
        home: str,
        plans: Mapping[str, Any],
        handovers: Sequence[Share] = (),
        refusals: Sequence[str] = (),
    ) -> None:
        home_plan = plans[home]
        super().__init__(home_plan.spec, home_plan.runtime)
        self._home = home
        self._plans = plans
        self.layout = home_plan.layout
        self.weight_quantizer = home_plan.weight_quantizer
        self._refusals = tuple(refusals)
        self.notes = home_plan.notes + self._refusals
        self.shares = [Share(*each) for each in overlay([(1, MAX_COUNT, home), *handovers])]
        self._last_tokens = [share.last for share in self.shares]
        self._plan_of_share = [plans[share.kernel] for share in self.shares]
        tolerances = [plan.tolerance for plan in self._plan_of_share if plan.tolerance is not None]
        self.tolerance = max(tolerances, default=None)
        self.routes = tuple(self._routes())
        self._last_unit: tuple[Limits, WarmupUnit] | None = None

    def _routes(self) -> Iterator[Route]:
        for share in self.shares:
            for route in self._plans[share.kernel].routes:
                first = max(share.first, route.min_tokens)
                last = min(share.last, route.max_tokens or MAX_COUNT)
                if first > last:
                    continue
                if share.kernel == TRITON and self._home != TRITON:
                    route = replace(route, method=f"Triton: {route.method}")
                end = None if last == MAX_COUNT else last
                yield replace(route, min_tokens=first, max_tokens=end)

    # Running

    def plan_at(self, tokens: int) -> Any:
        """Return the plan that runs a call of this many tokens."""
        return self._plan_of_share[bisect_left(self._last_tokens, tokens)]

    def activations_at(self, tokens: int) -> Any:
        return self.plan_at(tokens).activations_at(tokens)

    def run(self, buffers: Buffers, x: Tensor, operand: Any = None) -> Tensor:
        # `plan_at` is spelled out, to save host time.
        plan = self._plan_of_share[bisect_left(self._last_tokens, x.shape[0])]
        return plan.run(buffers, x, operand)

    def run_into(self, out: Tensor, buffers: Buffers, *inputs: Any) -> None:
        self.plan_at(out.shape[0]).run_into(out, buffers, *inputs)

    def pin(self) -> Plan:
        return self._plans[self._home].pin()

    def for_joining(self) -> "MixedGemm":
        """Return this plan with its small products on Triton, which can join them with others.

        Tuning times a layer alone, so it does not see the launches that joining spares.
        """
        if self._home != TRITON or VENDOR not in self._plans:
            return self
        small = Share(1, self._plans[VENDOR].large_from - 1, TRITON)
        return MixedGemm(self._home, self._plans, [*self.shares, small], self._refusals)

    # Warmup

    def binaries(self, limits: Limits) -> list[Binary]:
        load = self.warmup_unit(limits).compile
        assert isinstance(load, LoadBinaries)
        return [each for each in load.binaries if each not in self.weight_quantizer.binaries]

    def warmup_unit(self, limits: Limits, buffers: Buffers | None = None) -> WarmupUnit:
        """Return one unit for all kernels. `home` is warmed in full, as the others' stand-in."""
        # Every layer that shares this plan asks in turn, so remember the last answer.
        if self._last_unit is None or self._last_unit[0] != limits:
            units = [self._plans[self._home].warmup_unit(limits)]
            for share in self.shares:
                if share.kernel != self._home and share.first <= limits.tokens:
                    units.append(self._unit_of(share, limits))
            self._last_unit = limits, _merge(units)
        return self._last_unit[1]

    def _unit_of(self, share: Share, limits: Limits) -> WarmupUnit:
        plan = self._plans[share.kernel]
        if share.kernel == VENDOR:
            return plan.warmup_unit_from(share.first, share.last, limits, None)
        return plan.warmup_unit(share.within(limits))

    # Tuning

    def contests(self, limits: Limits) -> list[Contest]:
        contests = []
        for contest in self._plans[TRITON].contests(limits):
            for share in self.shares:
                first = max(share.first, contest.default.first)
                last = min(share.last, contest.default.last)
                if first > min(last, limits.tokens):
                    continue
                settings = contest.default.settings if share.kernel == TRITON else ()
                default = Choice(first, last, share.kernel, settings)
                sizes = sizes_to_time(first, last, limits)
                contests.append(Contest(default, sizes, contest.quantized))
        return contests

    def challengers(self, choice: Choice) -> list[Choice]:
        others = [
            Choice(choice.first, choice.last, kernel)
            for kernel in self._plans
            if kernel not in (TRITON, choice.kernel) and self._can_take(kernel, choice.first)
        ]
        return [*others, *self._plans[TRITON].challengers(choice)]

    def with_choices(self, choices: Sequence[Choice]) -> "MixedGemm":
        for choice in choices:
            if not self._can_take(choice.kernel, choice.first):
                raise Refusal(f"{choice.kernel!r:.40} cannot run {choice.first} tokens here")
        plans = dict(self._plans)
        variants = [choice for choice in choices if choice.kernel == TRITON]
        if variants:
            plans[TRITON] = plans[TRITON].with_choices(variants)
        chosen = [Share(choice.first, choice.last, choice.kernel) for choice in choices]
        return MixedGemm(self._home, plans, [*self.shares, *chosen], self._refusals)

    def _can_take(self, kernel: str, tokens: int) -> bool:
        if kernel not in self._plans:
            return False
        # The vendor has no product of packed weights and 16-bit activations.
        return kernel != VENDOR or self._plans[TRITON].activations_at(tokens).packed


def _merge(units: Sequence[WarmupUnit]) -> WarmupUnit:
    """Return a unit that does the work of all these, under the name of the first."""
    if len(units) == 1:
        return units[0]
    loads: list[Any] = [unit.compile for unit in units]
    trials = [load.try_out for load in loads if load.try_out is not None]
    merged = LoadBinaries(
        loads[0].runtime,
        tuple(dict.fromkeys(binary for load in loads for binary in load.binaries)),
        scratch_bytes=max(load.scratch_bytes for load in loads),
        decode=loads[0].decode,
        jobs=tuple(job for load in loads for job in load.jobs),
        try_out=partial(_run_each, trials) if trials else None,
    )
    return WarmupUnit(units[0].name, tuple(unit.key for unit in units), merged)


def _run_each(trials: Sequence[Any]) -> None:
    for trial in trials:
        trial()
