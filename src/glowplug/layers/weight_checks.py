"""Checks on a layer's quantized weights, and the fields of its spec that they decide.

Weights are given by role: "weight" for a linear layer; "gate", "up" and "down" for experts.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from glowplug._util.messages import give_warning
from glowplug.formats import QuantizedWeight, get_format
from glowplug.ops.spec import WeightedSpec

Weights = Mapping[str, QuantizedWeight]


def as_weight(name: str, weight: object, ndim: int) -> QuantizedWeight:
    """Check a constructor's weight. A plain tensor counts as unquantized."""
    if isinstance(weight, Tensor):
        weight = QuantizedWeight("bf16", weight.detach())
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(
            f"{name} must be a QuantizedWeight or a tensor, got {type(weight).__name__}"
        )
    if len(weight.shape) != ndim:
        wanted = "[N, K]" if ndim == 2 else "[E, N, K]"
        raise ValueError(f"{name} must be {wanted}, got {list(weight.shape)}")
    return weight


def check_scales(weights: Weights) -> dict[str, QuantizedWeight]:
    """Check a constructor's scales. An input scale of zero would give only zeros: it is dropped."""
    if any(_is_all_zero(weight.input_scale) for weight in weights.values()):
        message = "the input scale is zero, so the layer is not calibrated"
        give_warning(message, RuntimeWarning, stacklevel=3)
        weights = {role: replace(weight, input_scale=None) for role, weight in weights.items()}
    for weight in weights.values():
        weight.check_scales()
    return dict(weights)


def _is_all_zero(scale: Tensor | None) -> bool:
    return scale is not None and not scale.is_meta and not scale.any()


def spec_fields_of(weights: Weights) -> dict[str, Any]:
    """Return the fields of a `WeightedSpec` that the weights decide."""
    first = next(iter(weights.values()))
    return {
        "format": first.format,
        "calibrated": first.input_scale is not None,
        "weight_only": any(weight.weight_only for weight in weights.values()),
        "row_scales": any(weight.row_scales for weight in weights.values()),
        "mixed_scales": has_mixed_scales(weights),
        **group_fields_of(weights.values()),
    }


def group_fields_of(weights: Collection[QuantizedWeight]) -> dict[str, Any]:
    """Return the `group_fields` of the leanest spec that holds all these weights of one format."""
    if all(weight.group_size is None for weight in weights):
        return {"group_size": None, "zero_points": False, "act_order": False}
    finest = min((weight.codec for weight in weights), key=lambda codec: codec.block[1])
    return {
        "group_size": finest.group_size,
        "zero_points": any(weight.zero_points is not None for weight in weights),
        "act_order": any(weight.input_order is not None for weight in weights),
    }


def with_groups_of(spec: WeightedSpec, weight: QuantizedWeight) -> QuantizedWeight:
    """Return the same weight with the groups, the zero points and the act-order of `spec`."""
    if spec.group_size is None:
        return weight
    weight = weight.with_group_size(spec.group_size)
    if spec.zero_points:
        weight = weight.with_zero_points()
    return weight.with_input_order() if spec.act_order else weight


def has_mixed_scales(weights: Weights) -> bool:
    """Whether rows that should share a global scale have different ones."""
    first = next(iter(weights.values()))
    if not get_format(first.format).shares_global_scale:
        return False
    return global_scales_differ({role: w.tensors()["global_scale"] for role, w in weights.items()})


def global_scales_differ(scales: Mapping[str, Tensor]) -> bool:
    """Whether any matrix has rows with different global scales. Each role's are `[..., N]`."""
    for role, scale in scales.items():
        # A fused kernel takes gate and up as one matrix.
        reference = scales["gate"] if role == "up" and "gate" in scales else scale
        if not scale.is_meta and (scale != reference[..., :1]).any():
            return True
    return False


def fill_uncalibrated_experts(input_scale: Tensor) -> Tensor:
    """Calibration leaves zero for an expert that no token reached. Give it the largest scale."""
    return torch.where(input_scale > 0, input_scale, input_scale.amax())
