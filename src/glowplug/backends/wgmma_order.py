"""The order of quantized values along K on Hopper.

Kernels decode weights in pairs of neighbours along K: one byte in FP4, and two in FP8. In this
order, each 32-bit word of a 16-byte vector holds every fourth pair, which is one thread's share of
a register operand of `wgmma`. So decoded weights never pass through shared memory again.

The activation quantizers use the same order. No FP8 value leaves its block of scales, so any kernel
that multiplies the two as they are gets the right product.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# One thread loads this many bytes at once, and values are rearranged within them.
_VECTOR_BYTES = 16
_WORDS_PER_VECTOR = 4
# Rearranging works on this many vectors at a time, or on a GPU on an eighth if that is more.
_PIECE_VECTORS = 2**16
_GPU_PIECES = 8


def to_wgmma_order(values: Tensor, fp4: bool) -> None:
    """Rearrange contiguous FP8 or FP4 values in place. Rows must be whole 16-byte vectors."""
    pair = _pair_dtype(fp4)
    _transpose_vectors(values, pair, rows=_VECTOR_BYTES // pair.itemsize // _WORDS_PER_VECTOR)


def from_wgmma_order(values: Tensor, fp4: bool) -> None:
    """Undo `to_wgmma_order`, in place."""
    _transpose_vectors(values, _pair_dtype(fp4), rows=_WORDS_PER_VECTOR)


def _pair_dtype(fp4: bool) -> torch.dtype:
    return torch.uint8 if fp4 else torch.int16


def _transpose_vectors(values: Tensor, dtype: torch.dtype, rows: int) -> None:
    """Transpose each 16 bytes in place, taken as a matrix of `dtype` with this many rows."""
    for vectors in vector_pieces(values, dtype):
        transposed = vectors.unflatten(1, (rows, -1)).mT.contiguous()
        vectors.copy_(transposed.flatten(1))


def vector_pieces(values: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
    """View `values` as rows of 16 bytes of `dtype`, in several pieces.

    Working on a piece at a time keeps temporaries small, and on a CPU within its cache.
    """
    if values.is_meta:
        return ()
    vectors = values.view(dtype).view(-1, _VECTOR_BYTES // dtype.itemsize)
    if values.is_cpu:
        return vectors.split(_PIECE_VECTORS)
    return vectors.split(max(_PIECE_VECTORS, len(vectors) // _GPU_PIECES))
