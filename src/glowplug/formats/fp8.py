"""FP8 (E4M3) with float32 scales: one per matrix, per row or per 128 x 128 block."""

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug._util.integers import ceil_div
from glowplug.formats.base import (
    FLOAT_SCALE_DTYPES,
    FP8,
    FP8_MAX,
    DeclaredWeights,
    Encoded,
    Format,
    divide,
    positive,
)
from glowplug.formats.search import E4M3, best_scales

BLOCK = 128
# The candidates of a search, as multiples of the first. None clips. They differ in where the values
# fall between two codes, which repeats when a scale doubles.
_SEARCH_FACTORS = (1.0, 1.125, 1.25, 1.375, 1.5, 1.625, 1.75, 1.875)


class _Fp8WithGlobalScale(Format):
    """FP8 with no block scales. The global scale has an entry per row, even if all are equal."""

    tile_loader = "fp8_channel"
    value_dtypes = (FP8,)
    has_global_scale = True
    largest = FP8_MAX
    checkpoint_value_dtypes = (FP8,)

    def encode(self, dense: Tensor, global_scale: Tensor | None) -> tuple[Tensor, None]:
        assert global_scale is not None
        values = dense.float() / positive(global_scale[..., None])
        return values.clamp(-FP8_MAX, FP8_MAX).to(FP8), None

    def decode(self, values: Tensor, scales: Tensor | None, global_scale: Tensor | None) -> Tensor:
        assert global_scale is not None
        return values.float() * global_scale[..., None]


class Fp8Tensor(_Fp8WithGlobalScale):
    """One scale per matrix."""

    name = "fp8_tensor"
    shares_global_scale = True
    exported_with_mixed_scales = True
    modelopt_algorithm = "FP8"

    def matches_config(self, declared: DeclaredWeights) -> bool:
        return declared.is_float(8) and declared.strategy == "tensor"

    def matches_tensors(self, values: Tensor, scale: Tensor) -> bool:
        # The FP8 formats with finer scales come later in the registry, and so take precedence.
        return values.dtype == FP8


class Fp8Channel(_Fp8WithGlobalScale):
    """One scale per row."""

    name = "fp8_channel"
    modelopt_algorithm = "FP8_PER_CHANNEL_PER_TOKEN"

    def encode_by_search(self, dense: Tensor, global_scale: Tensor | None) -> Encoded:
        assert global_scale is not None
        rows = dense.float()
        row_scales = _search_scales(rows, global_scale, dense.dtype)
        return *self.encode(rows, row_scales), row_scales

    def matches_config(self, declared: DeclaredWeights) -> bool:
        return declared.is_float(8) and declared.strategy == "channel"

    def matches_tensors(self, values: Tensor, scale: Tensor) -> bool:
        rows = values.shape[-2]
        return values.dtype == FP8 and _shape_per_matrix(values, scale)[:1] == (rows,)

    def can_hold(self, other: Format) -> bool:
        # A scale per matrix is a special case of a scale per row.
        return isinstance(other, Fp8Channel | Fp8Tensor)


class Fp8Block(Format):
    """One scale per 128 x 128 weights, and per 1 x 128 activations."""

    name = "fp8_block"
    tile_loader = "fp8_block"

    value_dtypes = (FP8,)
    scale_dtype = torch.float32
    block = (BLOCK, BLOCK)

    checkpoint_value_dtypes = (FP8,)
    # Some exporters round the scales to powers of two, and store the exponents as plain bytes.
    checkpoint_scale_dtypes = (*FLOAT_SCALE_DTYPES, torch.uint8)
    modelopt_weight_only_algorithm = "FP8_PB_WO"

    def encode(self, dense: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        return _encode_blocks(dense, block_rows=BLOCK)

    def encode_by_search(self, dense: Tensor, global_scale: Tensor | None) -> Encoded:
        return *_encode_blocks(dense, block_rows=BLOCK, search=True), None

    def encode_activations(self, x: Tensor, input_scale: Tensor | None) -> Encoded:
        values, scales = _encode_blocks(x, block_rows=1)
        return values, scales, None

    def decode(self, values: Tensor, scales: Tensor | None, global_scale: Tensor | None) -> Tensor:
        assert scales is not None
        n, k = values.shape[-2:]
        has_row_scales = scales.shape[-2] == n
        if not has_row_scales:
            scales = scales.repeat_interleave(BLOCK, -2)[..., :n, :]
        return values.float() * scales.repeat_interleave(BLOCK, -1)[..., :k]

    def matches_config(self, declared: DeclaredWeights) -> bool:
        has_our_blocks = declared.strategy == "block" and declared.block == [BLOCK, BLOCK]
        return declared.is_float(8) and has_our_blocks

    def matches_tensors(self, values: Tensor, scale: Tensor) -> bool:
        n, k = values.shape[-2:]
        is_grid = scale.ndim >= values.ndim and scale.shape[-2:] != (n, 1)
        if values.dtype != FP8 or not is_grid:
            return False
        # A 1 x 1 grid is a scale per matrix, unless the matrix is a single block.
        return _shape_per_matrix(values, scale) != (1, 1) or max(n, k) <= BLOCK


def _shape_per_matrix(values: Tensor, scale: Tensor) -> torch.Size:
    """Return the shape of a checkpoint's scale without the dimension of stacked experts."""
    return scale.shape[values.ndim - 2 :]


def _search_scales(blocks: Tensor, first: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the best multiple of each scale `first: [...]`, for `blocks: [..., size]`."""
    candidates = torch.stack([first * factor for factor in _SEARCH_FACTORS])
    return best_scales(blocks, candidates, candidates, E4M3, dtype)


def _encode_blocks(dense: Tensor, block_rows: int, search: bool = False) -> tuple[Tensor, Tensor]:
    """Return values and scales, with a scale for each `block_rows` x 128 block."""
    *experts, n, k = dense.shape
    grid_rows, grid_columns = ceil_div(n, block_rows), ceil_div(k, BLOCK)
    padded = F.pad(dense.float(), (0, grid_columns * BLOCK - k, 0, grid_rows * block_rows - n))
    blocks = padded.reshape(*experts, grid_rows, block_rows, grid_columns, BLOCK)
    scales = positive(divide(blocks.abs().amax(dim=(-3, -1), keepdim=True), FP8_MAX))
    if search:
        flat_blocks = blocks.transpose(-3, -2).flatten(-2)
        scales = _search_scales(flat_blocks, scales[..., 0, :, 0], dense.dtype)[..., None, :, None]
    values = (blocks / scales).clamp(-FP8_MAX, FP8_MAX).reshape(padded.shape)
    return values[..., :n, :k].to(FP8).contiguous(), scales[..., 0, :, 0].contiguous()
