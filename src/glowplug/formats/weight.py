"""A weight in the layout that checkpoints use."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from glowplug._util.checks import FLOAT_DTYPES, check_flag, check_tensor, dtype_name
from glowplug._util.integers import ceil_div
from glowplug._util.messages import with_printable_errors
from glowplug.formats.base import Format
from glowplug.formats.int4 import MAX_CODE, SYMMETRIC_ZERO_POINT, WHOLE_ROWS, group_size_of
from glowplug.formats.registry import get_format
from glowplug.formats.scales import is_valid_range, scale_range
from glowplug.formats.search import check_method

if TYPE_CHECKING:
    from glowplug.checkpoints.schemes import Quantization

TENSOR_FIELDS = ("values", "scales", "global_scale", "input_scale", "zero_points", "input_order")


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A `[N, K]` weight, or `[E, N, K]` for experts, in the layout that checkpoints use.

    Get one from `quantize` or `from_checkpoint`, or build it from tensors that you have. The
    constructor checks dtypes, shapes and devices. `check_scales` checks the values of the scales.

    Attributes:
        format: `bf16`, `fp8_tensor`, `fp8_channel`, `fp8_block`, `mxfp8`, `mxfp4`, `nvfp4` or
            `int4`.
        values: The weights in row-major order. FP4 and `int4` hold two to a byte, the even one in
            the low bits.
        scales: One per block, for the formats that have blocks. `fp8_block` also takes one per row
            and 128 columns. MX scales are bytes. Those of `int4` are widened to float32.
        global_scale: Float32 `[..., N]`, for `nvfp4`, `fp8_tensor` and `fp8_channel`. A number, or
            one scale per matrix, is accepted and expanded.
        input_scale: For the same formats, the calibrated scale of activations, one per matrix.
        weight_only: The checkpoint asks for 16-bit activations.
        parts: The rows of each weight that `cat` joined, so that a reload can replace one of them.
        method: How the scales were chosen: "max" or "search", as for `quantize`. A layer that is
            built from this weight quantizes dense reloads in the same way.
        zero_points: For `int4`, the code that stands for zero in each group: uint8, in the shape of
            `scales`. Without them, it is 8.
        input_order: For `int4` with act-order, int32 `[..., K]`: the input that each column of
            `values` multiplies.
        group_size: For `int4`, the columns that share a scale: 32, 64, 128, or -1 for whole rows.
            By default the shape of `scales` tells it.

    Raises:
        TypeError: A tensor is missing or has the wrong dtype.
        ValueError: The format or the method is unknown, or a tensor has the wrong shape or device,
            or is one that the format does not have.
    """

    format: str
    values: Tensor
    scales: Tensor | None = None
    global_scale: Tensor | None = None
    input_scale: Tensor | None = None
    weight_only: bool = False
    parts: tuple[int, ...] = ()
    method: str = "max"
    zero_points: Tensor | None = None
    input_order: Tensor | None = None
    group_size: int | None = None

    def __post_init__(self) -> None:
        codec = get_format(self.format)
        object.__setattr__(self, "format", codec.name)
        check_matrix("values", self.values, codec.value_dtypes)
        check_flag("weight_only", self.weight_only)
        object.__setattr__(self, "method", check_method("method", self.method))
        shape = codec.weight_shape(self.values.shape)
        codec.check_k(shape[-1])
        # `parts` no longer applies once rows have been picked from a joined weight.
        if sum(self.parts) != shape[-2]:
            object.__setattr__(self, "parts", ())
        codec = self._init_group_size(codec, shape)
        self._init_block_scales(codec, shape)
        self._init_global_scales(codec, shape)
        self._check_group_tensors(codec, shape)

    def _init_group_size(self, codec: Format, shape: tuple[int, ...]) -> Format:
        """Return the codec for the weight's groups."""
        group_size, scales = self.group_size, self.scales
        if codec.group_size is not None and isinstance(scales, Tensor):
            if scales.dtype in FLOAT_DTYPES.values():
                object.__setattr__(self, "scales", scales.float())
            if group_size is None and scales.ndim > 0:
                group_size = group_size_of(shape[-1], scales.shape[-1])
        codec = codec.with_group_size(group_size)
        object.__setattr__(self, "group_size", codec.group_size)
        return codec

    def _check_group_tensors(self, codec: Format, shape: tuple[int, ...]) -> None:
        if self.zero_points is None and self.input_order is None:
            return
        if codec.group_size is None:
            raise ValueError(f"{self.format} takes no zero_points or input_order")
        if self.zero_points is not None:
            groups = codec.scales_shape(shape)
            check_tensor("zero_points", self.zero_points, groups, (torch.uint8,), self.device)
        if self.input_order is not None:
            inputs = (*shape[:-2], shape[-1])
            check_tensor("input_order", self.input_order, inputs, (torch.int32,), self.device)

    def _init_block_scales(self, codec: Format, shape: tuple[int, ...]) -> None:
        scales = self.scales
        if codec.scale_dtype is None:
            if scales is not None:
                hint = "; its scale is global_scale" if codec.has_global_scale else ""
                raise ValueError(f"{self.format} has no scales per block{hint}")
            return
        row_scales = False
        if isinstance(scales, Tensor):
            if codec.exponent_scales and scales.dtype == torch.float8_e8m0fnu:
                object.__setattr__(self, "scales", scales.view(torch.uint8))
            row_scales = scales.ndim >= 2 and scales.shape[-2] == shape[-2]
        expected = codec.scales_shape(shape, row_scales=row_scales)
        check_tensor("scales", self.scales, expected, (codec.scale_dtype,), self.device)

    def _init_global_scales(self, codec: Format, shape: tuple[int, ...]) -> None:
        if not codec.has_global_scale:
            if self.global_scale is not None or self.input_scale is not None:
                raise ValueError(f"{self.format} takes no global_scale or input_scale")
            return
        self._expand_scale("global_scale", shape[:-1])
        if self.input_scale is not None:
            self._expand_scale("input_scale", shape[:-2])

    def _expand_scale(self, name: str, shape: tuple[int, ...]) -> None:
        """Bring the field `name` to `shape`, if it is a number or has one scale per matrix."""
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
    def codec(self) -> Format:
        """The codec of the weight's format, for its group size if it has one."""
        return get_format(self.format).with_group_size(self.group_size)

    @property
    def shape(self) -> torch.Size:
        """The shape of the dequantized weight."""
        return torch.Size(get_format(self.format).weight_shape(self.values.shape))

    @property
    def device(self) -> torch.device:
        """The device of all the tensors."""
        return self.values.device

    @property
    def row_scales(self) -> bool:
        """Whether a format with blocks of several rows has a scale for every row instead."""
        if self.scales is None:
            return False
        block_rows = get_format(self.format).block[0]
        return self.scales.shape[-2] != ceil_div(self.values.shape[-2], block_rows)

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensor fields that are present, by name."""
        present = {}
        for name in TENSOR_FIELDS:
            tensor = getattr(self, name)
            if tensor is not None:
                present[name] = tensor
        return present

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Return this weight with `change` applied to each of its tensors."""
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self.tensors().items()}
        return replace(self, **changed)

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        """Return this weight on `device`. Tensors that are there already are not copied."""
        return self.map(lambda tensor: tensor.to(torch.device(device)))

    def __getitem__(self, experts: int | slice | Tensor) -> "QuantizedWeight":
        """Pick experts from an `[E, N, K]` weight. An integer gives a `[N, K]` weight.

        Raises:
            TypeError: The weight is a single matrix.
        """
        if self.values.ndim != 3:
            raise TypeError(f"only stacked experts can be indexed, not {self}")
        return self.map(lambda tensor: tensor[experts])

    def rows(self, rows: slice) -> "QuantizedWeight":
        """Pick outputs, such as every other one of an interleaved gate and up.

        The values are a view. If the slice does not follow the blocks of scales, the result has a
        scale for every row.

        Raises:
            TypeError: `rows` is not a slice.
        """
        if not isinstance(rows, slice):
            raise TypeError(f"rows takes a slice, got {type(rows).__name__}")
        start, stop, step = rows.indices(self.shape[-2])
        block_rows = get_format(self.format).block[0]
        follows_blocks = not self.row_scales and step == 1 and start % block_rows == 0
        if follows_blocks:
            scales = self.scales
            scale_rows = slice(start // block_rows, ceil_div(stop, block_rows))
        else:
            scales = self.with_row_scales().scales
            scale_rows = rows
        return replace(
            self,
            values=self.values[..., rows, :],
            scales=None if scales is None else scales[..., scale_rows, :],
            global_scale=None if self.global_scale is None else self.global_scale[..., rows],
            zero_points=None if self.zero_points is None else self.zero_points[..., rows, :],
        )

    def columns(self, columns: slice) -> "QuantizedWeight":
        """Pick a contiguous range of inputs, as a view.

        Raises:
            TypeError: `columns` is not a slice.
            ValueError: The slice has a step, or starts or ends inside a block of scales, or the
                weight has act-order.
        """
        if not isinstance(columns, slice):
            raise TypeError(f"columns takes a slice, got {type(columns).__name__}")
        codec = self.codec
        k = self.shape[-1]
        start, stop, step = columns.indices(k)
        if self.input_order is not None and (start, stop) != (0, k):
            raise ValueError(
                f"columns {start} to {stop} cut {codec.name}'s groups, which act-order scatters "
                "over all columns"
            )
        starts_a_block = start % codec.column_step == 0
        ends_a_block = stop % codec.column_step == 0 or stop == k
        if step != 1 or not starts_a_block or not ends_a_block:
            raise ValueError(
                f"columns {start} to {stop} cut {codec.name}'s blocks of {codec.column_step}"
            )
        packing = codec.weights_per_value
        values = self.values[..., start // packing : stop // packing]
        blocks = slice(start // codec.block[1], ceil_div(stop, codec.block[1]))
        return replace(
            self,
            values=values,
            scales=None if self.scales is None else self.scales[..., blocks],
            zero_points=None if self.zero_points is None else self.zero_points[..., blocks],
        )

    def with_row_scales(self) -> "QuantizedWeight":
        """Return the same weight with each block's scale repeated for each of the block's rows."""
        n = self.values.shape[-2]
        if self.scales is None or self.scales.shape[-2] == n:
            return self
        block_rows = get_format(self.format).block[0]
        repeated = self.scales.repeat_interleave(block_rows, -2)
        return replace(self, scales=repeated[..., :n, :].contiguous())

    def with_zero_points(self) -> "QuantizedWeight":
        """Return the same `int4` weight with `zero_points`, which are all 8 if it had none."""
        if self.zero_points is not None:
            return self
        shape = self.codec.scales_shape(self.shape)
        return replace(self, zero_points=self.values.new_full(shape, SYMMETRIC_ZERO_POINT))

    def with_input_order(self) -> "QuantizedWeight":
        """Return the same `int4` weight with an `input_order`, which counts up if it had none."""
        if self.input_order is not None:
            return self
        *experts, _, k = self.shape
        order = torch.arange(k, dtype=torch.int32, device=self.device)
        return replace(self, input_order=order.repeat(*experts, 1))

    def with_group_size(self, group_size: int) -> "QuantizedWeight":
        """Return the same `int4` weight in smaller groups, which repeat their scales.

        Raises:
            ValueError: The new groups would span several of the present ones.
        """
        if group_size == self.group_size:
            return self
        k, old_columns = self.shape[-1], self.codec.block[1]
        new_columns = self.codec.with_group_size(group_size).block[1]
        if old_columns < min(new_columns, k):
            raise ValueError(
                f"{describe_groups(self.group_size)} do not fit into {describe_groups(group_size)}"
            )
        old_group = torch.arange(0, k, new_columns, device=self.device) // old_columns
        changed: dict[str, Any] = {
            name: tensor.index_select(-1, old_group)
            for name, tensor in self.tensors().items()
            if name in ("scales", "zero_points")
        }
        return replace(self, group_size=group_size, **changed)

    def dequantize(self) -> Tensor:
        """Return the weight as a new float32 tensor."""
        return self.codec.decode_fields(self.tensors())

    def check_scales(self) -> None:
        """Check the values of the scales. This reads them, so it waits for the device.

        Raises:
            ValueError: A scale is negative or not finite, or all input scales are zero. For
                `int4`, whose scales may be negative: a zero point is above 15, or `input_order`
                does not hold each input once.
        """
        for name, scale in self.tensors().items():
            if name == "values" or scale.is_meta:
                continue
            if self.group_size is not None:
                check_group_tensor(name, scale)
                continue
            low, high = scale_range(scale)
            if not is_valid_range(low, high):
                raise ValueError(f"{name} must be finite and not negative, got {low} to {high}")
            if name == "input_scale" and high == 0:
                raise ValueError("input_scale must be above zero; leave it out if there is none")

    @classmethod
    @with_printable_errors
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Tensor],
        prefix: str,
        quantization_config: "Mapping[str, Any] | Quantization | None" = None,
    ) -> "QuantizedWeight":
        """Read one module's weight from a checkpoint's tensors.

        The values are shared with `tensors`, and never requantized. If the config promises an input
        scale that is missing or zero, this warns and returns an uncalibrated weight.

        Args:
            tensors: Any mapping of the checkpoint's names to tensors.
            prefix: The module's name, such as `model.layers.0.mlp.up_proj`.
            quantization_config: The `quantization_config` of `config.json`, all of
                `hf_quant_config.json`, or what `read_quantization` made of either. Without it, the
                tensors tell the format.

        Raises:
            TypeError: `tensors` is not a mapping of tensors, or `prefix` is not a string.
            ValueError: A tensor is missing, malformed or in an unsupported format, or the config
                is malformed. The message names the tensor or the field.
        """
        # Imported here because `checkpoints` imports this package.
        from glowplug.checkpoints.tensors import read_weight

        return cls(**read_weight(tensors, prefix, quantization_config))

    @classmethod
    def cat(cls, parts: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """Join weights along N, such as q, k and v, without requantizing them.

        Each part keeps its own scales. The largest input scale serves all parts. Parts with
        act-order must agree on the order of their inputs.

        Raises:
            TypeError: `parts` is not a list of `QuantizedWeight`.
            ValueError: The list is empty, or the parts differ in more than N.
        """
        _check_joinable("cat", parts, any_n=True)
        block_rows = get_format(parts[0].format).block[0]
        ends_inside_a_block = any(part.shape[-2] % block_rows for part in parts[:-1])
        if ends_inside_a_block or any(part.row_scales for part in parts):
            parts = [part.with_row_scales() for part in parts]
        joined = _join(parts, _cat_field)
        return replace(joined, parts=tuple(part.shape[-2] for part in parts))

    @classmethod
    def stack(cls, parts: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """Stack `[N, K]` weights into `[E, N, K]` experts, without requantizing them.

        Raises:
            TypeError: `parts` is not a list of `QuantizedWeight`.
            ValueError: The list is empty, or the parts differ in format, shape or device, or only
                some have an input scale.
        """
        _check_joinable("stack", parts, any_n=False)
        if any(part.row_scales for part in parts):
            parts = [part.with_row_scales() for part in parts]
        return _join(parts, lambda name, tensors: torch.stack(tensors))

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format}, {list(self.shape)}, device={self.device})"


def check_matrix(name: str, value: Any, dtypes: tuple[torch.dtype, ...]) -> None:
    """Check that `value` is a non-empty `[N, K]` or `[E, N, K]` tensor in one of `dtypes`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.ndim not in (2, 3) or value.numel() == 0:
        raise ValueError(f"{name} must be a non-empty [N, K] or [E, N, K], got {list(value.shape)}")
    check_tensor(name, value, tuple(value.shape), dtypes, value.device)


def describe_groups(group_size: int | None) -> str:
    return "whole rows" if group_size == WHOLE_ROWS else f"groups of {group_size}"


def check_group_tensor(field: str, tensor: Tensor) -> None:
    """Check the values of an `int4` weight's scales, zero points or order of inputs."""
    if field == "scales" and not tensor.isfinite().all():
        raise ValueError("scales must be finite")
    if field == "zero_points" and (largest := int(tensor.amax())) > MAX_CODE:
        raise ValueError(f"zero_points must be 0 to {MAX_CODE}, got {largest}")
    if field == "input_order":
        k = tensor.shape[-1]
        if (tensor.sort(-1).values != torch.arange(k, device=tensor.device)).any():
            raise ValueError(f"input_order must hold each of 0 to {k - 1} once")


def same_input_order(first: Tensor, second: Tensor) -> bool:
    """Whether two orders are equal. Those on the meta device have no values, and pass."""
    return first.is_meta or second.is_meta or torch.equal(first, second.to(first.device))


def _check_joinable(action: str, parts: Sequence[QuantizedWeight], *, any_n: bool) -> None:
    """Check that all parts are like the first. With `any_n`, their numbers of rows may differ."""
    if not isinstance(parts, Sequence) or not all(isinstance(p, QuantizedWeight) for p in parts):
        raise TypeError(f"{action} takes a list of QuantizedWeight")
    if not parts:
        raise ValueError(f"{action} needs at least one weight")

    def describe(part: QuantizedWeight) -> dict[str, object]:
        *experts, n, k = part.shape
        return {
            "format": part.format,
            "dtype": dtype_name(part.values.dtype),
            "shape": (*experts, "N" if any_n else n, k),
            "group_size": part.group_size,
            "device": part.device,
            "has an input scale": part.input_scale is not None,
        }

    first = describe(parts[0])
    for index, part in enumerate(parts):
        for name, value in describe(part).items():
            if value != first[name]:
                raise ValueError(
                    f"cannot {action}: {name} is {value} for part {index}, {first[name]} for part 0"
                )


def _cat_field(name: str, tensors: list[Tensor]) -> Tensor:
    if name == "input_scale":
        return torch.stack(tensors).amax(0)
    if name == "input_order":
        for index, order in enumerate(tensors):
            if not same_input_order(tensors[0], order):
                raise ValueError(f"cannot cat: parts 0 and {index} have different act-orders")
        return tensors[0]
    row_dimension = -1 if name == "global_scale" else -2
    return torch.cat(tensors, row_dimension)


def _join(
    parts: Sequence[QuantizedWeight], join_field: Callable[[str, list[Tensor]], Tensor]
) -> QuantizedWeight:
    """Build one weight, by calling `join_field` with each field's name and the parts' tensors."""
    if any(part.zero_points is not None for part in parts):
        parts = [part.with_zero_points() for part in parts]
    if any(part.input_order is not None for part in parts):
        parts = [part.with_input_order() for part in parts]
    fields: dict[str, Any] = {"group_size": parts[0].group_size}
    for name in parts[0].tensors():
        fields[name] = join_field(name, [getattr(part, name) for part in parts])
    weight_only = any(part.weight_only for part in parts)
    # A search is never worse, so a reload by it loses nothing for any part.
    method = "search" if any(part.method == "search" for part in parts) else "max"
    return QuantizedWeight(parts[0].format, weight_only=weight_only, method=method, **fields)
