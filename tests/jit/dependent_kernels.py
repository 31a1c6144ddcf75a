"""A small kernel that uses both helpers of dependent launch."""

import torch
import triton
import triton.language as tl

from glowplug.backends.triton.kernels.dependent import prefetch_to_l2, wait_for_inputs
from glowplug.jit.binary import Kernel

BLOCK = 128


@triton.jit
def scale(
    x_ptr,
    weight_ptr,
    out_ptr,
    size: tl.int32,
    first_byte: tl.int64,
    num_bytes: tl.int64,
    weight_bytes: tl.int64,
    MISTAKE: tl.constexpr,
    PDL: tl.constexpr,
):
    """`out = x * weight`. `MISTAKE` names something to do, wrongly, before the wait."""
    BLOCK: tl.constexpr = 128
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = offsets < size
    prefetch_to_l2(weight_ptr, first_byte, num_bytes, weight_bytes, PDL)
    if MISTAKE == "load":
        x = tl.load(x_ptr + offsets, live)
    if MISTAKE == "store":
        tl.store(out_ptr + offsets, 0.0, live)
    if MISTAKE == "return":  # noqa: SIM102
        if tl.program_id(0) == 1:
            return
    if MISTAKE != "no wait":
        wait_for_inputs(PDL)
    if MISTAKE != "load":
        x = tl.load(x_ptr + offsets, live)
    tl.store(out_ptr + offsets, x * tl.load(weight_ptr + offsets, live), live)


SCALE = Kernel(scale, unaligned=("weight_ptr",))


def scale_binary(pdl=True, mistake=None):
    pointers = dict.fromkeys(("x_ptr", "weight_ptr", "out_ptr"), torch.float32)
    return SCALE.binary(**pointers, MISTAKE=mistake, PDL=pdl)


def run_scale(runtime, binary, x, weight, prefetch=(0, 512), weight_bytes=None):
    out, grid = torch.empty_like(x), (triton.cdiv(len(x), BLOCK), 1, 1)
    runtime.launch(binary, grid, x, weight, out, len(x), *prefetch, weight_bytes or weight.nbytes)
    return out
