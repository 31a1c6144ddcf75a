"""Convert between the int32 words in which exporters pack 4-bit integers, and `QuantizedWeight`.

Nibble `i` of a word is `(word >> 4 * i) & 15`. The words are little-endian, so a word that holds
eight consecutive elements in order is also four bytes of `QuantizedWeight.values`.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from glowplug.checkpoints.unread import UnreadTensor, read_now, unread
from glowplug.formats.fp4 import pack_nibbles, unpack_nibbles
from glowplug.formats.int4 import column_index

CODES_PER_WORD = 8
_BYTES_PER_WORD = 4
# The element that each nibble of one of AWQ's words holds.
_AWQ_ELEMENTS = (0, 2, 4, 6, 1, 3, 5, 7)
_LOW_NIBBLES = 0x0F0F0F0F

# Takes the first and the end of a range of rows, then of columns. Returns `[..., rows, columns]`
# codes, two to a byte. All four numbers are multiples of 8, or the end of the matrix.
BlockReader = Callable[[int, int, int, int], Tensor]


def as_bytes(words: Tensor) -> Tensor:
    """int32 `[..., W]` -> uint8 `[..., 4 * W]`, as a view if possible."""
    if words.stride(-1) != 1:
        words = words.clone(memory_format=torch.contiguous_format)
    return words.view(torch.uint8)


def as_words(packed: Tensor) -> Tensor:
    """Undo `as_bytes`."""
    return packed.flatten().contiguous().view(torch.int32).view(*packed.shape[:-1], -1)


def unpack_words(words: Tensor, *, awq_order: bool = False) -> Tensor:
    """int32 `[..., W]` -> uint8 `[..., 8 * W]`, with one element each."""
    nibbles = unpack_nibbles(as_bytes(read_now(words)))
    if not awq_order:
        return nibbles
    # The first half of a word has the even elements, and the second half the odd ones.
    return nibbles.unflatten(-1, (-1, 2, CODES_PER_WORD // 2)).mT.flatten(-3)


def pack_words(elements: Tensor) -> Tensor:
    """Undo `unpack_words`. Zeros fill up the last word."""
    padded = F.pad(elements, (0, -elements.shape[-1] % CODES_PER_WORD))
    return as_words(pack_nibbles(padded))


def rows_reader(words: Tensor) -> BlockReader:
    """Read compressed-tensors' `[..., N, K / 8]`."""

    def read(first_row: int, end_row: int, first: int, end: int) -> Tensor:
        columns = slice(first // CODES_PER_WORD, end // CODES_PER_WORD)
        return as_bytes(read_now(words[..., first_row:end_row, columns]))

    return read


def awq_reader(words: Tensor) -> BlockReader:
    """Read AWQ's `[..., K, N / 8]`."""

    def read(first_row: int, end_row: int, first: int, end: int) -> Tensor:
        rows = slice(first_row // CODES_PER_WORD, end_row // CODES_PER_WORD)
        block = read_now(words[..., first:end, rows])
        even, odd = block[..., 0::2, :], block[..., 1::2, :]
        # Pairing the columns while they are still words leaves a quarter as much to transpose.
        from_low_nibbles = (even & _LOW_NIBBLES) | ((odd & _LOW_NIBBLES) << 4)
        from_high_nibbles = ((even >> 4) & _LOW_NIBBLES) | (odd & ~_LOW_NIBBLES)
        halves = [
            as_bytes(each.mT).unflatten(-1, (-1, _BYTES_PER_WORD))
            for each in (from_low_nibbles, from_high_nibbles)
        ]
        nibbles = map(_AWQ_ELEMENTS.index, range(CODES_PER_WORD))
        return torch.stack([halves[i % 2][..., i // 2] for i in nibbles], -2).flatten(-3, -2)

    return read


def reorder_columns(values: Tensor, order: Tensor) -> Tensor:
    """Return packed values whose column `j` is the column `order[..., j]` of `values`."""
    codes = unpack_nibbles(values)
    return pack_nibbles(codes.gather(-1, column_index(order, codes.shape)))


def repacked_values(
    words: Tensor, read: BlockReader, shape: tuple[int, ...], order: Tensor | None
) -> Tensor:
    """Return the `values` of a weight of `shape`, whose columns `read` gets from `words`.

    It does no more work than its result needs. A stand-in gives a stand-in, and words that are
    still in their file give values of which a rank can read just its share.
    """
    *experts, n, k = shape
    if words.is_meta or not any(words.stride()):
        return torch.zeros((), dtype=torch.uint8, device=words.device).expand(*experts, n, k // 2)

    def read_sorted(first_row: int, end_row: int, first: int, end: int) -> Tensor:
        if order is None:
            return read(first_row, end_row, first, end)
        return reorder_columns(read(first_row, end_row, 0, k), order[..., first:end])

    if isinstance(words, UnreadTensor) and not experts:
        return _unread_values(read_sorted, n, k)
    return read_sorted(0, n, 0, k)


def _unread_values(read: BlockReader, n: int, k: int) -> Tensor:
    row_bytes = k // 2

    def read_runs(starts: NDArray[np.int64], length: int) -> NDArray[np.uint8]:
        """Convert the smallest block of whole words that holds all runs, and cut them out."""
        rows, offsets = np.divmod(starts, row_bytes)
        first_row = _word_start(int(rows.min()))
        end_row = min(_word_end((int(starts.max()) + length - 1) // row_bytes + 1), n)
        first, end = _word_start(2 * int(offsets.min())), 2 * (int(offsets.max()) + length)
        if end > k:
            first, end = 0, k
        block = read(first_row, end_row, first, _word_end(end)).contiguous().numpy()
        places = (rows - first_row) * block.shape[1] + offsets - first // 2
        windows = np.lib.stride_tricks.sliding_window_view(block.reshape(-1), length)
        return windows[places].reshape(-1)

    return unread(torch.uint8, (n, row_bytes), read_runs)


def _word_start(index: int) -> int:
    return index - index % CODES_PER_WORD


def _word_end(index: int) -> int:
    return index + -index % CODES_PER_WORD
