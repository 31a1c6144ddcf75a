"""Read a batch's metadata. The host never sees it, so any value must lead to a safe address.

`starts` is `cu_seqlens_q`: the offset of each sequence's first token, and then the end of the last.
"""

import triton
import triton.language as tl


@triton.jit
def load_indices(
    ptr: tl.tensor, positions: tl.tensor, stride: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Read indices as int32 words. `stride` is 1 for int32 and 2 for int64: one binary takes both.

    An index that is masked, or that does not fit in 32 bits, reads as -1.
    """
    low = tl.load(ptr + positions * stride, mask, other=-1)
    high = tl.load(ptr + positions * stride + 1, mask & (stride == 2), other=0)
    return tl.where(high == 0, low, -1)


@triton.jit
def clamp_count(value: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Bring a length or an offset into the range from 0 to `most`."""
    return tl.minimum(tl.maximum(value, 0), most)


@triton.jit
def clamp_page(page: tl.tensor, num_pages: tl.tensor) -> tl.tensor:
    """Replace a page outside the cache by the last one. Unsigned, a negative page is too large."""
    return tl.minimum(page.to(tl.uint32), (num_pages - 1).to(tl.uint32))


@triton.jit
def token_range(
    starts_ptr: tl.tensor, seq: tl.tensor, num_tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return a sequence's first token and its number of tokens, both within the batch.

    Engines pad the offsets with 0 or -1, so a sequence that ends before it starts is empty.
    """
    start = clamp_count(tl.load(starts_ptr + seq), num_tokens)
    end = clamp_count(tl.load(starts_ptr + seq + 1), num_tokens)
    return start, tl.maximum(end - start, 0)


@triton.jit
def largest_offset(starts_ptr: tl.tensor, last: tl.tensor, num_tokens: tl.tensor) -> tl.tensor:
    """Return the largest of the offsets up to and including `starts[last]`, within the batch."""
    BLOCK: tl.constexpr = 128
    largest = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, last + 1, BLOCK):
        seqs = first + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.load(starts_ptr + seqs, seqs <= last, other=0))
    return tl.minimum(tl.max(largest), num_tokens)


@triton.jit
def find_sequence(
    starts_ptr: tl.tensor,
    item: tl.tensor,
    num_seqs: tl.tensor,
    num_tokens: tl.tensor,
    GROUP: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> tl.tensor:
    """Return the last sequence that has tokens and starts at or before `item`, or else 0.

    With TILE_ROWS, an item is a tile of rows as `attention` numbers them. With None, it is a token.
    Padded offsets do not rise, so a binary search would go wrong.
    """
    BLOCK: tl.constexpr = 128
    found = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, num_seqs, BLOCK):
        seqs = tl.minimum(first + tl.arange(0, BLOCK), num_seqs - 1)
        first_item, count = token_range(starts_ptr, seqs, num_tokens)
        if TILE_ROWS is not None:
            first_item = first_item * GROUP // TILE_ROWS + seqs
        found = tl.where((count > 0) & (first_item <= item), seqs, found)
    return tl.max(found)
