"""One module's tensors, under the names and in the shapes that exporters give them."""

import marshal
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import FLOAT_DTYPES, dtype_name
from glowplug.checkpoints.producers import read_quantization
from glowplug.checkpoints.schemes import UNQUANTIZED, Quantization, Scheme
from glowplug.formats.base import FP8, Format, ceil_div
from glowplug.formats.mx import powers_of_two
from glowplug.formats.registry import get_format
from glowplug.formats.scales import scale_range

_FLOATS = tuple(FLOAT_DTYPES.values())
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_PACKED = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_VALUES = (".weight", ".weight_packed")
# `weight_scale_inv` multiplies, in spite of its name.
_SCALES = (".weight_scale", ".weight_scale_inv")
# DeepSeek-V4's name. Beside a float weight it is some other parameter.
_SHORT_SCALE = ".scale"
_ANY_SCALE = (*_SCALES, _SHORT_SCALE)
_ONE_EXPERT = re.compile(r"experts\.\d")
_GLOBAL_SCALES = (".weight_scale_2", ".weight_global_scale")
_INPUT_SCALES = (".input_scale", ".input_global_scale", ".activation_scale")
_DIVISORS = (".weight_global_scale", ".input_global_scale")
# To overlook one of these would give a weight that looks right and is not.
_FOREIGN = {
    ".qweight": "AWQ and GPTQ weights",
    ".weight_g_idx": "weights with reordered groups",
    ".pre_quant_scale": "weights for smoothed inputs (AWQ, SmoothQuant)",
    ".svdquant_lora_a": "SVDQuant weights",
    ".weight.absmax": "bitsandbytes weights",
    ".bitmask": "packed sparse weights",
}
# The field of a `QuantizedWeight` that a tensor is for. A format with no blocks keeps its global
# scale under the name of block scales.
FIELD_OF_SUFFIX = {
    **dict.fromkeys(_VALUES, "values"),
    **dict.fromkeys(_ANY_SCALE, "scales"),
    **dict.fromkeys(_GLOBAL_SCALES, "global_scale"),
    **dict.fromkeys(_INPUT_SCALES, "input_scale"),
}
# The endings of all names that are read, or refused with a reason.
SUFFIXES = (
    *FIELD_OF_SUFFIX,
    *_FOREIGN,
    ".weight_zero_point",
    ".weight_shape",
    "_blocks",
    "_scales",
    "_bias",
)


class _LastConfig:
    """Parse a config again only if it differs from the last one in a value, a type or its order."""

    def __init__(self) -> None:
        self._last = b"", Quantization()

    def read(self, config: Any) -> Quantization:
        try:
            # Unlike later versions, 2 does not depend on which objects are shared.
            content = marshal.dumps(config, 2)
        except ValueError:  # It is parsed already, or not made of plain dicts and lists.
            return read_quantization(config)
        last = self._last
        if content != last[0]:
            self._last = last = content, read_quantization(config)
        return last[1]


_last_config = _LastConfig()


def read_weight(tensors: Mapping[str, Tensor], prefix: str, config: Any) -> dict[str, Any]:
    """Return the fields of a `QuantizedWeight`. `config` is what `read_quantization` takes."""
    if not hasattr(tensors, "keys") or not hasattr(tensors, "__getitem__"):
        raise TypeError(f"tensors must be a mapping of names, got {type(tensors).__name__}")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a module's name, got {type(prefix).__name__}")
    module = _Module(tensors, prefix.removesuffix("."))
    try:
        quantization = _last_config.read(config)
        (scheme,) = quantization.schemes([module.prefix])
    except ValueError as error:
        raise ValueError(f"{module.prefix}: {error}") from error
    return module.read(scheme, quantization)


class _Module:
    def __init__(self, tensors: Mapping[str, Tensor], prefix: str) -> None:
        self.tensors = tensors
        self.prefix = prefix
        self.loaded: dict[str, Tensor] = {}

    def name(self, suffix: str) -> str:
        return self.prefix + suffix if self.prefix else suffix[1:]

    def find(self, *suffixes: str) -> str | None:
        return next((suffix for suffix in suffixes if self.name(suffix) in self.tensors), None)

    def need(self, *suffixes: str) -> str:
        if (found := self.find(*suffixes)) is None:
            raise ValueError(f"the checkpoint lacks {' or '.join(map(self.name, suffixes))}")
        return found

    def get(self, suffix: str) -> Tensor:
        """The mapping may read from disk, so ask it once."""
        if suffix not in self.loaded:
            tensor = self.tensors[self.name(suffix)]
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{self.name(suffix)} is {type(tensor).__name__}, not a tensor")
            self.loaded[suffix] = tensor.detach()
        return self.loaded[suffix]

    def error(self, suffix: str, cause: str) -> ValueError:
        return ValueError(f"{self.name(suffix)}: {cause}")

    def typed(self, suffix: str, dtypes: tuple[torch.dtype, ...], form: Format) -> Tensor:
        tensor = self.get(suffix)
        if tensor.dtype not in dtypes:
            allowed = " or ".join(map(dtype_name, dtypes))
            raise self.error(suffix, f"{form.name} needs {allowed}, got {dtype_name(tensor.dtype)}")
        return tensor

    def read(self, scheme: Scheme, quantization: Quantization) -> dict[str, Any]:
        """`scheme` is what `quantization` says of this module."""
        if foreign := self.find(*_FOREIGN):
            raise self.error(foreign, f"{_FOREIGN[foreign]} are not supported")
        if scheme.refusal and (scheme.rotated or self.find(*_SCALES) or not self.find(".weight")):
            raise self.error(self.find(*_VALUES) or ".weight", scheme.refusal)
        if self.find("_blocks", "_scales"):
            return self.blocks()
        if not self.find(*_VALUES) and self.prefix in self.tensors:
            return self.bare()
        key = self.need(*_VALUES)
        values = self.get(key)
        if values.ndim not in (2, 3) or values.numel() == 0:
            raise self.error(key, f"must be [N, K] or [E, N, K], got {list(values.shape)}")
        # Lists of unquantized modules are incomplete, so the tensors have the last word.
        if values.dtype in _FLOATS and not self.find(*_SCALES):
            return {"format": "bf16", "values": values}
        if scheme.refusal:
            raise self.error(key, scheme.refusal)
        if scheme == UNQUANTIZED or scheme.assumed:
            scheme = self.guess(key, quantization.used())
        elif scheme.format == "fp8_block" and values.dtype in _PACKED and self.find(_SHORT_SCALE):
            # DeepSeek-V4 may declare its FP4 experts outside of the quantization config.
            scheme = Scheme("mxfp4", weight_only=True)
        return self.quantized(key, scheme)

    def guess(self, key: str, used: set[Scheme]) -> Scheme:
        """Tell the format by the tensors, for a module that the config does not describe."""
        if len(used) == 1 and (refusal := next(iter(used)).refusal):
            raise self.error(key, refusal)
        values = self.get(key)
        if values.dtype not in (FP8, *_PACKED):
            raise self.error(key, f"no format has scaled {dtype_name(values.dtype)} values")
        scale_key = self.need(*_ANY_SCALE)
        scale, (*lead, n, k) = self.get(scale_key), values.shape
        exponents = scale.dtype in _EXPONENTS
        if values.dtype != FP8:
            name = "mxfp4" if exponents else "nvfp4"
        elif exponents and scale.shape == (*lead, n, ceil_div(k, 32)):
            name = "mxfp8"
        elif scale.ndim >= values.ndim and scale.shape[-2:] != (n, 1):
            one_block = max(n, k) <= 128
            name = "fp8_block" if one_block or scale.shape[len(lead) :] != (1, 1) else "fp8_tensor"
        else:
            name = "fp8_channel" if scale.shape[len(lead) :][:1] == (n,) else "fp8_tensor"
        alike = [scheme.weight_only for scheme in used if scheme.format == name]
        return Scheme(name, weight_only=bool(alike) and all(alike), assumed=True)

    def quantized(self, key: str, scheme: Scheme) -> dict[str, Any]:
        form = get_format(scheme.format)
        values = self.typed(key, _PACKED if form.weights_per_value == 2 else (FP8,), form)
        values = values.view(form.value_dtypes[0])
        *lead, n, width = values.shape
        k, one = width * form.weights_per_value, [(*lead,), (*lead, 1), (*lead, 1, 1), (), (1,)]
        if k % form.k_multiple:
            raise self.error(key, f"{form.name} needs K to be a multiple of {form.k_multiple}: {k}")
        if self.find(".weight_zero_point"):
            points = self.get(".weight_zero_point")
            if not points.is_meta and points.float().any():
                raise self.error(".weight_zero_point", "zero points are not supported")
        fields = {"format": form.name, "values": values, "weight_only": scheme.weight_only}
        scale_key = self.need(*_ANY_SCALE)
        if form.scale_dtype is None:
            shapes = one if form.shares_global_scale else [(*lead, n), (*lead, n, 1)]
            fields["global_scale"] = self.scale(scale_key, shapes, torch.float32, form, values)
        else:
            rows, columns = ceil_div(n, form.block[0]), ceil_div(k, form.block[1])
            shapes = [(*lead, rows, columns), (*lead, rows, 1, columns, 1)]
            fields["scales"] = self.scale(scale_key, shapes, form.scale_dtype, form, values)
            if form.has_global_scale:
                outer = self.need(*_GLOBAL_SCALES[:: 1 if key == ".weight" else -1])
                fields["global_scale"] = self.scale(outer, one, torch.float32, form, values)
        if form.has_global_scale and not scheme.weight_only:
            if stored := self.find(*_INPUT_SCALES):
                fields["input_scale"] = self.input_scale(stored, one, form, values)
            elif scheme.calibrated:
                warnings.warn(
                    f"the config promises input scales that the checkpoint lacks, so {form.name} "
                    "layers without one are not calibrated",
                    RuntimeWarning,
                    stacklevel=5,
                )
        return fields

    def input_scale(
        self, key: str, shapes: list[tuple[int, ...]], form: Format, values: Tensor
    ) -> Tensor | None:
        """Calibration leaves zero, or infinity in a divisor, where no token came."""
        stored = self.get(key)
        if stored.is_meta or stored.dtype not in _FLOATS or stored.shape not in shapes:
            return self.scale(key, shapes, torch.float32, form, values)
        if key in _DIVISORS:
            self.loaded[key] = stored.masked_fill(stored == 0, torch.inf)
        scale = self.scale(key, shapes, torch.float32, form, values)
        # A layer gives an expert without a scale the largest of the others'.
        if (values.ndim == 2 and _ONE_EXPERT.search(self.prefix)) or scale.any():
            return scale
        warnings.warn(
            f"{self.name(key)}: the input scale is zero, so the layer is read as not calibrated",
            RuntimeWarning,
            stacklevel=6,
        )
        return None

    def scale(
        self,
        key: str,
        shapes: list[tuple[int, ...]],
        dtype: torch.dtype,
        form: Format,
        values: Tensor,
    ) -> Tensor:
        """Return a multiplier of `dtype` in the first of `shapes`. It may be stored in any."""
        stored = {torch.uint8: _EXPONENTS, FP8: (FP8,)}.get(dtype, (*_FLOATS, _EXPONENTS[1]))
        # Some exporters store block FP8's exponents as plain bytes.
        scale = self.typed(key, (*stored, *_EXPONENTS[:1] * (form.name == "fp8_block")), form)
        if scale.shape not in shapes:
            block = "x".join(map(str, form.block))
            per = f" (blocks of {block})" if key in _ANY_SCALE and form.scale_dtype else ""
            raise self.error(key, f"{form.name} needs {[*shapes[0]]}{per}, got {[*scale.shape]}")
        scale = scale.to(values.device)
        if scale.numel() == 1 and scale.shape != shapes[0]:
            scale = scale.reshape(()).expand(shapes[0]).contiguous()
        if scale.dtype in _EXPONENTS:
            scale = scale.view(torch.uint8)
        if dtype == torch.float32:
            scale = powers_of_two(scale) if scale.dtype == torch.uint8 else scale.float()
            scale = scale.reciprocal() if key in _DIVISORS else scale
        if not scale.is_meta:
            low, high = scale_range(scale)
            if not 0 <= low <= high < math.inf:
                bound = "above zero" if key in _DIVISORS else "finite and not negative"
                raise self.error(key, f"scales must be {bound}")
        return scale if scale.shape == shapes[0] else scale.reshape(shapes[0])

    def blocks(self) -> dict[str, Any]:
        """gpt-oss: `[E, N, K / 32, 16]` bytes, and a scale for each 16 of them."""
        form = get_format("mxfp4")
        blocks = self.typed(self.need("_blocks"), _PACKED, form).view(torch.uint8)
        if blocks.ndim not in (3, 4) or blocks.shape[-1] != 16 or blocks.numel() == 0:
            raise self.error("_blocks", f"must be [E, N, K / 32, 16], got {list(blocks.shape)}")
        scales = self.scale(self.need("_scales"), [blocks.shape[:-1]], torch.uint8, form, blocks)
        values = blocks.flatten(-2)
        return {"format": form.name, "values": values, "scales": scales, "weight_only": True}

    def bare(self) -> dict[str, Any]:
        """Unquantized gpt-oss stores experts as `[E, K, N]`, which only their bias can confirm."""
        values = self.get("")
        if values.ndim == 3 and values.dtype in _FLOATS and self.find("_bias"):
            if self.get("_bias").shape != values.shape[::2]:
                raise self.error("_bias", f"must be {list(values.shape[::2])}")
            return {"format": "bf16", "values": values.mT}
        raise self.error(
            "",
            "this is a tensor, and the prefix must name its module; "
            'for unquantized experts, give them to quantize(..., "bf16") as [E, N, K]',
        )
