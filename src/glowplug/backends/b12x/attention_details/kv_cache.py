"""Present a KV cache to b12x as a contiguous one, because b12x compiles for a cache's strides.

Engines often interleave the pages of K and V in one `[pages, 2, ...]` tensor. b12x is then given a
view that includes the pages in between, and a page table in which page `p` has become `2 * p`.
"""

from typing import NamedTuple

from torch import Tensor

from glowplug.jit.binary import POINTER_ALIGNMENT


class KvCache(NamedTuple):
    """Contiguous views of K and V. Page `p` of the caller's `num_pages` is at `p * page_step`."""

    k: Tensor
    v: Tensor
    num_pages: int
    page_step: int


def find_page_step(k_cache: Tensor, v_cache: Tensor) -> int | None:
    """Return the distance between two pages, in pages. None if b12x cannot read these caches."""
    if k_cache.stride() != v_cache.stride() or not k_cache[0].is_contiguous():
        return None
    if k_cache.data_ptr() % POINTER_ALIGNMENT or v_cache.data_ptr() % POINTER_ALIGNMENT:
        return None
    num_pages = k_cache.shape[0]
    if num_pages == 1:
        return 1
    page_elements = k_cache.numel() // num_pages
    page_step, remainder = divmod(k_cache.stride(0), page_elements)
    if page_step == 0 or remainder != 0:
        return None
    return page_step


def view_as_contiguous(k_cache: Tensor, v_cache: Tensor, page_step: int) -> KvCache:
    """k_cache, v_cache: [num_pages, page_size, num_kv_heads, head_dim]. Nothing is copied."""
    return KvCache(
        k=_spanning_view(k_cache, page_step),
        v=_spanning_view(v_cache, page_step),
        num_pages=k_cache.shape[0],
        page_step=page_step,
    )


def _spanning_view(cache: Tensor, page_step: int) -> Tensor:
    """Return a view from the first page of `cache` to its last, with all that lies between."""
    num_pages, page_size, num_kv_heads, head_dim = cache.shape
    spanned_pages = (num_pages - 1) * page_step + 1
    slot_stride = num_kv_heads * head_dim
    return cache.detach().as_strided(
        size=(spanned_pages, page_size, num_kv_heads, head_dim),
        stride=(page_size * slot_stride, slot_stride, head_dim, 1),
    )
