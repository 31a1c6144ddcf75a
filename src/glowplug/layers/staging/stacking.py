"""Parse quantized experts as one stacked module, at a fraction of the cost of one by one."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from glowplug.checkpoints.suffixes import FIELD_OF_SUFFIX
from glowplug.checkpoints.unread import read_now
from glowplug.formats import get_format
from glowplug.formats.base import FP8
from glowplug.layers.staging.reading import ModuleWeights, read_module
from glowplug.layers.staging.shares import take_shard
from glowplug.layers.storage import CheckpointModule
from glowplug.parallel.shards import Shard

# As bytes, FP8 numbers from here on are NaN or negative.
_FIRST_INVALID_FP8_SCALE = 0x7F


def read_experts_together(
    experts: Sequence[CheckpointModule], format: str, shape: tuple[int, ...], shard: Shard
) -> ModuleWeights | None:
    """Return this rank's shard of the experts, whose weight has `shape`. `format` is the layer's.

    Returns None for anything unusual or invalid. Reading one by one then names the faulty expert.
    """
    first = experts[0]
    if not _has_byte_values(first):
        return None
    signature = _signature(first)
    if any(_signature(expert) != signature for expert in experts[1:]):
        return None
    try:
        # A layer that is being loaded takes the format of its weights.
        first_weight = read_module(first, format, shape[1:]).weight
        assert first_weight is not None
        if first_weight.group_size is not None:
            # Parsing may reorder its values, so they cannot be copied as they are stored.
            return None
        format = first_weight.format
        data = _read_stack(experts, format, shape, shard)
    except ValueError:
        return None
    if data is None or data.weight is None or data.weight.format != format:
        return None
    return data


def _read_stack(
    experts: Sequence[CheckpointModule], format: str, shape: tuple[int, ...], shard: Shard
) -> ModuleWeights | None:
    first, codec = experts[0], get_format(format)
    # What is parsed has the shapes of whole experts. `per_expert` has the rank's shards.
    stacked: dict[str, Tensor] = {}
    per_expert: dict[str, Sequence[Tensor]] = {}
    for suffix in first.tensors:
        tensors = [expert.tensors[suffix] for expert in experts]
        stacked_shape = (len(tensors), *tensors[0].shape)
        field_name = FIELD_OF_SUFFIX.get(suffix)
        if field_name == "values":
            per_expert["values"] = _shards_of(tensors, codec.values_shape(shape[1:]), shard)
            stacked[suffix] = tensors[0].expand(stacked_shape)
        elif field_name == "scales" and _are_byte_block_scales(tensors[0], format):
            per_expert["scales"] = _shards_of(tensors, codec.scales_shape(shape[1:]), shard)
            largest = _largest_block_scales(per_expert["scales"])
            if largest is None:
                return None
            stacked[suffix] = largest[:, None, None].expand(stacked_shape)
        else:
            stacked[suffix] = torch.stack(tensors)

    whole = read_module(replace(first, tensors=stacked), format, shape)
    return replace(take_shard(whole, shape, shard, name=first.prefix), per_expert=per_expert)


def _shards_of(tensors: Sequence[Tensor], own_shape: Sequence[int], shard: Shard) -> list[Tensor]:
    """Read the same shard of each of some matrices of one shape."""
    own = shard.locate("an expert", tensors[0].shape, own_shape)
    if own is not None:
        tensors = [each.narrow(own.dim, own.indices.start, own_shape[own.dim]) for each in tensors]
    return [read_now(each) for each in tensors]


def _has_byte_values(module: CheckpointModule) -> bool:
    for suffix, tensor in module.tensors.items():
        if FIELD_OF_SUFFIX.get(suffix) == "values":
            return tensor.itemsize == 1 and not tensor.is_meta
    return False


def _signature(module: CheckpointModule) -> dict[str, tuple[object, ...]]:
    return {suffix: (t.shape, t.dtype, t.device) for suffix, t in module.tensors.items()}


def _are_byte_block_scales(scales: Tensor, format: str) -> bool:
    dtype = get_format(format).scale_dtype
    return dtype is not None and dtype.itemsize == 1 and scales.itemsize == 1 and scales.ndim == 2


def _largest_block_scales(scales: Sequence[Tensor]) -> Tensor | None:
    """Return each expert's largest one-byte scale, which stands for all of them in validation.

    Returns None if there is an FP8 scale that is NaN or negative: bytes do not order those.
    """
    dtype = scales[0].dtype
    largest_bytes = torch.stack([each.view(torch.uint8).amax() for each in scales])
    if dtype == FP8 and largest_bytes.amax() >= _FIRST_INVALID_FP8_SCALE:
        return None
    return largest_bytes.view(dtype)
