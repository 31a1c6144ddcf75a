"""Choose how a fused block that is split over ranks communicates in a step, and run it that way.

    all_reduce_norm    one all-reduce after each half, whose result the next kernel adds and norms
    sequence_parallel  from a threshold on, the residual stream is split by tokens instead
    async_tp           from another one on, the products also overlap those collectives

All ranks must choose alike. So the choice depends only on the token count, and on what they have
agreed on.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from glowplug._util.messages import give_warning
from glowplug.backends.block import SplitBlockPlan
from glowplug.errors import FallbackWarning
from glowplug.layers import Linear
from glowplug.ops.block import Batch, BlockTensors, Branch, Residual, Rotation, SplitBranch
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.thresholds import can_ask_other_ranks, known_thresholds, thresholds_of
from glowplug.parallel.tokens import TokenSplit

if TYPE_CHECKING:
    from glowplug.decoder.block import DecoderBlock

# The `sum_over` of a block's `output`, and that of its `down` or `moe`.
Sums = tuple[Exchange | None, Exchange | None]


class _Comparison(NamedTuple):
    """A plan's `operand_layouts`, and whether all ranks had the same."""

    layouts: str
    are_equal: bool


# By each block's `output`, which lasts when a `DecoderBlock` is made again around the same layers.
_comparisons: "WeakKeyDictionary[Linear, _Comparison]" = WeakKeyDictionary()


def check_sums(sums: Sums, first_layers: Iterable[Linear]) -> None:
    """Raise `ValueError` unless the fused kernels would make every sum that the layers make."""
    if any(layer.sum_over is not None for layer in first_layers):
        raise ValueError("of a block's layers, only output and down or moe may have a sum_over")
    attention_sum, mlp_sum = sums
    if attention_sum is not None and mlp_sum is not None and attention_sum is not mlp_sum:
        raise ValueError("the two halves of a block must be summed over the same ranks")


def kinds_at(plan: SplitBlockPlan, sums: Sums, output: Linear, tokens: int) -> tuple[str, ...]:
    """See `DecoderBlock.collective_kinds`."""
    exchange = _exchange_of(plan, sums)
    thresholds = known_thresholds(exchange)
    comparison = _known_comparison(plan, output)
    have_differed = comparison is not None and not comparison.are_equal
    if None in sums or have_differed or not thresholds.splits_tokens(tokens):
        return ("all_reduce_norm",)
    if thresholds.overlaps(tokens) and plan.can_overlap(TokenSplit(exchange, tokens)):
        return "sequence_parallel", "async_tp"
    return ("sequence_parallel",)


def run(
    block: "DecoderBlock",
    plan: SplitBlockPlan,
    sums: Sums,
    tensors: BlockTensors,
    residual: Residual,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: Batch,
    rotation: Rotation | None,
) -> Residual:
    exchange = _exchange_of(plan, sums)
    tokens = batch.slots.shape[0]
    thresholds = thresholds_of(exchange, residual.hidden.device)
    split = None
    wants_split = None not in sums and thresholds.splits_tokens(tokens)
    if wants_split and _have_equal_layouts(plan, exchange, block.output):
        split = TokenSplit(exchange, tokens)

    if isinstance(residual.pending, SplitBranch) and residual.pending.split != split:
        residual = Residual(block.finish(residual))
    inputs = k_cache, v_cache, batch, rotation
    if split is None:
        return plan.run_with_all_reduce(exchange, tensors, residual, *inputs)
    overlaps = thresholds.overlaps(tokens) and plan.can_overlap(split)
    return plan.run_sequence_parallel(split, overlaps, tensors, _own(residual, split), *inputs)


def must_compare_layouts(block: "DecoderBlock") -> bool:
    """Whether the block's next long step will ask the other ranks how they quantize."""
    plan = block.selection.plan
    if not isinstance(plan, SplitBlockPlan) or plan.spec.attention_ranks != plan.spec.mlp_ranks:
        return False
    return _known_comparison(plan, block.output) is None


def forget_layouts(exchange: Exchange) -> None:
    """Make every block that sums over `exchange` ask again. All its ranks must call this."""
    for output in list(_comparisons):
        if output.sum_over is exchange:
            del _comparisons[output]


def _known_comparison(plan: SplitBlockPlan, output: Linear) -> _Comparison | None:
    """Return the last comparison, unless this rank's layouts have changed since."""
    comparison = _comparisons.get(output)
    if comparison is None or comparison.layouts != plan.operand_layouts:
        return None
    return comparison


def _exchange_of(plan: SplitBlockPlan, sums: Sums) -> Exchange:
    exchange = sums[0] or sums[1]
    assert exchange is not None
    if plan.spec.batch_invariant and exchange.size > 2 and not exchange.in_rank_order:
        raise ValueError("a batch-invariant block needs a sum_over that adds in rank order")
    return exchange


def _own(residual: Residual, split: TokenSplit) -> Residual:
    """Return this rank's rows of a stream, unless it has only those already."""
    hidden, pending = residual
    if isinstance(pending, SplitBranch):
        return residual
    if pending is None:
        return Residual(split.own(hidden))
    return Residual(split.own(hidden), Branch(split.own(pending.parts), *pending[1:]))


def _have_equal_layouts(plan: SplitBlockPlan, exchange: Exchange, output: Linear) -> bool:
    """Whether each rank can read what the others quantize. They compare that once."""
    layouts, device = plan.operand_layouts, output.device
    comparison = _known_comparison(plan, output)
    if comparison is not None:
        return comparison.are_equal
    if not can_ask_other_ranks(device):
        return device.type == "meta"
    others = exchange.ranks.gather(layouts)
    differing = [rank for rank, other in enumerate(others) if other != others[0]]
    _comparisons[output] = _Comparison(layouts, are_equal=not differing)
    if differing:
        message = (
            f"no sequence parallelism for {plan.spec}: ranks 0 and {differing[0]} quantize "
            "activations differently, as on cards of two kinds or with different back ends"
        )
        give_warning(message, FallbackWarning, stacklevel=4)
    return not differing
