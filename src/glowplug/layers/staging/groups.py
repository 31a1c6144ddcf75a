"""Check that new int4 weights suit a layer's groups, zero points and act-order."""

from collections.abc import Sequence

from torch import Tensor

from glowplug.checkpoints.int4_tensors import has_packed_integers
from glowplug.checkpoints.suffixes import (
    DOTTED_OF_FLAT,
    G_IDX,
    GROUP_FIELD_OF_SUFFIX,
    QWEIGHT,
    WEIGHT_G_IDX,
    ZERO_POINT,
)
from glowplug.formats import QuantizedWeight
from glowplug.formats.weight import describe_groups, same_input_order
from glowplug.layers.staging.slices import WeightSlice
from glowplug.layers.storage import CheckpointModule
from glowplug.ops.spec import WeightedSpec


def check_has_group_tensors(module: CheckpointModule, spec: WeightedSpec) -> None:
    """Without a config, a weight that lacks these would pass for a symmetric or a sorted one."""
    if module.quantization is not None or not (spec.zero_points or spec.act_order):
        return
    tensors = {DOTTED_OF_FLAT.get(suffix, suffix): t for suffix, t in module.tensors.items()}
    if not has_packed_integers(tensors):
        return
    given = {GROUP_FIELD_OF_SUFFIX.get(suffix) for suffix in tensors}
    is_awq_or_gptq = QWEIGHT in tensors
    if spec.zero_points and "zero_points" not in given and not is_awq_or_gptq:
        missing = module.name(ZERO_POINT)
    elif spec.act_order and "input_order" not in given:
        missing = module.name(G_IDX if is_awq_or_gptq else WEIGHT_G_IDX)
    else:
        return
    raise ValueError(
        f"the source lacks {missing}, which the layer has; if the new weight has none, give the "
        "folder whose config says so"
    )


def why_groups_do_not_fit(
    spec: WeightedSpec, with_values: Sequence[WeightSlice], with_scales: Sequence[WeightSlice]
) -> str | None:
    """Return why a layer of `spec` cannot hold some int4 slices, or None if it can."""
    for each in with_scales:
        weight = each.weight
        if weight.codec.block[1] < min(spec.codec.block[1], weight.shape[-1]):
            groups = describe_groups(weight.group_size)
            return f"{each.name} has {groups}, and the layer {describe_groups(spec.group_size)}"
    for each in with_values:
        if each.weight.zero_points is not None and not spec.zero_points:
            return f"{each.name} has zero points, and the layer has none"
        if each.weight.input_order is not None and not spec.act_order:
            return f"{each.name} has act-order, and the layer has none"
    return None


def check_one_order(parts: Sequence[WeightSlice], kept: QuantizedWeight | None) -> Tensor | None:
    """Return the order of inputs of a matrix, or None if none of its rows fixes one.

    Args:
        parts: Its new rows that are quantized already.
        kept: Its present weight, if some rows of that remain.

    Raises:
        ValueError: They differ in their orders.
    """
    weights = [("the layer's other rows", kept)] if kept is not None else []
    weights += [(each.name, each.weight) for each in parts]
    orders = [(name, w.with_input_order().tensors()["input_order"]) for name, w in weights]
    if not orders:
        return None
    first_name, first = orders[0]
    for name, order in orders[1:]:
        if not same_input_order(first, order):
            raise ValueError(
                f"{name} and {first_name} have different act-orders, so they cannot be one layer"
            )
    return first
