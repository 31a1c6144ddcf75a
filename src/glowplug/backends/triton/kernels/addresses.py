"""The operands of the main loop, and where their values and block scales lie.

Weights are in one of two layouts: `layout.TiledLayout`, or with ROW_MAJOR
`row_layout.RowMajorLayout`. In both, a panel is 128 rows and a tile is 128 columns of a panel. The
one-byte scales of a tile lie together in both, by row in the first and swizzled in the second.
Quantized activations have swizzled scales if the weights do.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Weights(NamedTuple):
    """A packed matrix: its values, block scales and row scales. Scales that it lacks are None."""

    value_ptr: tl.tensor
    scale_ptr: tl.tensor
    global_ptr: tl.tensor
    # The rows before padding. Only ROW_MAJOR with ROW_SCALES needs them.
    num_rows: tl.tensor


class Inputs(NamedTuple):
    """The activations, and which of their rows a program multiplies.

    Packed activations are as `quantize.py` writes them. Scales that they lack are None.
    """

    value_ptr: tl.tensor
    scale_ptr: tl.tensor
    row_scale_ptr: tl.tensor
    stride: tl.tensor
    num_rows: tl.tensor
    # Both are [BLOCK_M]. A row that is not live counts as zero.
    rows: tl.tensor
    live: tl.tensor


class Position(NamedTuple):
    """Where in a matrix a loader reads: at `first_row` and column `slice * SLICE_K`."""

    first_row: tl.tensor
    # The number of tiles in a panel.
    k_tiles: tl.tensor
    slice: tl.tensor


class TileConfig(NamedTuple):
    """The constexprs of the main loop."""

    # The name of the tile loader.
    FORMAT: tl.constexpr
    # These three describe the weights' layout.
    ROW_MAJOR: tl.constexpr
    WGMMA_ORDER: tl.constexpr
    ROW_SCALES: tl.constexpr
    # BLOCK_K does not divide K, so loads of activations need a mask along K.
    RAGGED_K: tl.constexpr
    BLOCK_N: tl.constexpr
    # The columns of one step of the loop.
    BLOCK_K: tl.constexpr
    # The columns that a loader takes at a time: those of a step, but no more than a tile has.
    SLICE_K: tl.constexpr
    # Make the weights the left operand, and the accumulator [BLOCK_N, BLOCK_M]. Only that operand
    # of `wgmma` may come from registers, and its side of an MMA is too tall for a few tokens.
    SWAP: tl.constexpr
    STAGES: tl.constexpr
    # Let no product run on into the next step: see `jit.toolchain.reuses_wgmma_registers`.
    WAIT_EACH_STEP: tl.constexpr
    # Multiply FP8 by FP8 with the block-scaled instruction, and scales that are all 1.
    UNIT_SCALES: tl.constexpr
    # The last two are for INT4, and False otherwise. The columns that share a stored scale:
    GROUP: tl.constexpr
    # Each stored scale has a zero point in its lowest bits.
    ZERO_POINTS: tl.constexpr


@triton.jit
def load_values(
    ptr: tl.tensor, position: Position, config: TileConfig, WIDTH: tl.constexpr
) -> tl.tensor:
    """Load a slice of BLOCK_N rows of weights. WIDTH elements of `ptr` hold 128 weights."""
    COLUMNS: tl.constexpr = WIDTH * config.SLICE_K // 128
    rows = tl.arange(0, config.BLOCK_N)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    if config.ROW_MAJOR:
        stride = position.k_tiles * WIDTH
        row_ptrs = ptr + (position.first_row + rows).to(tl.int64) * stride
        return tl.load(row_ptrs + columns + position.slice * COLUMNS)
    else:
        ptr += _slice_offset(position, config, WIDTH, ROW_STRIDE=WIDTH, COLUMN_STRIDE=1)
        return tl.load(ptr + (rows * WIDTH + columns))


@triton.jit
def load_tile_scale(weights: Weights, position: Position, config: TileConfig) -> tl.tensor:
    """Load the float32 scale of a tile, or with ROW_SCALES those of its rows, `[BLOCK_N]`."""
    k_tile = position.slice // (128 // config.SLICE_K)
    tile = _panel(position.first_row) * position.k_tiles + k_tile
    rows = tl.arange(0, config.BLOCK_N)
    if not config.ROW_SCALES:
        return tl.load(weights.scale_ptr + tile)
    elif config.ROW_MAJOR:
        first_row_ptr = weights.scale_ptr + k_tile * padded_rows(weights) + position.first_row
        return tl.load(first_row_ptr + rows)
    else:
        return tl.load(weights.scale_ptr + tile * 128 + _row_in_panel(position.first_row) + rows)


@triton.jit
def load_group_words(weights: Weights, position: Position, config: TileConfig) -> tl.tensor:
    """Load the uint32 word of each INT4 group that a slice touches, `[BLOCK_N, groups]`."""
    PER_TILE: tl.constexpr = 128 // config.GROUP
    SLICES_PER_TILE: tl.constexpr = 128 // config.SLICE_K
    GROUPS: tl.constexpr = (config.SLICE_K + config.GROUP - 1) // config.GROUP
    panel_row = _panel(position.first_row).to(tl.int64) * position.k_tiles * 128
    first_word = (panel_row + _row_in_panel(position.first_row)) * PER_TILE
    group_in_tile = position.slice % SLICES_PER_TILE * config.SLICE_K // config.GROUP
    first_word += position.slice // SLICES_PER_TILE * (128 * PER_TILE) + group_in_tile
    offsets = tl.arange(0, config.BLOCK_N)[:, None] * PER_TILE + tl.arange(0, GROUPS)[None, :]
    return tl.load(weights.scale_ptr.to(tl.pointer_type(tl.uint32)) + first_word + offsets)


@triton.jit
def padded_rows(weights: Weights) -> tl.tensor:
    return tl.cdiv(weights.num_rows, 128) * 128


@triton.jit
def load_scale_words(
    weights: Weights, position: Position, config: TileConfig, WORDS: tl.constexpr
) -> tl.tensor:
    """Load a slice's one-byte scales as uint8. A tile has WORDS words of them for each row.

    They are loaded as words, since Triton prefetches only loads of 4 bytes or more per thread.
    """
    word_ptr = weights.scale_ptr.to(tl.pointer_type(tl.uint32))
    words = tl.arange(0, WORDS * config.SLICE_K // 128)
    first_word, offsets = _scale_word_offsets(position, words, config, WORDS)
    return _split_into_bytes(tl.load(word_ptr + first_word + offsets))


@triton.jit
def load_scale_bytes(
    weights: Weights,
    position: Position,
    config: TileConfig,
    WORDS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Load what `load_scale_words` gives, in the scales' own dtype and repeated to fill COLUMNS.

    Only a load of bytes makes Triton give each thread whole words of FP4 weights to decode.
    """
    columns = tl.arange(0, COLUMNS)
    first_word, offsets = _scale_word_offsets(position, columns // 4 % WORDS, config, WORDS)
    return tl.load(weights.scale_ptr + first_word * 4 + (offsets * 4 + (columns % 4)[None, :]))


@triton.jit
def load_input_tile_scales(inputs: Inputs, position: Position, config: TileConfig) -> tl.tensor:
    """Load a slice's float32 scales of activations, from `[k_tiles, num_rows]`."""
    k_tile = position.slice // (128 // config.SLICE_K)
    ptrs = inputs.scale_ptr + k_tile * inputs.num_rows + inputs.rows
    return tl.load(ptrs, mask=inputs.live, other=0.0)


@triton.jit
def load_input_scale_words(
    inputs: Inputs, position: Position, config: TileConfig, WORDS: tl.constexpr
) -> tl.tensor:
    """`load_scale_words` for activations. Unswizzled scales are `[k_tiles, num_rows, WORDS]`."""
    SLICES_PER_TILE: tl.constexpr = 128 // config.SLICE_K
    WORDS_PER_SLICE: tl.constexpr = WORDS // SLICES_PER_TILE
    word_ptr = inputs.scale_ptr.to(tl.pointer_type(tl.uint32))
    rows = inputs.rows[:, None]
    words = tl.arange(0, WORDS_PER_SLICE)[None, :]
    if config.ROW_MAJOR:
        row_offsets = _panel(rows) * position.k_tiles * (WORDS * 128) + _swizzled_row(rows)
        ptrs = word_ptr + (row_offsets + words * 128) + position.slice * (WORDS_PER_SLICE * 128)
    else:
        tile_rows = position.slice // SLICES_PER_TILE * inputs.num_rows + rows
        ptrs = word_ptr + (tile_rows * WORDS + position.slice % SLICES_PER_TILE + words)
    return _split_into_bytes(tl.load(ptrs, mask=inputs.live[:, None], other=0))


@triton.jit
def _panel(row: tl.tensor) -> tl.tensor:
    """`row // 128`. Triton's signed division would take more instructions."""
    return row >> 7


@triton.jit
def _row_in_panel(row: tl.tensor) -> tl.tensor:
    return row & 127


@triton.jit
def _swizzled_row(row: tl.tensor) -> tl.tensor:
    """The place of a row's word among the 128 that `swizzle.py` makes of 4 columns of a panel."""
    return (row & 31) * 4 + (_row_in_panel(row) >> 5)


@triton.jit
def _slice_offset(
    position: Position,
    config: TileConfig,
    WIDTH: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Where a slice starts in an array of whole tiles `[128, WIDTH]`, with these inner strides."""
    TILE_SIZE: tl.constexpr = 128 * WIDTH
    SLICES_PER_TILE: tl.constexpr = 128 // config.SLICE_K
    panel_offset = _panel(position.first_row).to(tl.int64) * position.k_tiles * TILE_SIZE
    row_offset = panel_offset + _row_in_panel(position.first_row) * ROW_STRIDE
    tile_offset = position.slice // SLICES_PER_TILE * TILE_SIZE
    column_offset = position.slice % SLICES_PER_TILE * (WIDTH // SLICES_PER_TILE * COLUMN_STRIDE)
    return row_offset + (tile_offset + column_offset)


@triton.jit
def _scale_word_offsets(
    position: Position, words: tl.tensor, config: TileConfig, WORDS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Locate these words of each row's scales: return a scalar, and `[BLOCK_N, len(words)]`."""
    rows = tl.arange(0, config.BLOCK_N)[:, None]
    if config.ROW_MAJOR:
        first_word = _slice_offset(position, config, WORDS, ROW_STRIDE=0, COLUMN_STRIDE=128)
        # BLOCK_N divides `first_row`, so the two parts of a row's number share no bit.
        first_word += _swizzled_row(position.first_row)
        return first_word, _swizzled_row(rows) + words[None, :] * 128
    else:
        first_word = _slice_offset(position, config, WORDS, ROW_STRIDE=WORDS, COLUMN_STRIDE=1)
        return first_word, rows * WORDS + words[None, :]


@triton.jit
def _split_into_bytes(words: tl.tensor) -> tl.tensor:
    """uint32 [rows, n] -> uint8 [rows, 4 * n], lowest byte first."""
    even = tl.join(words, words >> 16)
    odd = tl.join(words >> 8, words >> 24)
    return tl.join(even, odd).to(tl.uint8).reshape(words.shape[0], words.shape[1] * 4)
