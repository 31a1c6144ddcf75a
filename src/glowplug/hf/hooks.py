"""Find users' hooks. A fused block or a CUDA graph would skip them, since it calls no module."""

from itertools import chain

from torch import nn

from glowplug.hf.media_masks import is_image_hook

# The Python modules whose hooks are no user's.
_LIBRARY_HOOKS = (
    # transformers installs these when a call first asks for hidden states or the like. They stay
    # for good, and do nothing in other calls.
    "transformers.utils.output_capturing",
    # These only queue collectives, which a graph captures. No block that can be fused has any.
    "glowplug.hf.parallel.modules",
)


def has_user_hook(module: nn.Module) -> bool:
    """Whether `module` itself has a forward hook or pre-hook, other than the libraries' own."""
    hooks = chain(module._forward_pre_hooks.values(), module._forward_hooks.values())
    return any(
        getattr(hook, "__module__", None) not in _LIBRARY_HOOKS and not is_image_hook(hook)
        for hook in hooks
    )
