"""Check a decoder's inputs, and work out on the host which of their positions hold tokens."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from glowplug.hf.sequences import Sequences

# Multimodal RoPE gives a token a time, a height and a width.
_MROPE_AXES = 3


def check_inputs(input_ids: Any, inputs_embeds: Any) -> Tensor:
    """Return whichever of the two is given. Its shape starts with `[batch, positions]`."""
    if input_ids is not None:
        inputs, expected_ndim = input_ids, 2
    else:
        inputs, expected_ndim = inputs_embeds, 3
    if not isinstance(inputs, Tensor) or inputs.ndim != expected_ndim or inputs.numel() == 0:
        raise ValueError("give input_ids as [batch, positions], or inputs_embeds, and not empty")
    return inputs


def position_axes(decoder: nn.Module) -> int | None:
    """Return the number of axes of the decoder's multimodal RoPE, or None if it has plain RoPE."""
    has_sections = getattr(getattr(decoder, "rotary_emb", None), "mrope_section", None) is not None
    return _MROPE_AXES if has_sections else None


def positions_for_graph(position_ids: Tensor, num_axes: int | None) -> Tensor | None:
    """Return position ids as a graph takes them, or None if it takes none of their shape."""
    if position_ids.ndim <= 2:
        return position_ids
    if num_axes is None or position_ids.ndim > 3:
        return None
    if len(position_ids) == num_axes + 1:
        # `generate` puts the positions in the text first. Only transformers' masks need those.
        return position_ids[1:]
    return position_ids if len(position_ids) in (1, num_axes) else None


def is_known_to_be_full(
    attention_mask: Any, sequences: Sequences, num_rows: int, num_new: int
) -> bool:
    """Whether all new positions hold tokens, as far as can be told without reading the mask."""
    if attention_mask is None:
        return True
    num_cached = sequences.num_positions
    if sequences.generated_from is None or num_cached < sequences.generated_from:
        return False
    return getattr(attention_mask, "shape", None) == (num_rows, num_cached + num_new)


def mask_of_new_positions(
    attention_mask: Any, sequences: Sequences, num_rows: int, num_new: int
) -> NDArray[np.bool_]:
    """Return `[num_rows, num_new]`, true where a new position holds a token.

    attention_mask: transformers' mask, which covers the positions cached in `sequences` too.
    """
    if is_known_to_be_full(attention_mask, sequences, num_rows, num_new):
        return np.ones((num_rows, num_new), bool)

    num_cached = sequences.num_positions
    expected_shape = (num_rows, num_cached + num_new)
    is_tensor = isinstance(attention_mask, Tensor)
    if not is_tensor or attention_mask.shape != expected_shape:
        found = list(attention_mask.shape) if is_tensor else type(attention_mask).__name__
        raise ValueError(
            f"attention_mask must be {list(expected_shape)}, with the cached positions; paged "
            f"attention takes no other kind, and got {found}"
        )

    mask = attention_mask.bool().cpu().numpy()
    # `Sequences.extend` has its own error for a cache with another number of rows.
    can_compare = num_cached > 0 and sequences.num_rows == num_rows
    if can_compare and not np.array_equal(mask[:, :num_cached], sequences.mask):
        raise ValueError("attention_mask differs from the one that the cache was filled under")
    return mask[:, num_cached:]


def mask_of_packed_sequences(position_ids: Tensor) -> NDArray[np.bool_]:
    """Return a mask with one row for each sequence that is packed into `[batch, positions]`.

    As in transformers, a sequence starts wherever a position id is not the previous one plus 1.
    """
    positions = position_ids.cpu().numpy()
    is_start = np.ones(positions.shape, bool)
    is_start[:, 1:] = np.diff(positions) != 1
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=positions.size)
    return np.arange(lengths.max()) < lengths[:, None]
