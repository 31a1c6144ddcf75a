"""Sizes for pinned host memory."""

# Rounding up a piece of this size wastes too little to be worth another piece.
_SMALL_PIECE_BYTES = 2**20


def piece_sizes(nbytes: int) -> list[int]:
    """Split a size into powers of two, and a small rest.

    torch rounds each pinned allocation up to a power of two. Whole tensors could therefore take
    twice their size in host memory.
    """
    sizes = []
    while nbytes > _SMALL_PIECE_BYTES:
        sizes.append(2 ** (nbytes.bit_length() - 1))
        nbytes -= sizes[-1]
    if nbytes > 0:
        sizes.append(nbytes)
    return sizes
