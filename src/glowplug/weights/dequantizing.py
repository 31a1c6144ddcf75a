"""Load a quantized weight into a plain tensor, such as an embedding's or a router's."""

from dataclasses import replace

import torch
from torch import Tensor

from glowplug.checkpoints.suffixes import GPT_OSS_VALUES, VALUES
from glowplug.checkpoints.unread import read_now
from glowplug.formats import QuantizedWeight
from glowplug.layers.staging.reading import read_module
from glowplug.layers.staging.spellings import with_dotted_suffixes
from glowplug.layers.storage import CheckpointModule

# Rows are decoded this many at a time, since a whole table in float32 may take gigabytes. It is a
# multiple of every format's block of rows.
_CHUNK_ROWS = 4096


def read_quantized(module: CheckpointModule, *, transposed: bool = False) -> QuantizedWeight:
    """Parse and validate the tensors that a source has for a plain weight.

    With `transposed`, the model holds a stack as `[E, K, N]`. Its values and scales are then stored
    in that order too, except under gpt-oss's names. The result is always `[..., N, K]`.
    """
    module = with_dotted_suffixes(module)
    if transposed and GPT_OSS_VALUES not in module.tensors:
        tensors = {suffix: t.mT if t.ndim == 3 else t for suffix, t in module.tensors.items()}
        module = replace(module, tensors=tensors)
    suffixes = (*VALUES, GPT_OSS_VALUES)
    values = next((module.tensors[suffix] for suffix in suffixes if suffix in module.tensors), None)
    if values is None:
        raise ValueError(
            f"{module.prefix} is held dequantized, so its scales must come with its values"
        )
    weight = read_module(module, "bf16", tuple(values.shape)).weight
    assert weight is not None
    if weight.format == "bf16":
        names = ", ".join(module.name(suffix) for suffix in module.tensors if suffix != ".weight")
        raise ValueError(f"{names} is of no use beside a weight that is not quantized")
    return weight


def dequantized(module: CheckpointModule) -> CheckpointModule:
    """Return the module as a dense checkpoint in float32 would have it."""
    weight = read_quantized(module).map(read_now)
    dense = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
    dequantize_into(dense, weight)
    return replace(module, tensors={".weight": dense})


def dequantize_into(destination: Tensor, weight: QuantizedWeight) -> None:
    """Write the weight's values into a tensor of the same shape, on any device."""
    if len(weight.shape) == 3:
        for expert, matrix in enumerate(destination):
            dequantize_into(matrix, weight[expert])
        return
    for start in range(0, weight.shape[0], _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        destination[rows] = weight.rows(rows).to(destination.device).dequantize()
