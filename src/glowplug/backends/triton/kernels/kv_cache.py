"""The write to a paged KV cache, `[num_pages, PAGE_SIZE, num_kv_heads, HEAD_DIM]`."""

from collections.abc import Mapping

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.encode import saturating_divide, to_e4m3
from glowplug.backends.triton.kernels.indices import load_indices
from glowplug.jit.binary import POINTER_ALIGNMENT, Kernel


@triton.jit
def _to_fp8(values: tl.tensor, scale_ptr: tl.tensor) -> tl.tensor:
    return to_e4m3(saturating_divide(values.to(tl.float32), tl.load(scale_ptr + tl.arange(0, 1))))


@triton.jit
def write_kv(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    num_slots: tl.int64,
    num_kv_heads: tl.int32,
    stride_slots: tl.int32,
    stride_kt: tl.int64,
    stride_kh: tl.int64,
    stride_vt: tl.int64,
    stride_vh: tl.int64,
    stride_page: tl.int64,
    stride_slot: tl.int32,
    stride_head: tl.int64,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copy `k, v: [tokens, num_kv_heads, HEAD_DIM]` to their slots, in FP8 if there are scales.

    Grid: (tokens, blocks of num_kv_heads * HEAD_DIM). A slot outside the cache is skipped.
    """
    token = tl.program_id(0).to(tl.int64)
    slot = load_indices(slots_ptr, token, stride_slots, mask=True)
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head = index // HEAD_DIM
    dim = index % HEAD_DIM
    mask = (head < num_kv_heads) & (slot >= 0) & (slot < num_slots)
    k = tl.load(k_ptr + token * stride_kt + head * stride_kh + dim, mask)
    v = tl.load(v_ptr + token * stride_vt + head * stride_vh + dim, mask)
    if k_scale_ptr is not None:
        k = _to_fp8(k, k_scale_ptr)
        v = _to_fp8(v, v_scale_ptr)
    offsets = (slot // PAGE_SIZE).to(tl.int64) * stride_page + slot % PAGE_SIZE * stride_slot
    offsets += head * stride_head + dim
    tl.store(k_cache_ptr + offsets, k, mask)
    tl.store(v_cache_ptr + offsets, v, mask)


def kernels_by_itemsize(
    function: triton.JITFunction, multiples: Mapping[str, int], unaligned: tuple[str, ...]
) -> dict[int, Kernel]:
    """Return a kernel for each element size of the cache, whose strides are multiples of 16 bytes.

    `multiples` and `unaligned` describe the other arguments, as in `Kernel`.
    """
    kernels = {}
    for itemsize in (1, 2):
        strides = ("stride_page", "stride_slot", "stride_head")
        cache_multiples = dict.fromkeys(strides, POINTER_ALIGNMENT // itemsize)
        kernels[itemsize] = Kernel(function, {**cache_multiples, **multiples}, unaligned)
    return kernels


WRITE_KV = kernels_by_itemsize(
    write_kv,
    multiples={"stride_kt": 8, "stride_kh": 8, "stride_vt": 8, "stride_vh": 8},
    unaligned=("slots_ptr",),
)
