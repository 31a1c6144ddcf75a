"""The write to a paged KV cache, `[num_pages, PAGE_SIZE, num_kv_heads, HEAD_DIM]`."""

from collections.abc import Mapping
from typing import NamedTuple

import triton
import triton.language as tl

from glowplug.backends.triton.kernels.dependent import wait_for_inputs
from glowplug.backends.triton.kernels.encode import saturating_divide, to_e4m3
from glowplug.backends.triton.kernels.indices import load_indices
from glowplug.jit.binary import POINTER_ALIGNMENT, Kernel


class CacheLayout(NamedTuple):
    """The size and the strides that the caches of k and v share."""

    num_slots: tl.tensor
    stride_page: tl.tensor
    stride_slot: tl.tensor
    stride_head: tl.tensor


@triton.jit
def store_in_slot(
    values: tl.tensor,
    cache_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    slot: tl.tensor,
    heads: tl.tensor,
    dims: tl.tensor,
    mask: tl.tensor,
    layout: CacheLayout,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """Store a 2D tile of a token's keys or values, in FP8 if there is a scale.

    A slot outside the cache is skipped.
    """
    if scale_ptr is not None:
        scale = tl.broadcast_to(tl.load(scale_ptr), (1, 1))
        values = to_e4m3(saturating_divide(values.to(tl.float32), scale))
    page_offset = (slot // PAGE_SIZE).to(tl.int64) * layout.stride_page
    slot_ptr = cache_ptr + page_offset + slot % PAGE_SIZE * layout.stride_slot
    in_cache = (slot >= 0) & (slot < layout.num_slots)
    tl.store(slot_ptr + heads * layout.stride_head + dims, values, mask & in_cache)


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
    PDL: tl.constexpr,
) -> None:
    """Copy `k, v: [tokens, num_kv_heads, HEAD_DIM]` to their slots, in FP8 if there are scales.

    Grid: (tokens, blocks of num_kv_heads * HEAD_DIM). A slot outside the cache is skipped.
    """
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    slot = load_indices(slots_ptr, token, stride_slots, mask=True)
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    head = index // HEAD_DIM
    dim = index % HEAD_DIM
    mask = head < num_kv_heads
    k = tl.load(k_ptr + token * stride_kt + head * stride_kh + dim, mask)
    v = tl.load(v_ptr + token * stride_vt + head * stride_vh + dim, mask)
    layout = CacheLayout(num_slots, stride_page, stride_slot, stride_head)
    store_in_slot(k, k_cache_ptr, k_scale_ptr, slot, head, dim, mask, layout, PAGE_SIZE)
    store_in_slot(v, v_cache_ptr, v_scale_ptr, slot, head, dim, mask, layout, PAGE_SIZE)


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
