"""Find users' hooks. A fused block or a CUDA graph would skip them, since it calls no module."""

from torch import nn

# transformers installs hooks from here when a call first asks for hidden states or the like. They
# stay for good, and do nothing in other calls.
_OUTPUT_CAPTURING = "transformers.utils.output_capturing"


def has_user_hook(module: nn.Module) -> bool:
    """Whether `module` itself has a forward hook or pre-hook, other than transformers' own."""
    if module._forward_pre_hooks:
        return True
    hooks = module._forward_hooks.values()
    return any(getattr(hook, "__module__", None) != _OUTPUT_CAPTURING for hook in hooks)
