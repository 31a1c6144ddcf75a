"""Find the fused kernels for a block, and the warmup unit that builds them."""

from dataclasses import dataclass
from functools import lru_cache

from glowplug.backends import get_backend
from glowplug.backends.base import Plan, Refusal
from glowplug.backends.block import BlockPlan, LayerPlans, SplitBlockPlan
from glowplug.backends.units import LoadBinaries, WarmupUnit
from glowplug.errors import TrialError
from glowplug.jit.runtime import Runtime
from glowplug.ops.block import BlockSpec
from glowplug.ops.limits import Limits
from glowplug.selection import BackendChoice, select_on

# The checked choice of back ends for each of `BlockSpec.layers`.
Choices = tuple[BackendChoice, ...]


@dataclass(frozen=True)
class BlockSelection:
    """The fused kernels of a block, or why there are none.

    Attributes:
        plan: None if the block has to call its layers one by one.
        refusal: The reason for that.
    """

    spec: BlockSpec
    runtime: Runtime | None
    choices: Choices
    plan: BlockPlan | None
    refusal: str | None = None

    def warmup_unit(self, limits: Limits) -> WarmupUnit | None:
        """Return the unit of the fused kernels, if there are any. The layers have their own."""
        return None if self.plan is None else _warmup_unit(self, limits)


def select_block(spec: BlockSpec, runtime: Runtime | None, choice: BackendChoice) -> BlockSelection:
    """Select for a block whose layers all have the checked `choice` of back ends.

    Raises:
        NoBackendError: No back end can run one of the layers.
    """
    return select_with_choices(spec, runtime, (choice,) * len(spec.layers))


def select_with_choices(
    spec: BlockSpec, runtime: Runtime | None, choices: Choices
) -> BlockSelection:
    """Select for a block whose layers each have their own choice of back ends."""
    plans = [
        select_on(layer, runtime, choice).plan
        for layer, choice in zip(spec.layers, choices, strict=True)
    ]
    return select_for_plans(spec, runtime, choices, tuple(plans))


@lru_cache(maxsize=256)
def select_for_plans(
    spec: BlockSpec, runtime: Runtime | None, choices: Choices, plans: tuple[Plan, ...]
) -> BlockSelection:
    """Ask the back end that runs a block's attention for the block's kernels.

    plans: The plan of each of `spec.layers`.
    """
    attention_index = len(spec.qkv)
    backend = select_on(spec.attention, runtime, choices[attention_index]).backend
    attention, output, *feed_forward = plans[attention_index:]
    is_dense = spec.moe is None
    by_role = LayerPlans(
        qkv=plans[:attention_index],
        attention=attention,
        output=output,
        gate_up=tuple(feed_forward[:-1]),
        down=feed_forward[-1] if is_dense else None,
        moe=None if is_dense else feed_forward[-1],
    )
    try:
        plan = get_backend(backend).plan_block(spec, by_role, runtime)
        if spec.ranks > 1 and not isinstance(plan, SplitBlockPlan):
            raise Refusal("this back end has no kernels for a block that is split over ranks")
    except Refusal as refusal:
        reason = f"{backend}: {refusal}"
        return BlockSelection(spec, runtime, choices, plan=None, refusal=reason)
    return BlockSelection(spec, runtime, choices, plan)


# Every block of a model asks in turn.
@lru_cache(maxsize=16)
def _warmup_unit(selection: BlockSelection, limits: Limits) -> WarmupUnit:
    spec, runtime, plan = selection.spec, selection.runtime, selection.plan
    name = f"fused {spec}"
    if plan is None:
        return WarmupUnit(name, (spec, runtime), LoadBinaries(runtime))

    def select_again() -> BlockSelection:
        return select_with_choices(spec, runtime, selection.choices)

    def check_still_chosen() -> None:
        """A layer's back end may have failed its trial. Its successor needs other kernels."""
        if select_again().plan is not plan:
            raise TrialError(f"a layer of {spec} has moved to another back end")

    binaries = tuple(dict.fromkeys(plan.binaries(limits)))
    load = LoadBinaries(
        runtime,
        binaries,
        plan.scratch_bytes(limits),
        decode=tuple(plan.binaries(Limits(max_tokens=1))),
        try_out=check_still_chosen,
        recover=lambda error: _warmup_unit(select_again(), limits),
        after_layers=True,
    )
    return WarmupUnit(name, (spec, runtime, binaries), load)
