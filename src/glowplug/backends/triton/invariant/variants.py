"""Variants of GEMM and MoE that all add a token's products in the same order.

That order is decided by the splits of K, the length of a step, which operand is on the left, and
the kind of tensor-core instruction. A tile's height and width, its warps and its stages only decide
where and when a sum is formed. So those may still follow the token count, and be tuned.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from glowplug.backends.base import Refusal
from glowplug.backends.triton.base import HOPPER, TCGEN05_ARCHS
from glowplug.backends.triton.layout import TILE
from glowplug.backends.triton.tables import CHOICES, Table, Variant, built_in_table
from glowplug.backends.triton.weighted import WeightedPlan
from glowplug.formats import get_format
from glowplug.ops import GemmSpec, MoeSpec

# These three are unmeasured. The splits aim at 128 programs of 128 outputs, for one tile of tokens.
# The SM count has no say, so that the bits are the same on all cards of an architecture.
_OUTPUTS_OF_ALL_SPLITS = 128 * 128
# Prefill writes and reads each split's float32 part too, which a short split does not pay for.
_LEAST_K_OF_A_SPLIT = 512
# As many as a fused block's kernels add up.
_MOST_SPLITS = 8
# With less of any of these, Triton takes `mma.sync` in place of `wgmma` or `tcgen05`.
_TALL_MMA_LEFT_ROWS = 64
_TALL_MMA_SCALED_LEFT_ROWS = 128
_TALL_MMA_RIGHT_ROWS = 16
_TALL_MMA_WARPS = 4


def fixed_splits(spec: GemmSpec) -> int:
    """Return the splits of K that a batch-invariant layer has at every token count."""
    return max(
        1, min(_OUTPUTS_OF_ALL_SPLITS // spec.n, spec.k // _LEAST_K_OF_A_SPLIT, _MOST_SPLITS)
    )


def invariant_table(table: Table, spec: GemmSpec | MoeSpec) -> Table:
    """Return `table` with a section for `spec` whose variants give the same bits."""
    name = f"{spec.op}.{spec.format}"
    section = table.sections.get(name)
    if section is None:
        # The plan refuses this format.
        return table
    lists = dict(section.lists)
    if get_format(spec.format).weights_per_value == 2:
        lists["a16"] = _without_short_last_step(lists["a16"], spec.op, table.arch)
    for kind, variants in lists.items():
        order = _common_order(variants, spec, kind, table.arch)
        lists[kind] = tuple(order.impose_on(variant) for variant in variants)
    # Activations that are quantized in a long batch must be quantized in every batch.
    return table.with_section(name, replace(section, lists=lists, quantize_above=0))


def _without_short_last_step(
    variants: tuple[Variant, ...], op: str, arch: int
) -> tuple[Variant, ...]:
    """Keep the tile for long prefills of 4-bit weights from forcing its short step on decode.

    Decoding costs over a third more with such steps. MXFP4's tiles never have them, so its last one
    takes the place.
    """
    *others, last = variants
    if others and last.block_k < TILE <= min(each.block_k for each in others):
        return *others, built_in_table(arch).sections[f"{op}.mxfp4"].lists["a16"][-1]
    return variants


def check_tuned_variants(plan: WeightedPlan[GemmSpec] | WeightedPlan[MoeSpec]) -> None:
    """Raise `Refusal` unless the variants that tuning has chosen add in the table's order."""
    kind = "quantized" if plan.native and plan.spans[0].quantized else "a16"
    order = _common_order(plan.section.lists[kind], plan.spec, kind, plan.table.arch)
    for variant in plan.table.by_tokens:
        if order.impose_on(variant) != variant:
            raise Refusal(
                f"{variant} adds in another order than the layer's other variants, so it is not "
                "batch invariant"
            )


class _Order(NamedTuple):
    """What all variants of a layer share.

    Attributes:
        least_left_rows: The rows that the left operand needs for the architecture's own tensor-core
            instruction, or None if it has only `mma.sync`.
    """

    block_k: int
    swap: bool
    split_k: bool
    least_left_rows: int | None

    def impose_on(self, variant: Variant) -> Variant:
        """Return the nearest variant that adds in this order."""
        # Shorter steps get more stages, which keeps about as many bytes in flight.
        stages = (variant.stages - 1) * max(1, variant.block_k // self.block_k) + 1
        variant = replace(
            variant,
            block_k=self.block_k,
            swap=self.swap,
            split_k=self.split_k,
            stages=min(stages, max(CHOICES["gemm"]["stages"])),
            # It only steers splits that follow the batch.
            programs_per_sm=Variant.programs_per_sm,
            down=None if variant.down is None else self.impose_on(variant.down),
        )
        if self.least_left_rows is None:
            return variant
        least_m, least_n = self.least_left_rows, _TALL_MMA_RIGHT_ROWS
        if self.swap:
            least_m, least_n = least_n, least_m
        return replace(
            variant,
            block_m=max(variant.block_m, least_m),
            # Narrower tiles also take Hopper's decoded weights in another order of K.
            block_n=max(variant.block_n, least_n, _TALL_MMA_LEFT_ROWS),
            warps=max(variant.warps, _TALL_MMA_WARPS),
        )


def _common_order(
    variants: Sequence[Variant], spec: GemmSpec | MoeSpec, kind: str, arch: int
) -> _Order:
    """Choose the order that the variants of one list can all take."""
    products = [*variants, *(variant.for_down for variant in variants)]
    least_left_rows = None
    if arch == HOPPER or arch in TCGEN05_ARCHS:
        codec = get_format(spec.format)
        is_block_scaled = codec.scale_dtype is not None and codec.block[0] == 1
        takes_scales = kind == "quantized" and is_block_scaled
        least_left_rows = _TALL_MMA_SCALED_LEFT_ROWS if takes_scales else _TALL_MMA_LEFT_ROWS
    return _Order(
        # A tall tile may have no room for a longer step, and any tile has room for a shorter one.
        block_k=min(TILE, *(product.block_k for product in products)),
        # Only swapped operands let a short tile use the same instruction as a tall one.
        swap=any(product.swap for product in products),
        split_k=isinstance(spec, GemmSpec) and fixed_splits(spec) > 1,
        least_left_rows=least_left_rows,
    )
