"""One module as a source has it, read into a weight and a bias."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor

from glowplug._util.checks import FLOAT_DTYPES, dtype_name
from glowplug.checkpoints.schemes import Quantization, Scheme
from glowplug.checkpoints.tensors import FIELD_OF_SUFFIX, read_weight
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.base import FP8, ceil_div
from glowplug.ops.spec import WeightedSpec

FLOATS = (*FLOAT_DTYPES.values(), torch.float64)
_BIASES = (".bias", "_bias")


def check_float(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be of a float dtype, got {dtype_name(tensor.dtype)}")
    return tensor


@dataclass(frozen=True)
class Content:
    """Only the `fields` of `weight` are from the source. Any others just give it its shape.

    apart: large fields that are given as a tensor for each expert, in place of `weight`'s.
    """

    weight: QuantizedWeight | None
    fields: frozenset[str]
    bias: Tensor | None
    apart: Mapping[str, Sequence[Tensor]] = field(default_factory=dict)

    @property
    def _outputs(self) -> tuple[int, ...]:
        if self.weight is not None:
            return tuple(self.weight.shape[:-1])
        assert self.bias is not None
        return tuple(self.bias.shape)

    @property
    def lead(self) -> tuple[int, ...]:
        return self._outputs[:-1]

    @property
    def height(self) -> int:
        return self._outputs[-1]

    def rows(self, rows: slice) -> "Content":
        bias = None if self.bias is None else self.bias[..., rows]
        return Content(None if self.weight is None else self.weight.rows(rows), self.fields, bias)

    def expert(self, index: int) -> "Content":
        bias = None if self.bias is None else self.bias[index]
        return Content(None if self.weight is None else self.weight[index], self.fields, bias)


@cache
def _config_of(format: str) -> Quantization:
    return Quantization(default=Scheme(format))


@dataclass(frozen=True)
class Stored:
    """tensors: by suffix. `config` is the source's, if it has one."""

    prefix: str
    tensors: dict[str, Tensor]
    config: Quantization | None

    def name(self, suffix: str) -> str:
        return self.prefix + suffix if self.prefix else suffix.removeprefix(".")

    @property
    def rows(self) -> int | None:
        """The number of a linear module's outputs, if its tensors tell."""
        telling = (self.tensors.get(suffix) for suffix in (".weight", ".weight_packed", ".bias"))
        return next((len(t) for t in telling if t is not None and t.ndim), None)

    def apart(self) -> "tuple[Stored, Stored | None]":
        """A dense weight cannot carry an input scale, so return that as a module of its own."""
        weight = self.tensors.get(".weight")
        if weight is None or weight.dtype not in FLOATS:
            return self, None
        kinds = {suffix: FIELD_OF_SUFFIX.get(suffix) for suffix in self.tensors}
        for suffix in (suffix for suffix, kind in kinds.items() if kind == "global_scale"):
            raise ValueError(
                f"{self.name(suffix)} is of no use beside a weight that is not quantized"
            )
        scales = {s: t for s, t in self.tensors.items() if kinds[s] == "input_scale"}
        rest = {s: t for s, t in self.tensors.items() if s not in scales}
        return replace(self, tensors=rest), replace(self, tensors=scales) if scales else None

    def read(self, spec: WeightedSpec, shape: tuple[int, ...], transposed: bool = False) -> Content:
        """`shape` is the weight's, for scales that come without it."""
        tensors = {suffix: t for suffix, t in self.tensors.items() if suffix not in _BIASES}
        weight, fields = None, frozenset[str]()
        if tensors.keys() == {""}:
            values = check_float(self.prefix, tensors[""])
            if values.ndim != len(shape) or not values.numel():
                raise ValueError(f"{self.prefix} must be {list(shape)}, got {list(values.shape)}")
            weight = self._parse({".weight": values.mT if transposed else values}, None)
            fields = frozenset(["values"])
        elif any(FIELD_OF_SUFFIX.get(suffix, "values") == "values" for suffix in tensors):
            if "" in tensors:
                raise ValueError(f"{self.prefix} is a tensor, so it can have no {max(tensors)}")
            weight = self._weight(tensors, spec.format)
            fields = frozenset(weight.tensors())
        elif tensors:
            weight, fields = self._scales_alone(tensors, spec.format, shape)
        bias = None
        for suffix in self.tensors.keys() & _BIASES:
            bias = check_float(self.name(suffix), self.tensors[suffix])
            wanted = shape[:-1] if weight is None else weight.shape[:-1]
            if bias.ndim != len(wanted) or ("values" in fields and bias.shape != wanted):
                raise ValueError(
                    f"{self.name(suffix)} must be {list(wanted)}, got {list(bias.shape)}"
                )
        return Content(weight, fields, bias)

    def _parse(self, tensors: dict[str, Tensor], config: Quantization | None) -> QuantizedWeight:
        named = {
            self.name(s): t.float() if t.dtype == torch.float64 else t for s, t in tensors.items()
        }
        fields = read_weight(named, self.prefix, config or _config_of("bf16"))
        outer, rows = fields.get("global_scale"), fields["values"].shape[:-1]
        if outer is not None and outer.shape != rows:
            # A view, since all layers' are held from validation until they are written.
            fields["global_scale"] = outer[..., None].expand(rows)
        return QuantizedWeight(**fields)

    def _weight(self, tensors: dict[str, Tensor], format: str) -> QuantizedWeight:
        """Without a config, tensors that fit the layer's format are taken to be in it."""
        if self.config is not None:
            return self._parse(tensors, self.config)
        try:
            return self._parse(tensors, _config_of(format))
        except ValueError as error:
            try:
                return self._parse(tensors, None)
            except ValueError:
                raise error from None

    def _scales_alone(
        self, tensors: dict[str, Tensor], format: str, shape: tuple[int, ...]
    ) -> tuple[QuantizedWeight, frozenset[str]]:
        form, (*lead, n, k) = get_format(format), shape
        device = next(iter(tensors.values())).device

        def blank(dtype: torch.dtype, *size: int) -> Tensor:
            return torch.zeros((), dtype=dtype, device=device).expand(size)

        others = {".weight": blank(form.value_dtypes[0], *lead, n, k // form.weights_per_value)}
        if form.scale_dtype is not None:
            grid = ceil_div(n, form.block[0]), ceil_div(k, form.block[1])
            others[".weight_scale"] = blank(form.scale_dtype, *lead, *grid)
            others[".weight_scale_2"] = blank(torch.float32)
        elif form.quantized:
            others[".weight_scale"] = blank(
                torch.float32, *(() if form.shares_global_scale else (*lead, n))
            )
        given = {FIELD_OF_SUFFIX[suffix] for suffix in tensors}
        others = {s: t for s, t in others.items() if FIELD_OF_SUFFIX[s] not in given}
        weight = self._parse(others | tensors, _config_of(format))
        if form.scale_dtype is None:
            # The one scale of such a format is stored under the name of block scales.
            given = {{"scales": "global_scale", "global_scale": "scales"}.get(f, f) for f in given}
        if given - weight.tensors().keys():
            names = ", ".join(map(self.name, tensors))
            raise ValueError(f"{names}: a {format} layer cannot take that without a weight")
        return weight, frozenset(given)


def read_experts(
    experts: Sequence[Stored], spec: WeightedSpec, shape: tuple[int, ...]
) -> Content | None:
    """Read quantized experts as one, at a fraction of the cost. None if they need reading apart."""
    first = experts[0]
    key = next((suffix for suffix in first.tensors if FIELD_OF_SUFFIX.get(suffix) == "values"), "")
    if not key or first.tensors[key].itemsize > 1 or first.tensors[key].is_meta:
        return None
    forms = ([(s, t.shape, t.dtype, t.device) for s, t in e.tensors.items()] for e in experts)
    wanted = next(forms)
    if any(form != wanted for form in forms):
        return None
    given = {suffix: [expert.tensors[suffix] for expert in experts] for suffix in first.tensors}
    apart, stacked = {}, {}
    for suffix, each in given.items():
        kind, size = FIELD_OF_SUFFIX.get(suffix), (len(each), *each[0].shape)
        if kind == "values":
            apart[kind], stacked[suffix] = each, each[0].expand(size)
        elif kind == "scales" and _has_byte_scales(spec, each[0]):
            # Each expert's largest byte stands for its scales, if that is a plain number.
            tops = torch.stack([scales.view(torch.uint8).amax() for scales in each])
            if each[0].dtype == FP8 and tops.amax() >= 127:
                return None
            apart[kind], stacked[suffix] = (
                each,
                tops.view(each[0].dtype)[:, None, None].expand(size),
            )
        else:
            stacked[suffix] = torch.stack(each)
    try:
        content = replace(first, tensors=stacked).read(spec, shape)
    except ValueError:
        return None
    weight = content.weight
    if weight is None or (weight.format, weight.shape) != (spec.format, shape):
        return None
    return replace(content, apart=apart)


def _has_byte_scales(spec: WeightedSpec, scales: Tensor) -> bool:
    dtype = get_format(spec.format).scale_dtype
    return dtype is not None and dtype.itemsize == scales.itemsize == 1 and scales.ndim == 2
