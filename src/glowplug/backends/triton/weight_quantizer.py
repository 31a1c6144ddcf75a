"""Launch the kernel that quantizes a reload's dense weights into a layer's buffers."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glowplug._util.integers import ceil_div, round_up
from glowplug.backends.layout import Fields, Layout
from glowplug.backends.quantizing import DenseWeight, Placement, WeightQuantizer
from glowplug.backends.row_layout import TILE, RowMajorLayout, alpha_of
from glowplug.backends.triton.base import HOPPER, VECTOR, is_aligned
from glowplug.backends.triton.kernels.quantize_weight import QUANTIZE_WEIGHT
from glowplug.backends.triton.layout import TiledLayout
from glowplug.formats import QuantizedWeight, get_format
from glowplug.formats.weight import TENSOR_FIELDS
from glowplug.jit.guard import report_miss
from glowplug.jit.runtime import Runtime
from glowplug.ops import OPS
from glowplug.ops.base import Buffers
from glowplug.ops.spec import WeightedSpec

# `kernels.weight_io.load_dense` tells a dtype by its index here.
DENSE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# The longest row whose errors `kernels.weight_scales` can add up in the order of the search.
MAX_SEARCHED_ROW = 2**17
# A weight that the kernel cannot read where it lies is copied about this many values at a time.
_PIECE_VALUES = 2**24


class _Tile(NamedTuple):
    """What a program holds at a time."""

    rows: int
    columns: int
    warps: int


# Each thread has at least 16 bytes of codes to store. These have not been timed on a GPU.
_TILES = {
    "fp8_tensor": _Tile(rows=4, columns=512, warps=4),
    # The kernel takes one row at a time here, and reads it twice: the second time from the cache.
    "fp8_channel": _Tile(rows=1, columns=2048, warps=2),
    "fp8_block": _Tile(rows=TILE, columns=TILE, warps=16),
    "mxfp8": _Tile(rows=4, columns=512, warps=4),
    "mxfp4": _Tile(rows=4, columns=512, warps=2),
    "nvfp4": _Tile(rows=4, columns=512, warps=2),
}


def weight_quantizer(spec: WeightedSpec, runtime: Runtime, layout: Layout) -> WeightQuantizer:
    """Return the quantizer for a plan that keeps its weights in `layout`."""
    if spec.format not in _TILES:
        # The format is unquantized, or the kernel has no branch for it.
        return WeightQuantizer()
    row_lengths = [group.shape[-1] for group in OPS[spec.op].weight_groups(spec)]
    if spec.format == "fp8_channel" and any(k > MAX_SEARCHED_ROW for k in row_lengths):
        return WeightQuantizer()
    # The kernel writes whole tiles, and `RowMajorLayout` does not pad K to those.
    has_whole_tiles = all(k % TILE == 0 for k in row_lengths)
    if isinstance(layout, TiledLayout) or (isinstance(layout, RowMajorLayout) and has_whole_tiles):
        return InPlaceQuantizer(runtime, layout)
    return ScratchQuantizer(runtime, spec.format)


class ScratchQuantizer(WeightQuantizer):
    """For a layout that the kernel cannot write. It fills new tensors, which the layout packs."""

    def __init__(self, runtime: Runtime, format: str) -> None:
        self._runtime = runtime
        # With the order of this GPU's other layers, all share one binary.
        wgmma_order = runtime.target.arch == HOPPER
        self._scratch_layout = TiledLayout(format, wgmma_order, row_scales=False)
        self._scratch_launcher = _Launcher(runtime, self._scratch_layout)
        self.binaries = (self._scratch_launcher.binary,)

    def prepare(self) -> None:
        for binary in self.binaries:
            if not self._runtime.is_ready(binary):
                report_miss(binary.name, "a reload of dense weights")
                self._runtime.load(binary)

    def quantize(self, dense: DenseWeight, device: torch.device) -> QuantizedWeight:
        shape = dense.values.shape
        if dense.format == "fp8_channel" and shape[-1] > MAX_SEARCHED_ROW:
            # A layer that is split along K may get rows that are longer than its own.
            return super().quantize(dense, device)
        packed = self._scratch_layout.empty(shape, device)
        self._scratch_launcher.run(dense, packed, expert=0, row=0, num_rows=shape[-2])
        fields: dict[str, Any] = self._scratch_layout.unpack(packed, shape)
        return QuantizedWeight(dense.format, method=dense.method, **fields)


class InPlaceQuantizer(ScratchQuantizer):
    """Writes a layer's own buffers, with one launch and no temporary for a weight on the GPU."""

    writes_in_place = True

    def __init__(self, runtime: Runtime, layout: TiledLayout | RowMajorLayout) -> None:
        super().__init__(runtime, layout.format)
        self._launcher = _Launcher(runtime, layout)
        self.binaries = tuple(dict.fromkeys((*self.binaries, self._launcher.binary)))

    def write(
        self, dense: DenseWeight, buffers: Buffers, place: Placement, shape: torch.Size
    ) -> None:
        names = {field: f"{place.role}_{field}" for field in (*TENSOR_FIELDS, "alpha")}
        packed = {field: buffers[name] for field, name in names.items() if name in buffers}
        self._launcher.run(dense, packed, expert=place.expert, row=place.row, num_rows=shape[-2])
        if "alpha" in packed:
            packed["alpha"].copy_(alpha_of(packed))
        # torch does not see a kernel's writes. Gradients and prefix caches look for them.
        torch.autograd.graph.increment_version(list(packed.values()))


class _Launcher:
    """Launches the kernel for one layout."""

    def __init__(self, runtime: Runtime, layout: TiledLayout | RowMajorLayout) -> None:
        codec = get_format(layout.format)
        self._runtime = runtime
        self._layout = layout
        self._tile = _TILES[layout.format]
        self._is_by_block = codec.block[0] > 1
        # The layouts give MX formats a global scale too.
        has_global_scale = codec.has_global_scale or codec.exponent_scales
        self.binary = QUANTIZE_WEIGHT.binary(
            dense_ptr=torch.int16,
            values_ptr=codec.value_dtypes[0],
            scale_ptr=codec.scale_dtype,
            global_ptr=torch.float32 if has_global_scale else None,
            shared_ptr=torch.float32 if codec.shares_global_scale else None,
            FORMAT=layout.format,
            WGMMA_ORDER=layout.wgmma_order,
            ROWS=self._tile.rows,
            COLUMNS=self._tile.columns,
            warps=self._tile.warps,
            # Left to itself, the assembler spills a few registers in some of these.
            all_registers=True,
        )

    def run(
        self, dense: DenseWeight, packed: Fields, *, expert: int, row: int, num_rows: int
    ) -> None:
        """Write from `expert` and `row` on, into a weight whose matrices have `num_rows` rows."""
        device = packed["values"].device
        if dense.values.device == device and _is_readable(dense.values):
            self._launch(dense, packed, expert, row, num_rows)
            return
        stack = dense.values if dense.values.ndim == 3 else dense.values[None]
        for experts, rows in _pieces(stack.shape):
            scale = None if dense.global_scale is None else dense.global_scale[experts]
            piece = stack[experts, rows]
            # The copy has no name, so that it is freed before the next is made.
            self._launch(
                replace(dense, values=_readable(piece, device), global_scale=scale),
                packed,
                expert + experts.start,
                row + rows.start,
                num_rows,
            )

    def _launch(
        self, dense: DenseWeight, packed: Fields, expert: int, row: int, num_rows: int
    ) -> None:
        values = dense.values
        *experts, given_rows, k = values.shape
        padded_rows = round_up(num_rows, TILE)
        # The last rows bring the padding with them, which `to_empty` leaves undefined.
        rows_to_write = padded_rows - row if row + given_rows == num_rows else given_rows
        programs = math.prod(experts) * ceil_div(rows_to_write, self._tile.rows)
        if self._is_by_block:
            programs *= ceil_div(k, TILE)
        self._runtime.launch(
            self.binary,
            (programs, 1, 1),
            values.view(torch.int16),
            packed["values"],
            packed.get("scales"),
            packed.get("global_scale"),
            dense.global_scale,
            DENSE_DTYPES.index(values.dtype),
            torch.finfo(values.dtype).max,
            given_rows,
            k,
            values.stride(0) if experts else 0,
            values.stride(-2),
            expert * padded_rows + row,
            padded_rows,
            rows_to_write,
            int(isinstance(self._layout, RowMajorLayout)),
            int(self._layout.row_scales),
            int(dense.method == "search"),
        )


def _pieces(shape: torch.Size) -> Iterator[tuple[slice, slice]]:
    """Yield experts and rows: several whole experts if they are small, else blocks of one."""
    num_experts, n, k = shape
    experts_per_piece = max(1, _PIECE_VALUES // (n * k))
    rows_per_piece = round_up(ceil_div(_PIECE_VALUES, k), TILE)
    for expert in range(0, num_experts, experts_per_piece):
        for row in range(0, n, rows_per_piece):
            yield slice(expert, expert + experts_per_piece), slice(row, row + rows_per_piece)


def _is_readable(values: Tensor) -> bool:
    """Whether the kernel can read a tensor where it lies."""
    # Only torch can read these. A subclass that wraps another tensor has the address zero.
    if type(values).__torch_dispatch__ is not Tensor.__torch_dispatch__ or values.is_neg():
        return False
    # The kernel takes `VECTOR` values at a time, also in float32, where that is 32 bytes.
    *outer_strides, _ = values.stride()
    sizes = values.shape[-1], *outer_strides
    return is_aligned(values) and all(size % VECTOR == 0 for size in sizes)


def _readable(values: Tensor, device: torch.device) -> Tensor:
    """Return a contiguous copy on `device`. Zeros pad its rows to whole vectors."""
    *lead, k = values.shape
    copy = torch.empty(*lead, round_up(k, VECTOR), dtype=values.dtype, device=device)
    copy[..., :k] = values
    if k % VECTOR != 0:
        copy[..., k:] = 0
    return copy
