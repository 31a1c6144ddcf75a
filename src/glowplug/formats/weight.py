"""A weight in the layout that checkpoints use."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from glowplug._util.checks import check_flag, check_tensor, dtype_name
from glowplug.formats.base import ceil_div
from glowplug.formats.registry import get_format
from glowplug.formats.scales import scale_range

if TYPE_CHECKING:
    from glowplug.checkpoints.schemes import Quantization

TENSOR_FIELDS = ("values", "scales", "global_scale", "input_scale")


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A `[N, K]` weight, or `[E, N, K]` for experts.

    values: the weights in row-major order. FP4 holds two to a byte, the even one in the low bits.
    scales: one per block. `fp8_block` also takes one per row and 128 columns. MX scales are bytes.
    global_scale: `[..., N]`, for `nvfp4`, `fp8_tensor` and `fp8_channel`. One per matrix is
        accepted and expanded.
    input_scale: for the same formats, the calibrated scale of activations, one per matrix.
    weight_only: the checkpoint asks for 16-bit activations.
    parts: the rows of each weight that `cat` joined, so that a reload can replace one of them.
    """

    format: str
    values: Tensor
    scales: Tensor | None = None
    global_scale: Tensor | None = None
    input_scale: Tensor | None = None
    weight_only: bool = False
    parts: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        form = get_format(self.format)
        object.__setattr__(self, "format", form.name)
        if form.exponent_scales and getattr(self.scales, "dtype", None) == torch.float8_e8m0fnu:
            object.__setattr__(self, "scales", self.tensors()["scales"].view(torch.uint8))
        check_matrix("values", self.values, form.value_dtypes)
        check_flag("weight_only", self.weight_only)
        *lead, n, k = self.shape
        form.check_k(k)
        if sum(self.parts) != n:
            object.__setattr__(self, "parts", ())
        if form.scale_dtype is not None:
            per_row = isinstance(self.scales, Tensor) and self.scales.shape[-2:-1] == (n,)
            grid = (*lead, n if per_row else ceil_div(n, form.block[0]), ceil_div(k, form.block[1]))
            check_tensor("scales", self.scales, grid, (form.scale_dtype,), self.device)
        elif self.scales is not None:
            hint = "; its scale is global_scale" * form.has_global_scale
            raise ValueError(f"{self.format} has no scales per block{hint}")
        if form.has_global_scale:
            self._expand("global_scale", (*lead, n))
            if self.input_scale is not None:
                self._expand("input_scale", tuple(lead))
        elif self.global_scale is not None or self.input_scale is not None:
            raise ValueError(f"{self.format} takes no global_scale or input_scale")

    def _expand(self, name: str, shape: tuple[int, ...]) -> None:
        """Bring a number, or one scale per matrix, to `shape`."""
        scale = getattr(self, name)
        if isinstance(scale, int | float):
            scale = torch.full(shape, scale, dtype=torch.float32, device=self.device)
        elif isinstance(scale, Tensor) and scale.shape != shape:
            if scale.numel() == 1:
                scale = scale.reshape(()).expand(shape).clone()
            elif scale.shape == shape[:-1]:
                scale = scale[..., None].expand(shape).clone()
        check_tensor(name, scale, shape, (torch.float32,), self.device)
        object.__setattr__(self, name, scale)

    @property
    def shape(self) -> torch.Size:
        """The shape of the dequantized weight."""
        *lead, width = self.values.shape
        return torch.Size((*lead, width * get_format(self.format).weights_per_value))

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def row_scales(self) -> bool:
        """Whether a format with blocks of several rows has a scale for every row instead."""
        rows = get_format(self.format).block[0]
        return self.scales is not None and self.scales.shape[-2] != ceil_div(self.shape[-2], rows)

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensor fields that are present, by name."""
        return {name: t for name in TENSOR_FIELDS if (t := getattr(self, name)) is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Return this weight with `change` applied to each tensor."""
        changed: dict[str, Any] = {name: change(t) for name, t in self.tensors().items()}
        return replace(self, **changed)

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        return self.map(lambda tensor: tensor.to(torch.device(device)))

    def __getitem__(self, experts: int | slice | Tensor) -> "QuantizedWeight":
        """Pick experts from an `[E, N, K]` weight."""
        if self.values.ndim != 3:
            raise TypeError(f"only stacked experts can be indexed, not {self}")
        return self.map(lambda tensor: tensor[experts])

    def rows(self, rows: slice) -> "QuantizedWeight":
        """Pick outputs, such as every other one of an interleaved gate and up."""
        if not isinstance(rows, slice):
            raise TypeError(f"rows takes a slice, got {type(rows).__name__}")
        (start, stop, step), source = rows.indices(self.shape[-2]), self
        height, scale_rows = get_format(self.format).block[0], rows
        if self.row_scales or step != 1 or start % height:
            source = self.with_row_scales()
        else:
            scale_rows = slice(start // height, ceil_div(stop, height))
        picks = {"values": (..., rows, slice(None)), "scales": (..., scale_rows, slice(None))}
        picks["global_scale"] = (..., rows)  # type: ignore[assignment]
        changed: dict[str, Any] = {n: t[picks.get(n, ...)] for n, t in source.tensors().items()}
        return replace(self, **changed)

    def columns(self, columns: slice) -> "QuantizedWeight":
        """Pick a run of inputs that starts and ends with a block of scales."""
        if not isinstance(columns, slice):
            raise TypeError(f"columns takes a slice, got {type(columns).__name__}")
        form, k = get_format(self.format), self.shape[-1]
        (start, stop, step), width, packed = (
            columns.indices(k),
            form.block[1],
            form.weights_per_value,
        )
        if step != 1 or start % width or (stop % width and stop != k):
            raise ValueError(f"columns {start} to {stop} cut {form.name}'s blocks of {width}")
        scales = self.scales
        if scales is not None:
            scales = scales[..., start // width : ceil_div(stop, width)]
        return replace(
            self, values=self.values[..., start // packed : stop // packed], scales=scales
        )

    def dequantize(self) -> Tensor:
        """Return the float32 weight."""
        return get_format(self.format).decode(self.values, self.scales, self.global_scale)

    def check_scales(self) -> None:
        """Refuse negative or non-finite scales. This reads them, so it waits for the device."""
        for name, scale in self.tensors().items():
            if name == "values" or scale.is_meta:
                continue
            low, high = scale_range(scale)
            if not 0 <= low <= high < math.inf:
                raise ValueError(f"{name} must be finite and not negative, got {low} to {high}")
            if name == "input_scale" and not high:
                raise ValueError("input_scale must be above zero; leave it out if there is none")

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Tensor],
        prefix: str,
        quantization_config: "Mapping[str, Any] | Quantization | None" = None,
    ) -> "QuantizedWeight":
        """Read the module named `prefix`. Its values are shared with `tensors`, not requantized.

        quantization_config: that of `config.json`, or all of `hf_quant_config.json`. Without it,
            the tensors tell the format.
        """
        from glowplug.checkpoints.tensors import read_weight

        return cls(**read_weight(tensors, prefix, quantization_config))

    @classmethod
    def cat(cls, parts: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """Join weights along N. Each keeps its own scales; the largest input scale serves all."""
        first = _check_alike("cat", parts, lambda part: (*part.shape[:-2], "N", part.shape[-1]))
        rows = get_format(first.format).block[0]
        if any(p.row_scales for p in parts) or any(p.shape[-2] % rows for p in parts[:-1]):
            parts = [part.with_row_scales() for part in parts]
        joins: dict[str, Callable[[list[Tensor]], Tensor]] = {
            "values": lambda tensors: torch.cat(tensors, -2),
            "scales": lambda tensors: torch.cat(tensors, -2),
            "global_scale": lambda tensors: torch.cat(tensors, -1),
            "input_scale": lambda tensors: torch.stack(tensors).amax(0),
        }
        joined = _join(parts, lambda name, tensors: joins[name](tensors))
        return replace(joined, parts=tuple(part.shape[-2] for part in parts))

    @classmethod
    def stack(cls, parts: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """Stack `[N, K]` weights into experts, `[E, N, K]`."""
        _check_alike("stack", parts, lambda part: tuple(part.shape))
        if any(part.row_scales for part in parts):
            parts = [part.with_row_scales() for part in parts]
        return _join(parts, lambda _, tensors: torch.stack(tensors))

    def with_row_scales(self) -> "QuantizedWeight":
        """Return the same weight with each block's scale repeated for its rows."""
        if self.scales is None or self.scales.shape[-2] == self.shape[-2]:
            return self
        repeated = self.scales.repeat_interleave(get_format(self.format).block[0], -2)
        return replace(self, scales=repeated[..., : self.shape[-2], :].contiguous())

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format}, {list(self.shape)}, device={self.device})"


def check_matrix(name: str, value: Any, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.ndim not in (2, 3) or value.numel() == 0:
        raise ValueError(f"{name} must be a non-empty [N, K] or [E, N, K], got {list(value.shape)}")
    check_tensor(name, value, tuple(value.shape), dtypes, value.device)


def _check_alike(
    action: str, parts: Sequence[QuantizedWeight], shape: Callable[[QuantizedWeight], tuple]
) -> QuantizedWeight:
    if not isinstance(parts, Sequence) or not all(isinstance(p, QuantizedWeight) for p in parts):
        raise TypeError(f"{action} takes a list of QuantizedWeight")
    if not parts:
        raise ValueError(f"{action} needs at least one weight")

    def facts(part: QuantizedWeight) -> dict[str, Any]:
        return {
            "format": part.format,
            "dtype": dtype_name(part.values.dtype),
            "shape": shape(part),
            "device": part.device,
            "has an input scale": part.input_scale is not None,
        }

    wanted = facts(parts[0])
    for index, part in enumerate(parts):
        for name, fact in facts(part).items():
            if fact != wanted[name]:
                raise ValueError(
                    f"cannot {action}: {name} is {fact} for part {index}, {wanted[name]} for part 0"
                )
    return parts[0]


def _join(
    parts: Sequence[QuantizedWeight], join: Callable[[str, list[Tensor]], Tensor]
) -> QuantizedWeight:
    first = parts[0]
    tensors: dict[str, Any] = {
        name: join(name, [getattr(p, name) for p in parts]) for name in first.tensors()
    }
    return QuantizedWeight(first.format, weight_only=any(p.weight_only for p in parts), **tensors)
