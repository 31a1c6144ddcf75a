"""Choose how to run linear layers that read the same rows, such as q, k and v."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from glowplug.backends.base import Plan, Refusal
from glowplug.backends.mixed import MixedGemm
from glowplug.backends.triton.base import VECTOR
from glowplug.backends.triton.block.gated import BLOCK_N, GatedProduct, decode_ranges
from glowplug.backends.triton.block.joined import MAX_LAYERS, JoinedProduct, SingleProduct
from glowplug.backends.triton.block.product import Product
from glowplug.backends.triton.block.ranged import RangedProduct
from glowplug.backends.triton.block.separate import SeparateProduct
from glowplug.backends.triton.gemm import TritonGemm
from glowplug.jit.runtime import Runtime
from glowplug.ops.block import MLP_ACT_FNS

__all__ = ["GatedProduct", "Product", "gated_product_for", "product_for", "why_not_gated"]


def product_for(plans: Sequence[Plan], runtime: Runtime) -> Product:
    """Return the product of one to three GEMM plans. It takes one launch where that is possible.

    Raises:
        Refusal: The layers cannot read the same rows, or 8 does not divide one of their sizes.
    """
    _check_layers(plans)
    if len(plans) > 1:
        plans = [plan.for_joining() if isinstance(plan, MixedGemm) else plan for plan in plans]
    mixed = [plan for plan in plans if isinstance(plan, MixedGemm)]
    if not mixed:
        return _product_of(plans, runtime)
    ends = sorted({share.last for plan in mixed for share in plan.shares})
    products = {last: _product_of(_plans_at(plans, last), runtime) for last in ends}
    return RangedProduct(plans, products, runtime)


def _plans_at(plans: Sequence[Plan], tokens: int) -> list[Plan]:
    """Return the plan that runs each layer at this token count."""
    return [plan.plan_at(tokens) if isinstance(plan, MixedGemm) else plan for plan in plans]


def _untuned(plans: Sequence[Plan]) -> list[Plan]:
    """Drop the tiles that were measured for each layer alone. A shared launch has its own."""
    return [
        TritonGemm(plan.spec, plan.runtime, replace(plan.table, by_tokens=()))
        if type(plan) is TritonGemm and plan.table.by_tokens
        else plan
        for plan in plans
    ]


def _product_of(plans: Sequence[Plan], runtime: Runtime) -> Product:
    untuned = _untuned(plans)
    reason = _why_not_one_launch(untuned)
    if reason is not None:
        notes: tuple[str, ...] = ()
        if len(plans) > 1:
            names = ", ".join(str(plan.spec) for plan in plans)
            notes = (f"{names} run one by one: {reason}",)
        return SeparateProduct(plans, runtime, notes)
    if len(plans) == 1:
        return SingleProduct(cast(TritonGemm, plans[0]), runtime)
    return JoinedProduct(cast(Sequence[TritonGemm], untuned), runtime)


def gated_product_for(
    plans: Sequence[Plan], act_fn: str, runtime: Runtime, ranks: int = 1
) -> GatedProduct | None:
    """Return the gated product of gate and up, or of one layer that stores gate above up.

    The result is None if `why_not_gated` has a reason.

    Raises:
        Refusal: The layers are not a gate and an up of one size, or `act_fn` is unknown.
    """
    _check_layers(plans)
    widths = [plan.spec.n for plan in plans]
    if len(widths) > 2 or widths[0] != widths[-1]:
        raise Refusal(f"a gated product needs a gate and an up of one width; got {widths}")
    if act_fn not in MLP_ACT_FNS:
        raise Refusal(f"a gated product needs one of {', '.join(MLP_ACT_FNS)}; got {act_fn!r}")
    if why_not_gated(plans) is not None:
        return None
    in_decode = _untuned(_plans_at(plans, tokens=1))
    return GatedProduct(cast(Sequence[TritonGemm], in_decode), act_fn, runtime, ranks)


def why_not_gated(plans: Sequence[Plan]) -> str | None:
    """Return why the activation cannot be applied inside the product of gate and up, or None."""
    plans = _untuned(_plans_at(plans, tokens=1))
    reason = _why_not_one_launch(plans)
    if reason is not None:
        return reason
    plan = cast(TritonGemm, plans[0])
    if plan.batch_invariant:
        return "batch invariance needs the kernels that a long batch takes"
    if len(plans) > 1 and plan.spec.act_order:
        return "with act-order, gate and up each read the input in an order of their own"
    if len(plans) == 1 and plan.spec.n % (2 * BLOCK_N):
        return f"up starts at row {plan.spec.n // 2} of its layer, which {BLOCK_N} does not divide"
    if plan.spans[0].quantized:
        return "the activations are quantized at every token count"
    if not decode_ranges(plan):
        return "the variant table has no tile for a few tokens"
    return None


def _check_layers(plans: Sequence[Plan]) -> None:
    if not 1 <= len(plans) <= MAX_LAYERS:
        raise Refusal(f"a product needs 1 to {MAX_LAYERS} layers; got {len(plans)}")
    first = plans[0].spec
    for plan in plans:
        spec = plan.spec
        if spec.k != first.k or spec.dtype != first.dtype:
            raise Refusal(
                "the layers of a product need the same k and dtype; got "
                f"{first} in {first.dtype} and {spec} in {spec.dtype}"
            )
        if spec.n % VECTOR or spec.k % VECTOR:
            raise Refusal(f"a product needs sizes that {VECTOR} divides; got {spec}")


def _why_not_one_launch(plans: Sequence[Plan]) -> str | None:
    """Return why the layers cannot share one of our kernels, or None if they can."""
    for plan in plans:
        # A subclass may run in another way.
        if type(plan) is not TritonGemm:
            return f"{plan.spec} runs on {type(plan).__name__}, and not on our Triton kernels"
    first, *others = cast(Sequence[TritonGemm], plans)
    quantizes = any(span.quantized for span in first.spans)
    for other in others:
        if other.spec.format != first.spec.format:
            return "their formats differ"
        if other.spec.row_scales != first.spec.row_scales:
            return "only some of them have block scales for each row"
        if other.spec.group_fields != first.spec.group_fields:
            return "they differ in their group size, in zero points or in act-order"
        # The ranges show all that `activations`, `weight_only` and the table decide.
        if other.spans != first.spans:
            return "they quantize their inputs or change tiles at different token counts"
        if other.layout != first.layout:
            return "their weights are stored in different layouts"
        if quantizes and other.spec.calibrated != first.spec.calibrated:
            return "only some of them have a stored input scale"
    return None
