"""Read one module's weight, under the names and in the shapes that exporters give its tensors."""

import marshal
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import FLOAT_DTYPES, dtype_name
from glowplug.checkpoints import suffixes
from glowplug.checkpoints.producers import read_quantization
from glowplug.checkpoints.schemes import UNQUANTIZED, Quantization, Scheme
from glowplug.formats import FORMATS, Format, get_format
from glowplug.formats.base import EXPONENT_DTYPES, FLOAT_SCALE_DTYPES, PACKED_DTYPES
from glowplug.formats.mx import powers_of_two
from glowplug.formats.scales import is_valid_range, scale_range

_FLOATS = tuple(FLOAT_DTYPES.values())
_SINGLE_EXPERT = re.compile(r"experts\.\d")
# The bytes of the 32 MXFP4 weights that share a scale.
_GPT_OSS_BLOCK_BYTES = 16

# Keyword arguments for `QuantizedWeight`.
_Fields = dict[str, Any]
# The shapes that a scale may be stored in. The first is the one that it is brought to.
_Shapes = Sequence[tuple[int, ...]]


def read_weight(tensors: Mapping[str, Tensor], prefix: str, config: Any) -> _Fields:
    """Return the fields of a `QuantizedWeight`. `config` is what `read_quantization` takes."""
    if not hasattr(tensors, "keys") or not hasattr(tensors, "__getitem__"):
        raise TypeError(f"tensors must be a mapping of names, got {type(tensors).__name__}")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a module's name, got {type(prefix).__name__}")
    module = _ModuleTensors(tensors, prefix.removesuffix("."))
    try:
        quantization = _config_cache.read(config)
        (scheme,) = quantization.schemes([module.prefix])
    except ValueError as error:
        raise ValueError(f"{module.prefix}: {error}") from error
    fields = _read_module(module, scheme, quantization)
    for message in module.warnings:
        # Point at the caller of `QuantizedWeight.from_checkpoint`.
        warnings.warn(message, RuntimeWarning, stacklevel=3)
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


class _ModuleTensors:
    """One module's tensors by suffix, and the warnings that came up while they were read."""

    def __init__(self, tensors: Mapping[str, Tensor], prefix: str) -> None:
        self.prefix = prefix
        self.warnings: list[str] = []
        self._tensors = tensors
        self._loaded: dict[str, Tensor] = {}

    def name(self, suffix: str) -> str:
        """Return a tensor's full name. Without a prefix, it has no leading separator."""
        return self.prefix + suffix if self.prefix else suffix[1:]

    def is_itself_a_tensor(self) -> bool:
        return self.prefix in self._tensors

    def find(self, *candidates: str) -> str | None:
        """Return the first of these suffixes that the module has."""
        for suffix in candidates:
            if self.name(suffix) in self._tensors:
                return suffix
        return None

    def require(self, *candidates: str) -> str:
        """Like `find`, but the module must have one."""
        suffix = self.find(*candidates)
        if suffix is None:
            raise ValueError(f"the checkpoint lacks {' or '.join(map(self.name, candidates))}")
        return suffix

    def get(self, suffix: str) -> Tensor:
        """Return a tensor. The mapping may read from disk, so it is asked only once for each."""
        if suffix not in self._loaded:
            tensor = self._tensors[self.name(suffix)]
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{self.name(suffix)} is {type(tensor).__name__}, not a tensor")
            self._loaded[suffix] = tensor.detach()
        return self._loaded[suffix]

    def get_typed(self, suffix: str, dtypes: tuple[torch.dtype, ...], codec: Format) -> Tensor:
        """Return a tensor that `codec` needs in one of `dtypes`."""
        tensor = self.get(suffix)
        if tensor.dtype not in dtypes:
            allowed = " or ".join(map(dtype_name, dtypes))
            found = dtype_name(tensor.dtype)
            raise self.error(suffix, f"{codec.name} needs {allowed}, got {found}")
        return tensor

    def error(self, suffix: str, cause: str) -> ValueError:
        return ValueError(f"{self.name(suffix)}: {cause}")


def _read_module(module: _ModuleTensors, scheme: Scheme, quantization: Quantization) -> _Fields:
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
    if values.dtype in _FLOATS and not module.find(*suffixes.WEIGHT_SCALES):
        return {"format": UNQUANTIZED.format, "values": values}
    if scheme.refusal:
        raise module.error(values_suffix, scheme.refusal)

    if scheme == UNQUANTIZED or scheme.assumed:
        scheme = _infer_scheme(module, values_suffix, quantization.used())
    elif _is_deepseek_fp4_expert(module, values, scheme):
        scheme = Scheme("mxfp4", weight_only=True)
    return _read_quantized(module, values_suffix, scheme)


def _refuse_by_names(module: _ModuleTensors, scheme: Scheme) -> None:
    """Refuse what the names of the tensors show to be unsupported, before any tensor is loaded."""
    unsupported = module.find(*suffixes.UNSUPPORTED)
    if unsupported:
        raise module.error(unsupported, f"{suffixes.UNSUPPORTED[unsupported]} are not supported")
    if scheme.refusal:
        may_be_unquantized = module.find(".weight") and not module.find(*suffixes.WEIGHT_SCALES)
        if scheme.rotated or not may_be_unquantized:
            raise module.error(module.find(*suffixes.VALUES) or ".weight", scheme.refusal)


def _is_deepseek_fp4_expert(module: _ModuleTensors, values: Tensor, scheme: Scheme) -> bool:
    """DeepSeek-V4's quantization config says block FP8. It declares its FP4 experts elsewhere."""
    if scheme.format != "fp8_block" or values.dtype not in PACKED_DTYPES:
        return False
    return module.find(suffixes.SHORT_SCALE) is not None


def _infer_scheme(module: _ModuleTensors, values_suffix: str, used: set[Scheme]) -> Scheme:
    """Tell the format from the tensors. `used` has the schemes of the config's other modules."""
    if len(used) == 1:
        (only_scheme,) = used
        if only_scheme.refusal:
            raise module.error(values_suffix, only_scheme.refusal)
    codec = _infer_format(module, values_suffix)
    same_format = [scheme for scheme in used if scheme.format == codec.name]
    weight_only = bool(same_format) and all(scheme.weight_only for scheme in same_format)
    return Scheme(codec.name, weight_only=weight_only, assumed=True)


def _infer_format(module: _ModuleTensors, values_suffix: str) -> Format:
    values = module.get(values_suffix)
    for codec in reversed(FORMATS.values()):
        if codec.quantized and values.dtype in codec.checkpoint_value_dtypes:
            scale = module.get(module.require(*suffixes.SCALES))
            if codec.matches_tensors(values, scale):
                return codec
    raise module.error(values_suffix, f"no format has scaled {dtype_name(values.dtype)} values")


def _read_quantized(module: _ModuleTensors, values_suffix: str, scheme: Scheme) -> _Fields:
    codec = get_format(scheme.format)
    values = module.get_typed(values_suffix, codec.checkpoint_value_dtypes, codec)
    values = values.view(codec.value_dtypes[0])
    shape = codec.weight_shape(values.shape)
    if shape[-1] % codec.k_multiple:
        cause = f"{codec.name} needs K to be a multiple of {codec.k_multiple}: {shape[-1]}"
        raise module.error(values_suffix, cause)
    _refuse_zero_points(module)

    fields = {"format": codec.name, "values": values, "weight_only": scheme.weight_only}
    reader = _ScaleReader(module, codec, values.device)
    scale_suffix = module.require(*suffixes.SCALES)
    if codec.scale_dtype is None:
        shapes = _per_matrix(shape) if codec.shares_global_scale else _per_row(shape)
        fields["global_scale"] = reader.float_scale(scale_suffix, shapes)
    else:
        fields["scales"] = reader.block_scales(scale_suffix, _per_block(codec, shape))
        if codec.has_global_scale:
            global_suffix = _global_scale_suffix(module, values_suffix)
            fields["global_scale"] = reader.float_scale(global_suffix, _per_matrix(shape))

    if codec.has_global_scale and not scheme.weight_only:
        input_suffix = module.find(*suffixes.INPUT_SCALES)
        if input_suffix:
            fields["input_scale"] = reader.input_scale(input_suffix, shape)
        elif scheme.calibrated:
            module.warnings.append(
                f"the config promises input scales that the checkpoint lacks, so {codec.name} "
                "layers without one are not calibrated"
            )
    return fields


def _refuse_zero_points(module: _ModuleTensors) -> None:
    """Symmetric exports may store zero points too, which are then all zero."""
    if module.find(suffixes.ZERO_POINT):
        zero_points = module.get(suffixes.ZERO_POINT)
        if not zero_points.is_meta and zero_points.float().any():
            raise module.error(suffixes.ZERO_POINT, "zero points are not supported")


def _global_scale_suffix(module: _ModuleTensors, values_suffix: str) -> str:
    """Prefer the name that is used by the producer who named the values."""
    modelopt, compressed_tensors = suffixes.GLOBAL_SCALES
    if values_suffix == ".weight":
        return module.require(modelopt, compressed_tensors)
    return module.require(compressed_tensors, modelopt)


def _per_matrix(weight_shape: tuple[int, ...]) -> _Shapes:
    experts = weight_shape[:-2]
    return [experts, (*experts, 1), (*experts, 1, 1), (), (1,)]


def _per_row(weight_shape: tuple[int, ...]) -> _Shapes:
    rows = weight_shape[:-1]
    return [rows, (*rows, 1)]


def _per_block(codec: Format, weight_shape: tuple[int, ...]) -> _Shapes:
    *experts, rows, columns = codec.scales_shape(weight_shape)
    return [(*experts, rows, columns), (*experts, rows, 1, columns, 1)]


class _ScaleReader:
    """Reads a module's scales as multipliers on `device`, and checks them."""

    def __init__(self, module: _ModuleTensors, codec: Format, device: torch.device) -> None:
        self._module = module
        self._codec = codec
        self._device = device

    def block_scales(self, suffix: str, shapes: _Shapes) -> Tensor:
        """Return block scales in the codec's dtype."""
        scales = self._load(suffix, shapes, self._codec.checkpoint_scale_dtypes)
        if self._codec.scale_dtype == torch.float32:
            scales = _to_float32(scales)
        return self._checked(suffix, scales, shapes[0])

    def float_scale(self, suffix: str, shapes: _Shapes, *, may_be_unset: bool = False) -> Tensor:
        """Return a float32 scale. With `may_be_unset`, a divisor of zero gives a scale of zero."""
        stored = self._load(suffix, shapes, FLOAT_SCALE_DTYPES)
        scale = _to_float32(stored)
        if suffix in suffixes.DIVISORS:
            if may_be_unset:
                scale = scale.masked_fill(scale == 0, torch.inf)
            scale = scale.reciprocal()
        return self._checked(suffix, scale, shapes[0])

    def input_scale(self, suffix: str, weight_shape: tuple[int, ...]) -> Tensor | None:
        """Return the input scale, or None if calibration never reached the module.

        Calibration then leaves a scale of zero, or a divisor of zero or infinity.
        """
        module = self._module
        scale = self.float_scale(suffix, _per_matrix(weight_shape), may_be_unset=True)
        # A single expert keeps its zero. The MoE layer gives it the largest scale of the others.
        is_single_expert = len(weight_shape) == 2 and _SINGLE_EXPERT.search(module.prefix)
        if scale.is_meta or module.get(suffix).is_meta or is_single_expert or scale.any():
            return scale
        module.warnings.append(
            f"{module.name(suffix)}: the input scale is zero, "
            "so the layer is read as not calibrated"
        )
        return None

    def _load(self, suffix: str, shapes: _Shapes, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        """Check a scale's dtype and shape. Exponents are returned as bytes."""
        codec = self._codec
        scale = self._module.get_typed(suffix, dtypes, codec)
        if scale.shape not in shapes:
            expected = str(list(shapes[0]))
            if suffix in suffixes.SCALES and codec.scale_dtype is not None:
                expected += f" (blocks of {codec.block[0]}x{codec.block[1]})"
            cause = f"{codec.name} needs {expected}, got {list(scale.shape)}"
            raise self._module.error(suffix, cause)
        scale = scale.to(self._device)
        if scale.numel() == 1 and scale.shape != shapes[0]:
            scale = scale.reshape(()).expand(shapes[0]).contiguous()
        if scale.dtype in EXPONENT_DTYPES:
            scale = scale.view(torch.uint8)
        return scale

    def _checked(self, suffix: str, scale: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Check a scale's values, and return it in `shape`."""
        if not scale.is_meta and not is_valid_range(*scale_range(scale)):
            rule = "above zero" if suffix in suffixes.DIVISORS else "finite and not negative"
            raise self._module.error(suffix, f"scales must be {rule}")
        return scale if scale.shape == shape else scale.reshape(shape)


def _to_float32(scale: Tensor) -> Tensor:
    return powers_of_two(scale) if scale.dtype == torch.uint8 else scale.float()


def _read_gpt_oss_quantized(module: _ModuleTensors) -> _Fields:
    """gpt-oss stores MXFP4 as `[E, N, K / 32, 16]` bytes, with `[E, N, K / 32]` scales."""
    codec = get_format("mxfp4")
    suffix = module.require(suffixes.GPT_OSS_VALUES)
    blocks = module.get_typed(suffix, codec.checkpoint_value_dtypes, codec).view(torch.uint8)
    if blocks.ndim not in (3, 4) or blocks.shape[-1] != _GPT_OSS_BLOCK_BYTES or not blocks.numel():
        raise module.error(suffix, f"must be [E, N, K / 32, 16], got {list(blocks.shape)}")
    reader = _ScaleReader(module, codec, blocks.device)
    scales = reader.block_scales(module.require(suffixes.GPT_OSS_SCALES), [blocks.shape[:-1]])
    values = blocks.flatten(-2)
    return {"format": codec.name, "values": values, "scales": scales, "weight_only": True}


def _read_gpt_oss_unquantized(module: _ModuleTensors) -> _Fields:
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
