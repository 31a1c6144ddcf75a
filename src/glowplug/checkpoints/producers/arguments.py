"""Find the scheme for a description of weights and activations, in compressed-tensors' terms."""

from glowplug.checkpoints.producers.common import QuantizationArgs, block_size, word
from glowplug.checkpoints.producers.int4 import int4_scheme
from glowplug.checkpoints.schemes import Packing, Scheme
from glowplug.formats import FORMATS, Format
from glowplug.formats.base import DeclaredWeights
from glowplug.formats.int4 import WHOLE_ROWS

# compressed-tensors' name for the only layout of integers that is read.
PACKED_INTEGERS = "pack-quantized"
# compressed-tensors calls the rule that chose the scales an observer. This one goes by the error.
SEARCH_OBSERVER = "mse"


def scheme_of(weights: QuantizationArgs, inputs: QuantizationArgs, layout: str) -> Scheme:
    """Return the scheme of a module. `inputs` has no fields set if they are not quantized.

    `layout` names the way that its values are stored. That matters only for integers.
    """
    codec = _find_format(weights)
    if codec is None:
        return Scheme(refusal=f"{_describe(weights)} are not supported")
    method = "search" if word(weights.observer) == SEARCH_OBSERVER else "max"
    zero_points = weights.symmetric is False
    act_order = word(weights.actorder) in ("group", "dynamic", "true")
    if codec.group_size is not None:
        if layout != PACKED_INTEGERS:
            return Scheme(refusal=f"{_describe(weights)} are not supported in the layout {layout}")
        is_by_row = (word(weights.strategy) or _implied_strategy(weights)) == "channel"
        return int4_scheme(
            Packing.COMPRESSED_TENSORS,
            WHOLE_ROWS if is_by_row else weights.group_size,
            zero_points=zero_points,
            act_order=act_order,
            method=method,
        )
    if zero_points or act_order:
        return Scheme(
            refusal="float weights with zero points or reordered groups are not supported"
        )
    if not _can_quantize_inputs(codec, weights, inputs):
        return Scheme(codec.name, weight_only=True, method=method)
    # `dynamic` may also be "local", which means dynamic block scales under a static global one.
    is_static = word(inputs.dynamic) != "true"
    return Scheme(codec.name, calibrated=is_static and codec.has_global_scale, method=method)


def _can_quantize_inputs(
    codec: Format, weights: QuantizationArgs, inputs: QuantizationArgs
) -> bool:
    """Kernels take activations of the weights' width, and mxfp8 ones for mxfp4 experts."""
    if codec.name == "mxfp4" and _find_format(inputs) is FORMATS["mxfp8"]:
        return True
    return inputs.num_bits == weights.num_bits and word(inputs.type) != "int"


def _find_format(weights: QuantizationArgs) -> Format | None:
    declared = DeclaredWeights(
        type=word(weights.type),
        num_bits=weights.num_bits,
        strategy=word(weights.strategy) or _implied_strategy(weights),
        group_size=weights.group_size,
        block=block_size(weights.block_structure),
        scale_dtype=word(weights.scale_dtype),
    )
    for codec in FORMATS.values():
        if codec.matches_config(declared):
            return codec
    return None


def _implied_strategy(weights: QuantizationArgs) -> str:
    if weights.block_structure:
        return "block"
    if weights.group_size == WHOLE_ROWS:
        return "channel"
    return "group" if weights.group_size else "tensor"


def _describe(weights: QuantizationArgs) -> str:
    """Return words such as "4-bit int weights with a scale per group 128"."""
    number_type = word(weights.type) or "int"
    strategy = word(weights.strategy) or "group"
    size = word(weights.block_structure or weights.group_size)
    scaled_unit = f"{strategy} {size}".strip()
    return f"{word(weights.num_bits)}-bit {number_type} weights with a scale per {scaled_unit}"
