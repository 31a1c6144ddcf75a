"""The `out=` argument of a layer's call: its checks, and whether a kernel may write to it.

`layer(x, out=out)` means `out.copy_(layer(x))`. The copy is spared wherever that changes nothing.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from glowplug._util.checks import check_tensor
from glowplug._util.modules import extent_bytes
from glowplug.jit.binary import POINTER_ALIGNMENT


def check_out(out: Tensor, shape: tuple[int, ...], like: Tensor) -> None:
    """Raise unless `out` can take a result of this shape, with the dtype and device of `like`."""
    dtype, device = like.dtype, like.device
    # `check_tensor` is slow for this path, so it is called only to word the error.
    if not isinstance(out, Tensor) or (out.shape, out.dtype, out.device) != (shape, dtype, device):
        check_tensor("out", out, shape, (dtype,), device)
    if not out.is_contiguous():
        for size, stride in zip(out.shape, out.stride(), strict=True):
            if size > 1 and stride == 0:
                raise ValueError(f"out must not be an expanded tensor, got strides {out.stride()}")
    if not is_compiling() and out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out was made in torch.inference_mode, so it can be written only there")


def needs_autograd(*tensors: Tensor) -> bool:
    """Whether autograd must see a call, which it cannot if a kernel writes to `out`."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def can_write_directly(out: Tensor, inputs: Iterable[Any]) -> bool:
    """Whether `out` is as `Plan.run_into` needs it: contiguous, aligned and apart from `inputs`."""
    start = out.data_ptr()
    if start % POINTER_ALIGNMENT != 0 or not out.is_contiguous():
        return False
    end = start + out.nbytes
    for value in inputs:
        if not isinstance(value, Tensor):
            continue
        value_start = value.data_ptr()
        if value_start < end and start < value_start + extent_bytes(value):
            # Every storage on the meta device starts at address 0.
            if out.is_meta and out.untyped_storage() is not value.untyped_storage():
                continue
            return False
    return True
