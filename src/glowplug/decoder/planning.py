"""Find the fused kernels for a block, and the warmup unit that builds them."""

from dataclasses import dataclass
from functools import lru_cache

from glowplug.backends import get_backend
from glowplug.backends.base import Plan, Refusal
from glowplug.backends.block import BlockPlan, LayerPlans
from glowplug.backends.units import LoadBinaries, WarmupUnit
from glowplug.jit.runtime import Runtime
from glowplug.ops import Spec
from glowplug.ops.block import BlockSpec
from glowplug.ops.limits import Limits
from glowplug.selection import BackendChoice, select_on


@dataclass(frozen=True)
class BlockSelection:
    """The fused kernels of a block, or why there are none.

    Attributes:
        plan: None if the block has to call its layers one by one.
        refusal: The reason for that.
    """

    spec: BlockSpec
    runtime: Runtime | None
    plan: BlockPlan | None
    refusal: str | None = None

    def warmup_unit(self, limits: Limits) -> WarmupUnit | None:
        """Return the unit of the fused kernels, if there are any. The layers have their own."""
        return None if self.plan is None else _warmup_unit(self.plan, self.runtime, limits)


def select_block(spec: BlockSpec, runtime: Runtime | None, choice: BackendChoice) -> BlockSelection:
    """Select for a block whose layers all have the checked `choice` of back ends.

    Raises:
        NoBackendError: No back end can run one of the layers.
    """

    def plan_of(layer: Spec) -> Plan:
        return select_on(layer, runtime, choice).plan

    plans = LayerPlans(
        qkv=tuple(map(plan_of, spec.qkv)),
        attention=plan_of(spec.attention),
        output=plan_of(spec.output),
        gate_up=tuple(map(plan_of, spec.gate_up)),
        down=None if spec.down is None else plan_of(spec.down),
        moe=None if spec.moe is None else plan_of(spec.moe),
    )
    return select_for_plans(
        spec, plans, runtime, select_on(spec.attention, runtime, choice).backend
    )


@lru_cache(maxsize=256)
def select_for_plans(
    spec: BlockSpec, plans: LayerPlans, runtime: Runtime | None, attention_backend: str
) -> BlockSelection:
    """Ask the back end that runs a block's attention for the block's kernels."""
    try:
        plan = get_backend(attention_backend).plan_block(spec, plans, runtime)
    except Refusal as refusal:
        return BlockSelection(spec, runtime, None, f"{attention_backend} back end: {refusal}")
    return BlockSelection(spec, runtime, plan)


# Every block of a model asks in turn.
@lru_cache(maxsize=16)
def _warmup_unit(plan: BlockPlan, runtime: Runtime | None, limits: Limits) -> WarmupUnit:
    binaries = tuple(dict.fromkeys(plan.binaries(limits)))
    decode = tuple(plan.binaries(Limits(max_tokens=1)))
    load = LoadBinaries(runtime, binaries, plan.scratch_bytes(limits), decode=decode)
    return WarmupUnit(f"fused {plan.spec}", (plan.spec, runtime, binaries), load)
