"""Read one module's weight, under the names and in the shapes that exporters give its tensors."""

import marshal
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import FLOAT_DTYPES, dtype_name
from glowplug._util.messages import give_warning
from glowplug.checkpoints import suffixes
from glowplug.checkpoints.int4_tensors import read_int4
from glowplug.checkpoints.module_tensors import ModuleTensors
from glowplug.checkpoints.producers import read_quantization
from glowplug.checkpoints.scale_reader import ScaleReader, per_block, per_matrix, per_row
from glowplug.checkpoints.schemes import UNQUANTIZED, Quantization, Scheme
from glowplug.formats import FORMATS, Format, get_format
from glowplug.formats.base import PACKED_DTYPES

_FLOATS = tuple(FLOAT_DTYPES.values())
# The bytes of the 32 MXFP4 weights that share a scale.
_GPT_OSS_BLOCK_BYTES = 16

# Keyword arguments for `QuantizedWeight`.
_Fields = dict[str, Any]


def read_weight(tensors: Mapping[str, Tensor], prefix: str, config: Any) -> _Fields:
    """Return the fields of a `QuantizedWeight`. `config` is what `read_quantization` takes."""
    if not hasattr(tensors, "keys") or not hasattr(tensors, "__getitem__"):
        raise TypeError(f"tensors must be a mapping of names, got {type(tensors).__name__}")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a module's name, got {type(prefix).__name__}")
    module = ModuleTensors(tensors, prefix.removesuffix("."))
    try:
        quantization = _config_cache.read(config)
        (scheme,) = quantization.schemes([module.prefix])
    except ValueError as error:
        raise ValueError(f"{module.prefix}: {error}") from error
    fields = _read_module(module, scheme, quantization)
    for message in module.warnings:
        # Point at the caller of `QuantizedWeight.from_checkpoint`.
        give_warning(message, RuntimeWarning, stacklevel=3)
    return fields


class _ConfigCache:
    """Parses a config again only if it differs from the last one in a value, a type or an order."""

    # Unlike later versions, the output of this one does not depend on which objects are shared.
    _MARSHAL_VERSION = 2

    def __init__(self) -> None:
        # One tuple, so that another thread never sees a config with the wrong result.
        self._last = (b"", Quantization())

    def read(self, config: Any) -> Quantization:
        try:
            content = marshal.dumps(config, self._MARSHAL_VERSION)
        except ValueError:
            # It is parsed already, or not made of plain dicts and lists.
            return read_quantization(config)
        last_content, quantization = self._last
        if content != last_content:
            quantization = read_quantization(config)
            self._last = (content, quantization)
        return quantization


_config_cache = _ConfigCache()


def _read_module(module: ModuleTensors, scheme: Scheme, quantization: Quantization) -> _Fields:
    """Read a module, given the `scheme` that `quantization` assigns to it."""
    _refuse_by_names(module, scheme)
    if module.find(suffixes.GPT_OSS_VALUES, suffixes.GPT_OSS_SCALES):
        return _read_gpt_oss_quantized(module)
    if not module.find(*suffixes.VALUES) and module.is_itself_a_tensor():
        return _read_gpt_oss_unquantized(module)

    values_suffix = module.require(*suffixes.VALUES)
    values = module.get(values_suffix)
    if values.ndim not in (2, 3) or values.numel() == 0:
        raise module.error(values_suffix, f"must be [N, K] or [E, N, K], got {list(values.shape)}")
    # Lists of unquantized modules are incomplete, so trust the tensors over the config.
    is_dense = values.dtype in _FLOATS and values_suffix != suffixes.QWEIGHT
    if is_dense and not module.find(*suffixes.WEIGHT_SCALES):
        return {"format": UNQUANTIZED.format, "values": values}
    if scheme.refusal:
        raise module.error(values_suffix, scheme.refusal)

    if scheme == UNQUANTIZED or scheme.assumed:
        scheme = _infer_scheme(module, values_suffix, quantization.final_schemes)
    elif _is_deepseek_fp4_expert(module, values, scheme):
        scheme = Scheme("mxfp4", weight_only=True)
    try:
        return _read_quantized(module, values_suffix, scheme, quantization)
    except ValueError:
        other_scheme = _scheme_of_other_group(module, values_suffix, scheme, quantization)
        if other_scheme is None:
            raise
    return _read_quantized(module, values_suffix, other_scheme, quantization)


def _scheme_of_other_group(
    module: ModuleTensors, values_suffix: str, scheme: Scheme, quantization: Quantization
) -> Scheme | None:
    """Return another of the config's schemes, if the module's tensors are in its format.

    A config may list modules by the names that they had in memory, or those of fused layers. They
    then seem to belong to the group for all other modules.
    """
    used = quantization.final_schemes
    if any(each.refusal for each in used):
        return None
    try:
        inferred = _infer_scheme(module, values_suffix, used)
    except ValueError:
        return None
    other_formats = {each.format for each in used} - {scheme.format}
    return inferred if inferred.format in other_formats else None


def _refuse_by_names(module: ModuleTensors, scheme: Scheme) -> None:
    """Refuse what the names of the tensors show to be unsupported, before any tensor is loaded."""
    unsupported = module.find(*suffixes.UNSUPPORTED)
    if unsupported:
        raise module.error(unsupported, f"{suffixes.UNSUPPORTED[unsupported]} are not supported")
    if module.find(suffixes.QWEIGHT) and module.find(".weight"):
        raise module.error(suffixes.QWEIGHT, f"{module.name('.weight')} gives the same weight")
    if scheme.refusal:
        may_be_unquantized = module.find(".weight") and not module.find(*suffixes.WEIGHT_SCALES)
        if scheme.rotated or not may_be_unquantized:
            raise module.error(module.find(*suffixes.VALUES) or ".weight", scheme.refusal)


def _is_deepseek_fp4_expert(module: ModuleTensors, values: Tensor, scheme: Scheme) -> bool:
    """DeepSeek-V4's quantization config says block FP8. It declares its FP4 experts elsewhere."""
    if scheme.format != "fp8_block" or values.dtype not in PACKED_DTYPES:
        return False
    return module.find(suffixes.SHORT_SCALE) is not None


def _infer_scheme(module: ModuleTensors, values_suffix: str, used: frozenset[Scheme]) -> Scheme:
    """Tell the format from the tensors. `used` has the schemes of the config's other modules."""
    if len(used) == 1:
        (only_scheme,) = used
        if only_scheme.refusal:
            raise module.error(values_suffix, only_scheme.refusal)
    codec = _infer_format(module, values_suffix)
    same_format = [scheme for scheme in used if scheme.format == codec.name]
    weight_only = bool(same_format) and all(scheme.weight_only for scheme in same_format)
    method = "search" if any(scheme.method == "search" for scheme in same_format) else "max"
    return Scheme(codec.name, weight_only=weight_only, method=method, assumed=True)


def _infer_format(module: ModuleTensors, values_suffix: str) -> Format:
    values = module.get(values_suffix)
    if values_suffix == suffixes.QWEIGHT:
        return get_format("int4")
    for codec in reversed(FORMATS.values()):
        if codec.quantized and values.dtype in codec.checkpoint_value_dtypes:
            scale = module.get(module.require(*suffixes.SCALES))
            if codec.matches_tensors(values, scale):
                return codec
    raise module.error(values_suffix, f"no format has scaled {dtype_name(values.dtype)} values")


def _read_quantized(
    module: ModuleTensors, values_suffix: str, scheme: Scheme, quantization: Quantization
) -> _Fields:
    codec = get_format(scheme.format)
    if codec.group_size is not None:
        return read_int4(module, values_suffix, scheme, quantization.final_schemes)
    if module.find(suffixes.WEIGHT_G_IDX):
        cause = f"{codec.name} weights with reordered groups are not supported"
        raise module.error(suffixes.WEIGHT_G_IDX, cause)
    values = module.get_typed(values_suffix, codec.checkpoint_value_dtypes, codec)
    values = values.view(codec.value_dtypes[0])
    shape = codec.weight_shape(values.shape)
    if shape[-1] % codec.k_multiple:
        cause = f"{codec.name} needs K to be a multiple of {codec.k_multiple}: {shape[-1]}"
        raise module.error(values_suffix, cause)
    _refuse_zero_points(module, suffixes.ZERO_POINT)

    fields: _Fields = {"format": codec.name, "values": values}
    fields |= {"weight_only": scheme.weight_only, "method": scheme.method}
    reader = ScaleReader(module, codec, values.device)
    scale_suffix = module.require(*suffixes.SCALES)
    if codec.scale_dtype is None:
        shapes = per_matrix(shape) if codec.shares_global_scale else per_row(shape)
        fields["global_scale"] = reader.float_scale(scale_suffix, shapes)
    else:
        fields["scales"] = reader.block_scales(scale_suffix, per_block(codec, shape))
        if codec.has_global_scale:
            global_suffix = _global_scale_suffix(module, values_suffix)
            fields["global_scale"] = reader.float_scale(global_suffix, per_matrix(shape))

    if codec.has_global_scale and not scheme.weight_only:
        input_suffix = module.find(*suffixes.INPUT_SCALES)
        if input_suffix:
            _refuse_zero_points(module, suffixes.INPUT_ZERO_POINT)
            fields["input_scale"] = reader.input_scale(input_suffix, shape)
        elif scheme.calibrated:
            module.warnings.append(
                f"the config promises input scales that the checkpoint lacks, so {codec.name} "
                "layers without one are not calibrated"
            )
    return fields


def _refuse_zero_points(module: ModuleTensors, suffix: str) -> None:
    """Symmetric exports may store zero points too, which are then all zero."""
    if module.find(suffix):
        zero_points = module.get(suffix)
        if not zero_points.is_meta and zero_points.float().any():
            raise module.error(suffix, "zero points are not supported")


def _global_scale_suffix(module: ModuleTensors, values_suffix: str) -> str:
    """Prefer the name that is used by the producer who named the values."""
    modelopt, compressed_tensors = suffixes.GLOBAL_SCALES
    if values_suffix == ".weight":
        return module.require(modelopt, compressed_tensors)
    return module.require(compressed_tensors, modelopt)


def _read_gpt_oss_quantized(module: ModuleTensors) -> _Fields:
    """gpt-oss stores MXFP4 as `[E, N, K / 32, 16]` bytes, with `[E, N, K / 32]` scales."""
    codec = get_format("mxfp4")
    suffix = module.require(suffixes.GPT_OSS_VALUES)
    blocks = module.get_typed(suffix, codec.checkpoint_value_dtypes, codec).view(torch.uint8)
    if blocks.ndim not in (3, 4) or blocks.shape[-1] != _GPT_OSS_BLOCK_BYTES or not blocks.numel():
        raise module.error(suffix, f"must be [E, N, K / 32, 16], got {list(blocks.shape)}")
    reader = ScaleReader(module, codec, blocks.device)
    scales = reader.block_scales(module.require(suffixes.GPT_OSS_SCALES), [blocks.shape[:-1]])
    values = blocks.flatten(-2)
    return {"format": codec.name, "values": values, "scales": scales, "weight_only": True}


def _read_gpt_oss_unquantized(module: ModuleTensors) -> _Fields:
    """Unquantized gpt-oss stores experts as `[E, K, N]`. Only their `[E, N]` bias confirms that."""
    values = module.get("")
    if values.ndim != 3 or values.dtype not in _FLOATS or not module.find(suffixes.GPT_OSS_BIAS):
        raise module.error(
            "",
            "this is a tensor, and the prefix must name its module; "
            'for unquantized experts, give them to quantize(..., "bf16") as [E, N, K]',
        )
    num_experts, _, n = values.shape
    if module.get(suffixes.GPT_OSS_BIAS).shape != (num_experts, n):
        raise module.error(suffixes.GPT_OSS_BIAS, f"must be {[num_experts, n]}")
    return {"format": UNQUANTIZED.format, "values": values.mT}
