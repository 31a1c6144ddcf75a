"""All-gather the operands of a product, so that what travels between ranks is quantized.

Each rank has made the operands of its chunk of the tokens, padding included, in the form that the
product takes for all tokens. `kernels/encode.py` describes the layouts.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from glowplug._util.integers import round_up
from glowplug.backends.swizzle import swizzle, unswizzle
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.layout import TILE
from glowplug.backends.vendor.buckets import empty_with_room
from glowplug.parallel.overlap import all_gather_and_consume
from glowplug.parallel.tokens import TokenSplit


def are_larger_than_rows(operands: Sequence[Operand], rows: Tensor) -> bool:
    """Whether it moves fewer bytes to gather the 16-bit `rows`, and to quantize them afterwards.

    That is so for q, k and v in FP8, if each stores an input scale and so needs its own operand.
    """
    return len(operands) > 1 and sum(values.nbytes for values, _, _ in operands) > rows.nbytes


def gather_operands(
    split: TokenSplit, form: Activations, own: Sequence[Operand], extras: Sequence[Tensor] = ()
) -> tuple[list[Operand], list[Tensor]]:
    """Return the operands of all tokens, and the `extras: [chunk, ...]` as `[tokens, ...]`.

    It takes one collective.
    """
    tensors = _tensors_of(own)
    gathered = split.all_gather_together([*tensors, *extras])
    operands: list[Operand] = []
    for values, scales, row_scales in _as_operands(gathered, like=own):
        operands.append(
            (
                _join_rows(split, form, values),
                None if scales is None else _join_block_scales(split, form, scales),
                None if row_scales is None else _join_rows(split, form, row_scales),
            )
        )
    return operands, [split.join(extra) for extra in gathered[len(tensors) :]]


def gather_operands_and_consume(
    split: TokenSplit, own: Sequence[Operand], consume: Callable[[int, list[Operand]], None]
) -> None:
    """Call `consume(rank, operands)` for each rank's chunk, while later ones are on their way.

    The product must take the same form for `split.chunk` tokens as for all of them.
    """
    all_gather_and_consume(
        split.exchange,
        _tensors_of(own),
        lambda rank, tensors: consume(rank, _as_operands(tensors, like=own)),
    )


def gathering_bytes(form: Activations, tokens: int, ranks: int, k: int) -> int:
    """Bound the memory in which one operand is gathered, beside that of the result."""
    chunk = round_up(tokens, ranks) // ranks
    if form.quantizer is None:
        return (ranks + 1) * chunk * k * form.value_dtype.itemsize
    # The rank's own operand, its message, all ranks' messages, and copies that reorder the scales.
    return (2 * ranks + 2) * form.scratch_bytes(round_up(chunk, TILE), k)


def _tensors_of(operands: Sequence[Operand]) -> list[Tensor]:
    return [tensor for operand in operands for tensor in operand if tensor is not None]


def _as_operands(tensors: Sequence[Tensor], like: Sequence[Operand]) -> list[Operand]:
    """Undo `_tensors_of`."""
    remaining = iter(tensors)
    return [
        (
            next(remaining),
            None if scales is None else next(remaining),
            None if row_scales is None else next(remaining),
        )
        for _, scales, row_scales in like
    ]


def _join_rows(split: TokenSplit, form: Activations, chunks: Tensor) -> Tensor:
    """`[ranks, chunk or more, ...]` -> `[tokens, ...]`, with the room that the form asks for."""
    chunks = chunks[:, : split.chunk]
    if form.quantizer is None:
        return split.join(chunks)
    spare_rows = form.rows_with_room(split.tokens) - split.padded
    joined = empty_with_room(chunks, chunks.shape, chunks.dtype, spare_rows * chunks[0, 0].numel())
    return split.join(joined.copy_(chunks))


def _join_block_scales(split: TokenSplit, form: Activations, chunks: Tensor) -> Tensor:
    """`chunks` is `[ranks, *shape]`, where the shape is that of a chunk's block scales."""
    ranks, chunk, tokens = split.exchange.size, split.chunk, split.tokens
    if chunks.dtype == torch.float32:
        if form.plain:
            return split.join(chunks).contiguous()
        return split.join(chunks.transpose(1, 2)).T.contiguous()

    _, tiles, stored_rows, per_tile = chunks.shape
    as_bytes = chunks.view(torch.uint8)
    if form.plain:
        columns = tiles * per_tile
        by_row = unswizzle(as_bytes.contiguous().view(ranks, stored_rows, columns), chunk, columns)
        joined = swizzle(split.join(by_row)).view(tiles, -1, per_tile)
    else:
        # Kernels index this layout by the true row count, whatever padding follows it.
        by_tile = as_bytes.flatten(1)[:, : tiles * chunk * per_tile]
        by_row = by_tile.unflatten(1, (tiles, chunk, per_tile)).transpose(1, 2)
        joined = split.join(by_row).transpose(0, 1)
    spare_scales = (form.rows_with_room(tokens) - joined.shape[1]) * tiles * per_tile
    with_room = empty_with_room(chunks, joined.shape, torch.uint8, spare_scales)
    return with_room.copy_(joined).view(chunks.dtype)
