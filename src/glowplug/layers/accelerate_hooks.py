"""Keep accelerate from offloading the buffers of a layer that it is given.

It would fill them from a state dict, at each call or when its hook is removed. A state dict does
not have the layout that the kernels read.
"""

from typing import Any

from torch import nn

from glowplug._util.messages import give_warning
from glowplug.errors import UnsupportedWarning


def keep_buffers_resident(layer: nn.Module, hook: Any) -> None:
    """Make the hook that `layer` has just been given do no more than move its inputs."""
    # accelerate joins an earlier hook and the new one.
    hook = getattr(hook, "hooks", [hook])[-1]
    if not getattr(hook, "offload", False):
        return
    hook.offload = False
    if hook.offload_buffers:
        # The buffers are on the meta device by now.
        state = {name: hook.weights_map[name] for name in layer.state_dict()}
        layer.load_state_dict(state, assign=True)
        layer.to(hook.execution_device)
    give_warning(
        "accelerate cannot offload packed weights, so they stay on the device that runs them. "
        "Offload the model before converting it, or use glowplug.blocks.offload_blocks",
        UnsupportedWarning,
        stacklevel=1,
    )
