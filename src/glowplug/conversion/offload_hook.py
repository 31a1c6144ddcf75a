"""An accelerate hook that keeps a layer's packed weights in host memory between calls.

accelerate's own hook fills buffers from a state dict, whose layout is not the packed one.
"""

from functools import partial
from typing import Any

import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.utils import send_to_device
from torch import Tensor

from glowplug.layers.weighted import WeightedLayer


class PackedOffloadHook(ModelHook):
    """Removing it, as `remove_hook_from_module` does, leaves an ordinary layer on the CPU."""

    def __init__(self, execution_device: torch.device) -> None:
        self.execution_device = execution_device

    def init_hook(self, layer: Any) -> Any:
        # Moved directly, since `.to` would repack them for the CPU and then back.
        for name, buffer in layer.packed_tensors().items():
            layer._buffers[name] = buffer.cpu()
        layer.start_offloading(self.execution_device)
        # Unlike `post_forward`, a wrapper also puts the host's copy back after an error.
        layer._old_forward = partial(_run_on_copies, layer, layer._old_forward)
        return layer

    def pre_forward(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        return send_to_device((args, kwargs), self.execution_device)

    def detach_hook(self, layer: Any) -> Any:
        _, layer._old_forward = layer._old_forward.args
        layer.stop_offloading()
        return layer.to("cpu")


def offload_layer(layer: WeightedLayer, device: torch.device) -> None:
    """Have `layer` run on `device`, to which each call copies its weights."""
    add_hook_to_module(layer, PackedOffloadHook(device))


@torch.compiler.disable
def _run_on_copies(layer: WeightedLayer, forward: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    # Selecting a plan may repack, which must happen to the host's copy.
    layer.get_plan()
    on_host = layer.packed_tensors()
    try:
        for name, buffer in on_host.items():
            layer._buffers[name] = buffer.to(layer.device)
        return forward(*args, **kwargs)
    finally:
        layer._buffers.update(on_host)
