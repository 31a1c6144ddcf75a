"""Fill the stacked parameters of experts that no `MoE` has replaced, such as Llama-4's.

Exporters often store each expert's projections as modules of their own. Those are dequantized, and
joined in the order that the model holds them in.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from glowplug.checkpoints.sources import check_float
from glowplug.layers.storage import CheckpointModule, Part, StackLayout, leaf_of, parent_of
from glowplug.weights.dequantizing import dequantized

# transformers' names for stacked parameters, each with the projections that it joins.
PROJECTIONS_OF_STACK = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}
BIAS_ENDING = "_bias"


def join_experts(
    path: str, target: Tensor, modules: Mapping[Part, CheckpointModule], layout: StackLayout
) -> CheckpointModule:
    """Return the weights or the biases at `path` as a dense checkpoint would have them."""
    is_bias = path.endswith(BIAS_ENDING)
    projections = PROJECTIONS_OF_STACK[leaf_of(path).removesuffix(BIAS_ENDING)]
    parts = [Part(name, expert) for expert in range(len(target)) for name in projections]
    if spare := modules.keys() - set(parts):
        raise ValueError(f"{modules[min(spare)].prefix}: the model has only {len(target)} experts")
    for part in parts:
        if part not in modules:
            raise ValueError(f"the source lacks {parent_of(path)}.{part.expert}.{part.name}")

    device = next(iter(modules[parts[0]].tensors.values())).device
    stack = torch.empty(target.shape, dtype=target.dtype, device=device)
    by_output = stack.mT if layout.is_transposed and not is_bias else stack
    if layout.is_interleaved:
        views = [by_output[:, first :: len(projections)] for first in range(len(projections))]
    else:
        views = list(by_output.chunk(len(projections), dim=1))
    for name, view in zip(projections, views, strict=True):
        for expert, destination in enumerate(view):
            _copy_module(modules[Part(name, expert)], destination)
    return CheckpointModule(path, {"": stack}, quantization=None)


def _copy_module(module: CheckpointModule, destination: Tensor) -> None:
    if module.tensors.keys() not in ({".weight"}, {".bias"}):
        module = dequantized(module)
    ((suffix, values),) = module.tensors.items()
    name = module.name(suffix)
    if values.shape != destination.shape:
        raise ValueError(f"{name} must be {list(destination.shape)}, got {list(values.shape)}")
    destination.copy_(check_float(name, values))
