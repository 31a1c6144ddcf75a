"""From dense weights to a `QuantizedWeight`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, overload

import torch
from torch import Tensor

from glowplug._util.checks import FLOAT_DTYPES, check_tensor
from glowplug.formats.base import ceil_div
from glowplug.formats.registry import get_format
from glowplug.formats.weight import QuantizedWeight, check_matrix

# `quantize` takes a weight in this many pieces, within these sizes, to bound its temporaries.
_CHUNKS, _CHUNK_WEIGHTS = 32, (2**17, 2**24)


def empty_weight(
    format: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    row_scales: bool = False,
) -> QuantizedWeight:
    """`dtype` is that of unquantized values."""
    form, (*lead, n, k) = get_format(format), shape
    form.check_k(k)
    dtype = form.value_dtypes[0] if form.quantized else dtype
    values = torch.empty((*lead, n, k // form.weights_per_value), dtype=dtype, device=device)
    grid = *lead, n if row_scales else ceil_div(n, form.block[0]), ceil_div(k, form.block[1])
    scales = torch.empty(grid, dtype=form.scale_dtype, device=device) if form.scale_dtype else None
    outer = torch.empty((*lead, n), dtype=torch.float32, device=device)
    return QuantizedWeight(format, values, scales, outer if form.has_global_scale else None)


def _row_peaks(dense: Tensor) -> Tensor:
    return torch.maximum(dense.amax(-1), -dense.amin(-1)).float()


def encode_weight(dense: Tensor, format: str, global_scale: Tensor | None) -> QuantizedWeight:
    """Quantize under a `global_scale` that expands to `[..., N]`, or else under each row's own."""
    form = get_format(format)
    weight = empty_weight(format, dense.shape, dense.dtype, dense.device)
    if dense.is_meta:
        return weight
    if (outer := weight.global_scale) is not None:
        own = form.global_scale(_row_peaks(dense)) if global_scale is None else global_scale
        outer.copy_(torch.as_tensor(own))
    size = min(max(dense.numel() // _CHUNKS, _CHUNK_WEIGHTS[0]), _CHUNK_WEIGHTS[1])
    for piece, scale_piece in _chunks(dense.shape, size, form.block[0]):
        values, scales = form.encode(dense[piece], None if outer is None else outer[piece])
        weight.values[piece] = values
        if weight.scales is not None and scales is not None:
            weight.scales[scale_piece] = scales
    return weight


def _chunks(shape: torch.Size, size: int, height: int) -> Iterator[tuple[Any, Any]]:
    """Yield indices of about `size` weights and of their scales: experts, or blocks of rows."""
    *lead, n, k = shape
    if lead and n * k <= size:
        step = size // (n * k)
        yield from ((slice(e, e + step),) * 2 for e in range(0, lead[0], step))
        return
    step = max(1, size // (height * k))
    for expert in product(*map(range, lead)):
        for block in range(0, ceil_div(n, height), step):
            rows = slice(block * height, (block + step) * height)
            yield (*expert, rows), (*expert, slice(block, block + step))


@overload
def quantize(
    dense: Tensor, format: str, *, input_scale: Any = None, weight_only: bool = False
) -> QuantizedWeight: ...


@overload
def quantize(
    dense: Sequence[Tensor], format: str, *, input_scale: Any = None, weight_only: bool = False
) -> list[QuantizedWeight]: ...


@torch.no_grad()
def quantize(
    dense: Tensor | Sequence[Tensor],
    format: str,
    *,
    input_scale: Any = None,
    weight_only: bool = False,
) -> QuantizedWeight | list[QuantizedWeight]:
    """Quantize `[N, K]` or `[E, N, K]` by rounding to nearest.

    In `nvfp4` and `fp8_tensor`, the tensors of a list share one global scale per expert.
    `input_scale` is the calibrated activation scale: the largest input magnitude divided by 2688
    for `nvfp4`, or by 448 for `fp8_tensor` and `fp8_channel`.
    """
    form = get_format(format)
    parts: list[Any] = list(dense) if isinstance(dense, list | tuple) else [dense]
    if not parts:
        raise ValueError("quantize needs at least one weight")
    for part in parts:
        check_matrix("the weight", part, tuple(FLOAT_DTYPES.values()))
        form.check_k(part.shape[-1])
        shared = (*parts[0].shape[:-2], "N", "K")
        check_tensor("each weight of the list", part, shared, (part.dtype,), parts[0].device)
    row_peaks = [_row_peaks(part) for part in parts]
    peak = torch.cat(row_peaks, -1).amax(-1, keepdim=True)
    if not peak.is_meta and not peak.isfinite().all():
        raise ValueError("the weight holds NaN or infinity")
    weights = []
    for part, peaks in zip(parts, row_peaks, strict=True):
        scale = form.global_scale(peak.expand_as(peaks) if form.shares_global_scale else peaks)
        weight = encode_weight(part.detach(), format, scale)
        weights.append(replace(weight, input_scale=input_scale, weight_only=weight_only))
    return weights if isinstance(dense, list | tuple) else weights[0]
