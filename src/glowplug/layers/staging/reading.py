"""Parse the tensors of one module of a checkpoint into a weight and a bias."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor

from glowplug.checkpoints.int4_tensors import has_packed_integers
from glowplug.checkpoints.schemes import Quantization, Scheme
from glowplug.checkpoints.sources import SOURCE_FLOATS, check_float
from glowplug.checkpoints.suffixes import DIVISORS, FIELD_OF_SUFFIX
from glowplug.checkpoints.tensors import read_weight
from glowplug.checkpoints.unread import read_now
from glowplug.formats import QuantizedWeight, get_format
from glowplug.layers.storage import CheckpointModule

_BIAS_SUFFIXES = (".bias", "_bias")


@dataclass(frozen=True)
class Origin:
    """Where a rank's share lies in the `whole` weight that a single rank would take.

    If the share has more rows than `rows`, the last ones are padding.
    """

    whole: QuantizedWeight
    rows: slice
    columns: slice


@dataclass(frozen=True)
class ModuleWeights:
    """What a checkpoint gives for one module: a weight or only some of its scales, and a bias.

    Attributes:
        weight: None if there is only a bias.
        fields: The fields of `weight` that are from the source. The others are placeholders.
        bias: `[..., N]`.
        per_expert: Large fields, as one tensor for each expert, so that they need no stacking.
            The same fields of `weight` are then placeholders.
        origin: Set if `weight` is a rank's share of a larger one.
    """

    weight: QuantizedWeight | None
    fields: frozenset[str]
    bias: Tensor | None = None
    per_expert: Mapping[str, Sequence[Tensor]] = field(default_factory=dict)
    origin: Origin | None = None

    @classmethod
    def of(cls, weight: QuantizedWeight, bias: Tensor | None = None) -> "ModuleWeights":
        """Wrap a weight that has no placeholders."""
        return cls(weight, frozenset(weight.tensors()), bias)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """`[N]`, or `[experts, N]`."""
        if self.weight is not None:
            return tuple(self.weight.shape[:-1])
        assert self.bias is not None
        return tuple(self.bias.shape)

    def read_now(self) -> "ModuleWeights":
        """Return the same with ordinary tensors in place of unread ones, but for the origin."""
        return replace(
            self,
            weight=None if self.weight is None else self.weight.map(read_now),
            bias=None if self.bias is None else read_now(self.bias),
        )

    def rows(self, rows: slice) -> "ModuleWeights":
        weight = None if self.weight is None else self.weight.rows(rows)
        bias = None if self.bias is None else self.bias[..., rows]
        return ModuleWeights(weight, self.fields, bias)

    def expert(self, index: int) -> "ModuleWeights":
        weight = None if self.weight is None else self.weight[index]
        bias = None if self.bias is None else self.bias[index]
        return ModuleWeights(weight, self.fields, bias)


def split_off_input_scale(
    module: CheckpointModule,
) -> tuple[CheckpointModule, CheckpointModule | None]:
    """Return a dense module without its input scale, and that scale as a module of its own.

    An unquantized `QuantizedWeight` cannot carry an input scale. Other modules stay whole.
    """
    weight = module.tensors.get(".weight")
    if weight is None or weight.dtype not in SOURCE_FLOATS:
        return module, None
    input_scales, others = {}, {}
    for suffix, tensor in module.tensors.items():
        field_name = FIELD_OF_SUFFIX.get(suffix)
        if field_name == "global_scale":
            raise ValueError(
                f"{module.name(suffix)} is of no use beside a weight that is not quantized"
            )
        if field_name == "input_scale":
            input_scales[suffix] = tensor
        else:
            others[suffix] = tensor
    if not input_scales:
        return module, None
    return replace(module, tensors=others), replace(module, tensors=input_scales)


def read_module(module: CheckpointModule, format: str, shape: tuple[int, ...]) -> ModuleWeights:
    """Parse a module for a layer of `format`.

    Args:
        module: Its tensors.
        format: The layer's format.
        shape: The shape that the layer expects. Scales that come without values need it.
    """
    tensors = {s: tensor for s, tensor in module.tensors.items() if s not in _BIAS_SUFFIXES}
    if not tensors:
        weights = ModuleWeights(None, frozenset())
    elif tensors.keys() == {""}:
        weights = _read_bare_tensor(module, shape)
    elif "" in tensors:
        raise ValueError(f"{module.prefix} is a tensor, so it can have no {max(tensors)}")
    elif all(_is_scale(suffix) for suffix in tensors):
        weights = _read_scales_alone(module, tensors, format, shape)
    else:
        weights = ModuleWeights.of(_read_weight(module, tensors, format))
    if len(tensors) == len(module.tensors):
        return weights
    return replace(weights, bias=_read_bias(module, weights, shape))


def _is_scale(suffix: str) -> bool:
    return suffix in FIELD_OF_SUFFIX and FIELD_OF_SUFFIX[suffix] != "values"


def _read_bare_tensor(module: CheckpointModule, shape: tuple[int, ...]) -> ModuleWeights:
    """Read a dense weight whose name has no `.weight`, as transformers stores stacked experts."""
    values = check_float(module.prefix, module.tensor)
    if values.ndim != len(shape) or values.numel() == 0:
        raise ValueError(f"{module.prefix} must be {list(shape)}, got {list(values.shape)}")
    return ModuleWeights.of(_parse(module, {".weight": values}, _config_of("bf16")))


def _read_weight(
    module: CheckpointModule, tensors: Mapping[str, Tensor], format: str
) -> QuantizedWeight:
    """Without a config, try the layer's format, and then let the tensors tell theirs."""
    if module.quantization is not None:
        return _parse(module, tensors, module.quantization)
    if module.presumed is not None and has_packed_integers(tensors):
        return _parse(module, tensors, Quantization(default=module.presumed))
    try:
        return _parse(module, tensors, _config_of(format))
    except ValueError as error:
        try:
            return _parse(module, tensors, _config_of("bf16"))
        except ValueError:
            raise error from None


def _read_bias(
    module: CheckpointModule, weights: ModuleWeights, shape: tuple[int, ...]
) -> Tensor | None:
    wanted = shape[:-1] if weights.weight is None else weights.weight.shape[:-1]
    bias = None
    for suffix in _BIAS_SUFFIXES:
        if suffix not in module.tensors:
            continue
        name = module.name(suffix)
        bias = check_float(name, module.tensors[suffix])
        # Without values, `wanted` is only this rank's shard. The sizes are checked on sharding.
        if bias.ndim != len(wanted) or ("values" in weights.fields and bias.shape != wanted):
            raise ValueError(f"{name} must be {list(wanted)}, got {list(bias.shape)}")
    return bias


def _read_scales_alone(
    module: CheckpointModule, scales: Mapping[str, Tensor], format: str, shape: tuple[int, ...]
) -> ModuleWeights:
    """Read scales that come without values, by parsing them beside placeholders for the rest."""
    device = next(iter(scales.values())).device
    fields = {FIELD_OF_SUFFIX[suffix] for suffix in scales}
    tensors = {
        suffix: placeholder
        for suffix, placeholder in _placeholders(format, shape, device).items()
        if FIELD_OF_SUFFIX[suffix] not in fields
    }
    weight = _parse(module, {**tensors, **scales}, _config_of(format))

    if get_format(format).scale_dtype is None:
        # A format with no block scales stores its global scale under their name.
        swapped = {"scales": "global_scale", "global_scale": "scales"}
        fields = {swapped.get(name, name) for name in fields}
    if not fields <= weight.tensors().keys():
        names = ", ".join(module.name(suffix) for suffix in scales)
        raise ValueError(f"{names}: a {format} layer cannot take that without a weight")
    return ModuleWeights(weight, frozenset(fields))


def _placeholders(format: str, shape: tuple[int, ...], device: torch.device) -> dict[str, Tensor]:
    """Return, by suffix, zeros that take no memory and parse as a weight of `format`."""

    def zeros(dtype: torch.dtype, size: Sequence[int] = ()) -> Tensor:
        return torch.zeros((), dtype=dtype, device=device).expand(size)

    codec = get_format(format)
    tensors = {".weight": zeros(codec.value_dtypes[0], codec.values_shape(shape))}
    if codec.scale_dtype is not None:
        tensors[".weight_scale"] = zeros(codec.scale_dtype, codec.scales_shape(shape))
        tensors[".weight_scale_2"] = zeros(torch.float32)
    elif codec.quantized and codec.shares_global_scale:
        tensors[".weight_scale"] = zeros(torch.float32)
    elif codec.quantized:
        tensors[".weight_scale"] = zeros(torch.float32, shape[:-1])
    return tensors


@cache
def _config_of(format: str) -> Quantization:
    return Quantization(default=Scheme(format))


def _parse(
    module: CheckpointModule, tensors: Mapping[str, Tensor], config: Quantization
) -> QuantizedWeight:
    named = {}
    for suffix, tensor in tensors.items():
        is_too_wide = tensor.dtype == torch.float64 and suffix not in DIVISORS
        named[module.name(suffix)] = tensor.float() if is_too_wide else tensor
    fields = read_weight(named, module.prefix, config)
    global_scale = fields.get("global_scale")
    output_shape = fields["values"].shape[:-1]
    if global_scale is not None and global_scale.shape != output_shape:
        # `QuantizedWeight` would expand it into a copy. A view takes no memory, which matters
        # because the weights of all layers are held from validation until they are written.
        fields["global_scale"] = global_scale[..., None].expand(output_shape)
    return QuantizedWeight(**fields)
