"""Keeps a model's rotary embeddings (RoPE) from compiling a kernel while serving.

Older releases of transformers multiply frequencies by positions with a batched matmul whose inner
size is 1. Newer releases of torch run that outer product on a Triton kernel of their own, which
compiles again for new sizes and strides. A broadcast multiply gives the same values and compiles
nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_MATMULS = (torch.matmul, torch.bmm, Tensor.matmul, Tensor.bmm, Tensor.__matmul__)


class _BroadcastOuterProducts(TorchFunctionMode):
    """Runs `[..., M, 1] @ [..., 1, N]` as a multiply, and everything else as it is."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in _MATMULS and len(args) == 2 and not kwargs:
            left, right = args
            if min(left.ndim, right.ndim) >= 2 and left.shape[-1] == right.shape[-2] == 1:
                return left * right
        return func(*args, **(kwargs or {}))


def _call_with_broadcasts(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        # The compiler generates its own code for the product.
        return forward(*args, **kwargs)
    with _BroadcastOuterProducts():
        return forward(*args, **kwargs)


def broadcast_rotary_products(model: nn.Module) -> None:
    """Wrap the `forward` of every rotary embedding in `model`, whatever arguments it takes."""
    for module in model.modules():
        # They have no common base class, but transformers names them all this way.
        if "Rotary" in type(module).__name__:
            module.forward = partial(_call_with_broadcasts, module.forward)


def has_only_broadcast_wrapper(rotary: nn.Module) -> bool:
    """Whether the `forward` of a rotary embedding is its class's, within this file's wrapper."""
    forward = rotary.forward
    if isinstance(forward, partial) and forward.func is _call_with_broadcasts:
        (forward,) = forward.args
    return bool(forward == type(rotary).forward.__get__(rotary))
