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
# `gradient_checkpointing_enable` puts this on the embedding, to make its output need a gradient.
_INPUT_GRADIENT_HOOK = (
    "PreTrainedModel.enable_input_require_grads.<locals>.make_inputs_require_grads"
)


def has_user_hook(module: nn.Module) -> bool:
    """Whether `module` itself has a forward hook or pre-hook, other than the libraries' own."""
    hooks = chain(module._forward_pre_hooks.values(), module._forward_hooks.values())
    return not all(_is_library_hook(hook) or _is_input_gradient_hook(hook) for hook in hooks)


def asks_for_input_gradients(module: nn.Module) -> bool:
    """Whether `module` has transformers' hook for that. It matters only while gradients are on."""
    return any(map(_is_input_gradient_hook, module._forward_hooks.values()))


def _is_library_hook(hook: object) -> bool:
    return getattr(hook, "__module__", None) in _LIBRARY_HOOKS or is_image_hook(hook)


def _is_input_gradient_hook(hook: object) -> bool:
    name = getattr(hook, "__qualname__", None)
    return name == _INPUT_GRADIENT_HOOK and hook.__module__ == "transformers.modeling_utils"
