"""Cut a rank's share out of a checkpoint's module, and remember where in the whole it lay."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from glowplug.formats import QuantizedWeight
from glowplug.layers.staging.reading import ModuleWeights, Origin
from glowplug.parallel.shards import Shard

# The dimensions of a weight, `[experts, N, K]`, counted from the end.
_EXPERT_DIM = -3
_INPUT_DIM = -1


def take_shard(
    data: ModuleWeights,
    shape: Sequence[int],
    shard: Shard,
    *,
    name: str,
    layer_has_bias: bool = True,
) -> ModuleWeights:
    """Return this rank's shard of the module `name`. The shard's weight has `shape`."""
    weight, origin = data.weight, data.origin
    splits_inputs = False
    if weight is not None and (own := shard.locate(name, weight.shape, shape)):
        if own.dim == _EXPERT_DIM:
            raise ValueError(f"{name} has {weight.shape[0]} experts, and the layer {shape[0]}")
        splits_inputs = own.dim == _INPUT_DIM
        n, k = weight.shape[-2:]
        if splits_inputs:
            origin = Origin(weight, slice(0, n), own.indices)
        else:
            origin = Origin(weight, own.indices, slice(0, k))
        try:
            weight = weight.columns(own.indices) if splits_inputs else weight.rows(own.indices)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error

    bias = data.bias
    if bias is not None:
        # Only the weight shows whether the inputs are split, and so which ranks add the bias.
        has_all_rows = bias.shape[-1] == shape[-2]
        if shard.count > 1 and has_all_rows and "values" not in data.fields:
            raise ValueError(f"{name}: across ranks, a bias must come with its weight")
        bias = shard.take(f"the bias of {name}", bias, shape[:-1])
        if splits_inputs and shard.index > 0:
            # The ranks' outputs are summed, so only the first may add the bias.
            bias = torch.zeros_like(bias) if layer_has_bias else None
    return ModuleWeights(weight, data.fields, bias, origin=origin)


def take_rows(
    data: ModuleWeights, rows: slice, shape: Sequence[int], *, name: str
) -> ModuleWeights:
    """Return some rows of the matrix `name`, padded with zeros to `shape`."""
    n, k = shape
    weight, origin = data.weight, None
    if weight is not None:
        if "values" not in data.fields:
            raise ValueError(f"{name}: across ranks, a bias must come with its weight")
        if weight.shape[1:] != (k,):
            raise ValueError(f"{name} must have {k} columns, got {list(weight.shape)}")
        origin = Origin(weight, rows, slice(0, k))
        weight = padded_rows(weight, rows, n)
    bias = None
    if data.bias is not None:
        bias = torch.nn.functional.pad(data.bias[rows], (0, n - (rows.stop - rows.start)))
    return ModuleWeights(weight, data.fields, bias, origin=origin)


def padded_rows(weight: QuantizedWeight, rows: slice, n: int) -> QuantizedWeight:
    """Return some rows of a weight, followed by as many rows of zeros as make `n`."""
    num_rows = rows.stop - rows.start
    if num_rows == n:
        return weight.rows(rows)
    # The padding repeats the last scales. If there is only padding, the first row lends it some.
    part = weight.rows(rows if num_rows > 0 else slice(0, 1))
    # In every float format, a byte of zero stands for zero.
    row_bytes = part.values.shape[-1] * part.values.itemsize
    zeros = torch.zeros(n, row_bytes, dtype=torch.uint8, device=weight.device)
    values = zeros.view(part.values.dtype)
    values[:num_rows].copy_(part.values[:num_rows])

    scales = global_scale = None
    if part.scales is not None:
        codec = weight.codec
        shape = codec.scales_shape((n, weight.shape[-1]), row_scales=part.row_scales)
        scales = _repeat_last_row(part.scales, shape[0])
    if part.global_scale is not None:
        global_scale = _repeat_last_row(part.global_scale, n)
    zero_points = None
    if part.zero_points is not None:
        zero_points = _repeat_last_row(part.zero_points, n)
    if scales is not None and part.group_size is not None:
        # In int4 it takes a scale of zero.
        scales[num_rows:] = 0
    return replace(
        part, values=values, scales=scales, global_scale=global_scale, zero_points=zero_points
    )


def _repeat_last_row(tensor: Tensor, num_rows: int) -> Tensor:
    padded = torch.empty(num_rows, *tensor.shape[1:], dtype=tensor.dtype, device=tensor.device)
    padded[: len(tensor)].copy_(tensor)
    padded[len(tensor) :].copy_(padded[len(tensor) - 1])
    return padded
