"""The layers: torch modules that hold packed tensors and run a back end's plan on them.

- `base.py`: `Layer` selects a back end and offers a warmup unit. Start here to add a layer.
- `stateful.py`: `StatefulLayer` adds tensors of its own, a state dict and reloading.
- `weighted.py`: `WeightedLayer` adds quantized weights, packed in the back end's layout.
- `paged.py`: `PagedLayer` is the base of the layers that attend over a paged cache.
- `weight_checks.py`: Checks on quantized weights, and the fields of a spec that they decide.
- `batch_checks.py`: Checks on attention's page table, lengths and slots.
- `outputs.py`: Checks on a call's `out`, and whether a kernel may write to it.
- `storage.py`: The contract through which `WeightManager` reloads any layer.
- `staging/`: How the layers here check and write a checkpoint's tensors.
- `calls.py`: Calls a plan, and reports a call that compiled late.
- `custom_ops.py`: How layers appear to `torch.compile` and to autograd.
"""

from glowplug.layers.attention import PagedAttention
from glowplug.layers.base import Layer
from glowplug.layers.delta_net import GatedDeltaNet
from glowplug.layers.latent_attention import LatentAttention
from glowplug.layers.linear import Linear
from glowplug.layers.moe import MoE
from glowplug.layers.paged import PagedLayer

# The layer class of each op, by the op's name.
LAYERS: dict[str, type[Layer]] = {
    "gemm": Linear,
    "attention": PagedAttention,
    "moe": MoE,
    "latent_attention": LatentAttention,
    "delta_net": GatedDeltaNet,
}

__all__ = [
    "LAYERS",
    "GatedDeltaNet",
    "LatentAttention",
    "Linear",
    "MoE",
    "PagedAttention",
    "PagedLayer",
]
