"""From dense weights to a `QuantizedWeight`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, overload

import torch
from torch import Tensor

from glowplug._util.checks import FLOAT_DTYPES, check_flag, check_tensor
from glowplug._util.integers import ceil_div
from glowplug.formats.base import Format
from glowplug.formats.int4 import Int4, column_index
from glowplug.formats.registry import get_format
from glowplug.formats.search import check_method
from glowplug.formats.weight import QuantizedWeight, check_matrix

# A weight is quantized in about this many chunks, which bounds the float32 temporaries.
_CHUNKS = 32
# The fewest and the most weights in a chunk.
_CHUNK_WEIGHTS = (2**17, 2**24)
# A search makes many passes over a chunk. On a GPU each is a launch, so its chunks are larger.
_FEWEST_WEIGHTS_FOR_GPU_SEARCH = 2**22

_Index = tuple[int | slice, ...]


@overload
def quantize(
    dense: Tensor,
    format: str,
    *,
    input_scale: Any = None,
    weight_only: bool = False,
    method: str = "max",
    group_size: int | None = None,
    zero_points: bool = False,
) -> QuantizedWeight: ...


@overload
def quantize(
    dense: Sequence[Tensor],
    format: str,
    *,
    input_scale: Any = None,
    weight_only: bool = False,
    method: str = "max",
    group_size: int | None = None,
    zero_points: bool = False,
) -> list[QuantizedWeight]: ...


@torch.no_grad()
def quantize(
    dense: Tensor | Sequence[Tensor],
    format: str,
    *,
    input_scale: Any = None,
    weight_only: bool = False,
    method: str = "max",
    group_size: int | None = None,
    zero_points: bool = False,
) -> QuantizedWeight | list[QuantizedWeight]:
    """Quantize a weight, or a list of weights, by rounding to nearest.

    In `nvfp4` and `fp8_tensor`, the weights of a list share one global scale per expert. Pass
    weights as a list if they are to run as one product, such as q, k and v, or gate and up.

    Args:
        dense: A `[N, K]` weight or `[E, N, K]` experts, in bfloat16, float16 or float32. A list or
            tuple of them must be on one device and have the same number of experts.
        format: `bf16`, `fp8_tensor`, `fp8_channel`, `fp8_block`, `mxfp8`, `mxfp4`, `nvfp4` or
            `int4`. `bf16` copies the weight as it is.
        input_scale: The calibrated activation scale, as a number or a float32 tensor with one
            entry per matrix. It is the largest input magnitude divided by 2688 for `nvfp4`, or by
            448 for `fp8_tensor` and `fp8_channel`. The other formats take none.
        weight_only: Ask layers to keep activations in 16 bits.
        method: How each block's scale is chosen. "max" fits it to the block's largest magnitude.
            "search" tries that scale and a few others, and takes the one with the least squared
            error. It needs no data, and the format stays the same.
        group_size: For `int4`, the columns that share a scale: 32, 64, 128, or -1 for whole rows.
            The default is 128.
        zero_points: For `int4`, give each group a zero point, so that its codes span just the
            range of its weights.

    Returns:
        A `QuantizedWeight` on the device of `dense`, or a list of them if a list was given.

    Raises:
        TypeError: A weight is not a tensor of one of the three dtypes.
        ValueError: The format or the method is unknown, a shape does not suit the format, or a
            weight is not finite.
    """
    codec = get_format(format).with_group_size(group_size)
    check_flag("zero_points", zero_points)
    method = check_method("method", method)
    is_list = isinstance(dense, list | tuple)
    parts: list[Any] = list(dense) if is_list else [dense]
    _check_parts(parts, codec)

    row_maxima = [_row_maxima(part) for part in parts]
    matrix_maximum = torch.cat(row_maxima, -1).amax(-1, keepdim=True)
    if not matrix_maximum.is_meta and not matrix_maximum.isfinite().all():
        raise ValueError("the weight holds NaN or infinity")

    weights = []
    for part, maxima in zip(parts, row_maxima, strict=True):
        if codec.shares_global_scale:
            maxima = matrix_maximum.expand_as(maxima)
        weight = encode_weight(
            part.detach(),
            format,
            codec.global_scale(maxima),
            method,
            group_size=group_size,
            zero_points=zero_points,
        )
        weights.append(replace(weight, input_scale=input_scale, weight_only=weight_only))
    return weights if is_list else weights[0]


def _check_parts(parts: list[Any], codec: Format) -> None:
    if not parts:
        raise ValueError("quantize needs at least one weight")
    first = parts[0]
    for part in parts:
        check_matrix("the weight", part, tuple(FLOAT_DTYPES.values()))
        codec.check_k(part.shape[-1])
        shape = (*first.shape[:-2], "N", "K")
        check_tensor("each weight of the list", part, shape, (part.dtype,), first.device)


def empty_weight(
    format: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    row_scales: bool = False,
    method: str = "max",
    *,
    group_size: int | None = None,
    zero_points: bool = False,
    act_order: bool = False,
) -> QuantizedWeight:
    """Allocate an uninitialized weight. `dtype` applies only if the format is not quantized.

    Zero points and the order of inputs are valid from the start.
    """
    codec = get_format(format).with_group_size(group_size)
    codec.check_k(shape[-1])
    value_dtype = codec.value_dtypes[0] if codec.quantized else dtype
    values = torch.empty(codec.values_shape(shape), dtype=value_dtype, device=device)
    scales = None
    if codec.scale_dtype is not None:
        scales_shape = codec.scales_shape(shape, row_scales=row_scales)
        scales = torch.empty(scales_shape, dtype=codec.scale_dtype, device=device)
    global_scale = None
    if codec.has_global_scale:
        global_scale = torch.empty(tuple(shape[:-1]), dtype=torch.float32, device=device)
    weight = QuantizedWeight(
        format, values, scales, global_scale, method=method, group_size=codec.group_size
    )
    if zero_points:
        weight = weight.with_zero_points()
    return weight.with_input_order() if act_order else weight


def encode_weight(
    dense: Tensor,
    format: str,
    global_scale: Tensor | None,
    method: str = "max",
    *,
    group_size: int | None = None,
    zero_points: bool = False,
    input_order: Tensor | None = None,
) -> QuantizedWeight:
    """Quantize `dense` chunk by chunk, without checking it.

    `global_scale` expands to `[..., N]`. If it is None, each row gets a global scale of its own.
    The other arguments become the fields of those names.
    """
    weight = empty_weight(
        format,
        dense.shape,
        dense.dtype,
        dense.device,
        method=method,
        group_size=group_size,
        zero_points=zero_points,
    )
    if input_order is not None:
        weight = replace(weight, input_order=input_order)
    codec = weight.codec
    if dense.is_meta:
        return weight
    if weight.global_scale is not None:
        if global_scale is None:
            global_scale = codec.global_scale(_row_maxima(dense))
        weight.global_scale.copy_(torch.as_tensor(global_scale))

    search = weight.method == "search"
    fewest = _FEWEST_WEIGHTS_FOR_GPU_SEARCH if search and dense.is_cuda else _CHUNK_WEIGHTS[0]
    for index, scales_index in _chunks(dense.shape, codec.block[0], fewest):
        if isinstance(codec, Int4):
            _encode_groups_into(weight, codec, dense[index], index)
            continue
        chunk_scale = None if weight.global_scale is None else weight.global_scale[index]
        if search:
            values, scales, chosen_scale = codec.encode_by_search(dense[index], chunk_scale)
            if chunk_scale is not None and chosen_scale is not None:
                chunk_scale.copy_(chosen_scale)
        else:
            values, scales = codec.encode(dense[index], chunk_scale)
        weight.values[index] = values
        if weight.scales is not None and scales is not None:
            weight.scales[scales_index] = scales
    return weight


def _encode_groups_into(weight: QuantizedWeight, codec: Int4, chunk: Tensor, index: _Index) -> None:
    """Quantize the chunk at `index`, in the weight's order of inputs and with its zero points."""
    assert weight.scales is not None
    if weight.input_order is not None:
        order = weight.input_order[index[: weight.input_order.ndim - 1]]
        chunk = chunk.gather(-1, column_index(order, chunk.shape))
    weight.values[index], weight.scales[index], zero_points = codec.encode_groups(
        chunk, zero_points=weight.zero_points is not None, search=weight.method == "search"
    )
    if weight.zero_points is not None:
        weight.zero_points[index] = zero_points


def _row_maxima(dense: Tensor) -> Tensor:
    """Return each row's largest magnitude, without the copy that `abs` would make."""
    return torch.maximum(dense.amax(-1), -dense.amin(-1)).float()


def _chunks(shape: torch.Size, block_rows: int, fewest: int) -> Iterator[tuple[_Index, _Index]]:
    """Yield the index of each chunk of a weight, with the index of the chunk's block scales.

    A chunk is several whole experts if they are small, and otherwise rows of one matrix.
    """
    *experts, n, k = shape
    chunk_weights = min(max(shape.numel() // _CHUNKS, fewest), _CHUNK_WEIGHTS[1])

    if experts and n * k <= chunk_weights:
        experts_per_chunk = chunk_weights // (n * k)
        for first in range(0, experts[0], experts_per_chunk):
            index = (slice(first, first + experts_per_chunk),)
            yield index, index
        return

    blocks_per_chunk = max(1, chunk_weights // (block_rows * k))
    for expert in product(*(range(count) for count in experts)):
        for first in range(0, ceil_div(n, block_rows), blocks_per_chunk):
            stop = first + blocks_per_chunk
            rows = slice(first * block_rows, stop * block_rows)
            yield (*expert, rows), (*expert, slice(first, stop))
