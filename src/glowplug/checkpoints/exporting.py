"""Express quantized weights as compressed-tensors does: tensors by suffix, and a config.

`tensors.py` and `producers/compressed_tensors.py` read what this file writes.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from glowplug.checkpoints import suffixes
from glowplug.checkpoints.int4_packing import as_words, pack_words, reorder_columns
from glowplug.checkpoints.producers.arguments import PACKED_INTEGERS, SEARCH_OBSERVER
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.int4 import GROUP_SIZES, SYMMETRIC_ZERO_POINT, WHOLE_ROWS

# compressed-tensors' name for the way that each format is stored.
_COMPRESSION = {
    "fp8_tensor": "float-quantized",
    "fp8_channel": "float-quantized",
    "fp8_block": "float-quantized",
    "mxfp8": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "int4": PACKED_INTEGERS,
}
# The format that holds the same values with a global scale for each row.
_WITH_SCALE_PER_ROW = {"fp8_tensor": "fp8_channel"}
_FP8_PER_TENSOR = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor"}
_REQUANTIZE_HINT = "To save the layer, reload it from dense weights, which are quantized anew"


@dataclass(frozen=True)
class ExportScheme:
    """What the modules of one config group have in common.

    Attributes:
        format: The format of their weights.
        activation_format: The format of their inputs, or None if those stay in 16 bits.
        calibrated: They have a static input scale.
        method: How their scales were chosen.
        group_size, zero_points, act_order: For int4, as in a layer's spec.
    """

    format: str
    activation_format: str | None
    calibrated: bool
    method: str
    group_size: int | None = None
    zero_points: bool = False
    act_order: bool = False


def fit_scales(name: str, weights: Mapping[str, QuantizedWeight]) -> dict[str, QuantizedWeight]:
    """Return a layer's weights, unchanged in value, with scales that compressed-tensors can hold.

    Raises:
        ValueError: It cannot hold them. The message calls the layer `name`.
    """
    format_name = next(iter(weights.values())).format
    if format_name not in _COMPRESSION:
        raise ValueError(f"cannot save {name}: compressed-tensors has no format {format_name}")
    if any(weight.group_size is not None for weight in weights.values()):
        return _with_whole_groups(weights)
    if any(_has_mixed_global_scales(weight) for weight in weights.values()):
        if format_name not in _WITH_SCALE_PER_ROW:
            raise ValueError(
                f"cannot save {name}: its rows have different global scales, and "
                f"compressed-tensors has one for each {format_name} matrix. {_REQUANTIZE_HINT}"
            )
        format_name = _WITH_SCALE_PER_ROW[format_name]
    return {
        role: _with_block_scales(name, replace(weight, format=format_name))
        for role, weight in weights.items()
    }


def _with_whole_groups(weights: Mapping[str, QuantizedWeight]) -> dict[str, QuantizedWeight]:
    """compressed-tensors has no short group after whole ones. Smaller groups fill such a row."""
    size = next(iter(weights.values())).group_size
    assert size is not None
    if size != WHOLE_ROWS:
        widths = [weight.shape[-1] for weight in weights.values()]
        smaller = [each for each in GROUP_SIZES if each <= size]
        size = max(each for each in smaller if all(k < each or k % each == 0 for k in widths))
    return {role: weight.with_group_size(size) for role, weight in weights.items()}


def _has_mixed_global_scales(weight: QuantizedWeight) -> bool:
    scale = weight.global_scale
    if scale is None or not get_format(weight.format).shares_global_scale:
        return False
    return bool((scale != scale[..., :1]).any())


def _with_block_scales(name: str, weight: QuantizedWeight) -> QuantizedWeight:
    """Undo `with_row_scales`."""
    if weight.scales is None or not weight.row_scales:
        return weight
    block_rows = get_format(weight.format).block[0]
    by_block = replace(weight, scales=weight.scales[..., ::block_rows, :])
    if not by_block.with_row_scales().tensors()["scales"].equal(weight.scales):
        raise ValueError(
            f"cannot save {name}: its scales differ within a block of {block_rows} rows, which "
            f"share one in a {weight.format} checkpoint. {_REQUANTIZE_HINT}"
        )
    return by_block


def module_tensors(
    weight: QuantizedWeight, scheme: ExportScheme, dtype: torch.dtype = torch.bfloat16
) -> dict[str, Tensor]:
    """Return by suffix the tensors of a `[N, K]` weight that has been through `fit_scales`.

    `dtype` is the model's.
    """
    if weight.group_size is not None:
        return _int4_tensors(weight, dtype)
    codec = get_format(weight.format)
    is_packed = codec.weights_per_value > 1
    tensors = {".weight_packed" if is_packed else ".weight": weight.values}
    global_scale = weight.global_scale
    input_scale = weight.input_scale if scheme.calibrated else None

    if weight.scales is not None:
        tensors[".weight_scale"] = weight.scales
        # Beside block scales, global scales are divisors. `narrow_divisors` makes them float32.
        if global_scale is not None:
            tensors[".weight_global_scale"] = global_scale[:1].double().reciprocal()
        if input_scale is not None:
            tensors[".input_global_scale"] = input_scale.reshape(1).double().reciprocal()
        return tensors

    assert global_scale is not None
    is_per_tensor = codec.shares_global_scale
    tensors[".weight_scale"] = global_scale[:1] if is_per_tensor else global_scale[:, None]
    if input_scale is not None:
        tensors[".input_scale"] = input_scale.reshape(1)
    return tensors


def int4_tensors_by_row(weight: QuantizedWeight) -> dict[str, Tensor]:
    """Return an int4 weight's tensors with no packing along N, as early releases wrote them."""
    values = weight.values
    tensors = {".weight_scale": weight.tensors()["scales"]}
    if weight.zero_points is not None:
        tensors[suffixes.ZERO_POINT] = weight.zero_points.to(torch.int8) - SYMMETRIC_ZERO_POINT
    if weight.input_order is not None:
        # A checkpoint has the columns in the order of the inputs, and names the group of each.
        places = weight.input_order.argsort()
        values = reorder_columns(values, places)
        tensors[suffixes.WEIGHT_G_IDX] = (places // weight.codec.block[1]).int()
    return {".weight_packed": as_words(values), **tensors}


def _int4_tensors(weight: QuantizedWeight, dtype: torch.dtype) -> dict[str, Tensor]:
    """The scales are in `dtype`, as compressed-tensors has them, unless that would round them."""
    tensors = int4_tensors_by_row(weight)
    scales = tensors[".weight_scale"]
    narrowed = (scales.to(each) for each in (dtype, torch.float16, torch.bfloat16))
    tensors[".weight_scale"] = next((s for s in narrowed if s.float().equal(scales)), scales)
    tensors[suffixes.WEIGHT_SHAPE] = torch.tensor(weight.shape, device=weight.device)
    if weight.zero_points is not None:
        tensors[suffixes.ZERO_POINT] = pack_words(weight.zero_points.mT).mT
    return tensors


def experts_target(name: str) -> str:
    """Return the entry of `targets` or `ignore` for all experts of the module `name`."""
    return rf"re:^{re.escape(name)}\..*"


class ConfigBuilder:
    """Collects the schemes of a model's modules, and makes its `quantization_config`.

    The most common scheme targets the class `Linear`. The others list their modules.

    Attributes:
        fp8_cache: The checkpoint has scales for an FP8 KV cache.
    """

    def __init__(self) -> None:
        self.fp8_cache = False
        # These dicts serve as sets that keep their order.
        self._targets: dict[ExportScheme, dict[str, None]] = {}
        self._always_named: set[str] = set()
        self._ignored: dict[str, None] = {}

    def add(self, scheme: ExportScheme, targets: Iterable[str], *, always_named: bool) -> None:
        """Add a module under its names. `always_named` is for one that engines assume is dense."""
        names = dict.fromkeys(targets)
        self._targets.setdefault(scheme, {}).update(names)
        if always_named:
            self._always_named.update(names)

    @property
    def has_act_order(self) -> bool:
        return any(scheme.act_order for scheme in self._targets)

    def ignore(self, targets: Iterable[str]) -> None:
        """Add an unquantized module under its names."""
        self._ignored.update(dict.fromkeys(targets))

    def build(self) -> dict[str, Any] | None:
        """Return the config, or None if the checkpoint is a plain dense one."""
        if not self._targets and not self.fp8_cache:
            return None
        groups = {}
        schemes = sorted(self._targets, key=lambda scheme: -len(self._targets[scheme]))
        for index, scheme in enumerate(schemes):
            targets = list(self._targets[scheme])
            if index == 0 and not self._always_named.issuperset(targets):
                targets = ["Linear", *(name for name in targets if name in self._always_named)]
            groups[f"group_{index}"] = {
                "format": _COMPRESSION[scheme.format],
                "targets": targets,
                "weights": _weight_args(scheme),
                "input_activations": _activation_args(scheme),
                "output_activations": None,
            }

        compressions = {_COMPRESSION[scheme.format] for scheme in schemes}
        if len(compressions) > 1:
            compression = "mixed-precision"
        else:
            compression = next(iter(compressions), "dense")
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": compression,
            "config_groups": groups,
            "ignore": list(self._ignored),
            "kv_cache_scheme": _FP8_PER_TENSOR | {"dynamic": False} if self.fp8_cache else None,
        }


def _weight_args(scheme: ExportScheme) -> dict[str, Any]:
    is_int4 = scheme.group_size is not None
    args = (_int4_args(scheme) if is_int4 else _scale_args(scheme.format)) | {"dynamic": False}
    if scheme.method == "search":
        args["observer"] = SEARCH_OBSERVER
    return args


def _int4_args(scheme: ExportScheme) -> dict[str, Any]:
    args: dict[str, Any] = {"num_bits": 4, "type": "int", "symmetric": not scheme.zero_points}
    if scheme.group_size == WHOLE_ROWS:
        return args | {"strategy": "channel"}
    args |= {"strategy": "group", "group_size": scheme.group_size}
    return args | {"actorder": "group"} if scheme.act_order else args


def _activation_args(scheme: ExportScheme) -> dict[str, Any] | None:
    if scheme.activation_format is None:
        return None
    codec = get_format(scheme.activation_format)
    if codec.scale_dtype is None:
        if scheme.calibrated:
            return _FP8_PER_TENSOR | {"dynamic": False}
        return _FP8_PER_TENSOR | {"strategy": "token", "dynamic": True}
    block_rows, block_columns = codec.block
    if block_rows > 1:
        return _FP8_PER_TENSOR | {"strategy": "group", "group_size": block_columns, "dynamic": True}
    # "local" means dynamic block scales under a static global one.
    return _scale_args(codec.name) | {"dynamic": "local" if scheme.calibrated else True}


def _scale_args(format_name: str) -> dict[str, Any]:
    """Return the fields that say how wide a format's values are, and which share a scale."""
    codec = get_format(format_name)
    args = {"num_bits": 8 // codec.weights_per_value, "type": "float", "symmetric": True}
    block_rows, block_columns = codec.block
    if codec.scale_dtype is None:
        return args | {"strategy": "tensor" if codec.shares_global_scale else "channel"}
    if block_rows > 1:
        return args | {"strategy": "block", "block_structure": [block_rows, block_columns]}
    return args | {
        "strategy": "tensor_group" if codec.has_global_scale else "group",
        "group_size": block_columns,
        "scale_dtype": str(codec.scale_dtype),
    }
