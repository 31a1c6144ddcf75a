"""Give a rank's share of a dense weight the scales that quantizing the whole weight would.

A scale may depend on weights that other ranks hold:

- A matrix's global scale, on its largest magnitude. That is found over the whole matrix, or is
  the largest of those that the ranks find in their shares.
- The scale of a row or of a block that the split cuts, on the rest of it. The share is widened to
  a region of whole rows or blocks, which is quantized by any quantizer and then cut to size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from glowplug._util.integers import round_up
from glowplug.checkpoints.unread import read_now
from glowplug.formats import QuantizedWeight
from glowplug.formats.int4 import WHOLE_ROWS
from glowplug.layers.staging.peaks import check_finite, matrix_peaks, row_peaks
from glowplug.layers.staging.reading import Origin
from glowplug.layers.staging.shares import padded_rows
from glowplug.layers.staging.slices import WeightSlice
from glowplug.layers.storage import Peaks
from glowplug.ops.spec import WeightedSpec

# How many columns stand for those of other ranks. With fewer, rows would lose their alignment.
_PEAK_COLUMNS = 8


class WholeScales:
    """Looks beyond the dense slices of one layer.

    Args:
        dense: The slices.
        peaks: For each of them, the largest magnitude of each matrix.
        spec: The layer's spec once it holds them.
        methods: By role, how scales are chosen.
        shares_peaks: Other ranks tell their largest magnitudes, so their shares need not be read.

    Attributes:
        peaks: As given, but of the whole matrices where rows share a global scale. If there are
            `own_peaks`, that is so only after `take_peaks`.
        own_peaks: What `StagedUpdate.own_peaks` is.

    Raises:
        ValueError: A scale would depend on NaN or infinity.
    """

    def __init__(
        self,
        dense: Sequence[WeightSlice],
        peaks: Sequence[Peaks],
        *,
        spec: WeightedSpec,
        methods: Mapping[str, str],
        shares_peaks: bool,
    ) -> None:
        self.peaks = list(peaks)
        self.own_peaks: Peaks | None = None
        self._dense = dense
        self._spec = spec
        self._codec = spec.codec
        # By the id of a slice: what is quantized in its place, or the peaks of its whole rows.
        self._regions: dict[int, Origin] = {}
        self._row_peaks: dict[int, Peaks] = {}
        # By the index of a slice, its part of `own_peaks`.
        self._to_share: dict[int, Peaks] = {}

        # By the index of a slice, the larger weight that its scales depend on.
        wider: dict[int, Tensor] = {}
        for index, each in enumerate(dense):
            origin = each.data.origin
            if origin is None:
                continue
            if self._codec.shares_global_scale:
                wider[index] = origin.whole.values
                self._to_share[index] = peaks[index]
            elif region := self._find_region(origin):
                wider[index] = region.whole.values
                # A search adds up the errors of a row in an order that goes back and forth between
                # its halves, so it needs all of the row.
                if shares_peaks and self._scales_rows and methods[each.role] == "max":
                    self._to_share[index] = row_peaks(each.weight.values)
                else:
                    self._regions[id(each)] = region

        if wider and not shares_peaks:
            found = matrix_peaks([read_now(tensor) for tensor in wider.values()])
            for index, wider_peaks in zip(wider, found, strict=True):
                check_finite(dense[index].name, wider_peaks)
                self.peaks[index] = wider_peaks
        elif shares_peaks and self._to_share:
            self.own_peaks = np.concatenate(list(self._to_share.values()))

    @property
    def _scales_rows(self) -> bool:
        """Whether the format has one scale for each row."""
        return self._codec.has_global_scale and not self._codec.shares_global_scale

    def _find_region(self, origin: Origin) -> Origin | None:
        """Return the whole rows or blocks around a share, or None if it needs none."""
        n, k = origin.whole.shape[-2:]
        if self._scales_rows or self._codec.group_size == WHOLE_ROWS:
            return None if origin.columns == slice(0, k) else origin
        block_rows = self._codec.block[0]
        start, stop = origin.rows.start, origin.rows.stop
        first, last = start - start % block_rows, min(round_up(stop, block_rows), n)
        if (first, last) == (start, stop) or start == stop:
            return None
        if not self._spec.row_scales and first != start and last - first > block_rows:
            # The layer's blocks straddle those of the whole weight, so it cannot hold their scales.
            return None
        rows = slice(start - first, stop - first)
        return Origin(origin.whole.rows(slice(first, last)), rows, origin.columns)

    def take_peaks(self, peaks: Peaks) -> None:
        """Take the largest of all ranks' `own_peaks`."""
        ends = np.cumsum([len(each) for each in self._to_share.values()])
        for index, shared in zip(self._to_share, np.split(peaks, ends[:-1]), strict=True):
            if self._scales_rows:
                self._row_peaks[id(self._dense[index])] = shared
            else:
                self.peaks[index] = shared

    @property
    def widens_any(self) -> bool:
        """Whether `region_of` has a region for any slice."""
        return bool(self._regions or self._row_peaks)

    def region_of(self, weight_slice: WeightSlice, device: torch.device) -> Origin | None:
        """Return what is to be quantized in place of a slice, and where in it the slice lies."""
        if region := self._regions.get(id(weight_slice)):
            return replace(region, whole=region.whole.map(read_now))
        peaks = self._row_peaks.get(id(weight_slice))
        if peaks is None:
            return None
        # A few more columns that hold each row's peak give it the scale of the whole row.
        own = weight_slice.weight.values
        *rows, k = own.shape
        widened = torch.empty(*rows, k + _PEAK_COLUMNS, dtype=own.dtype, device=device)
        widened[..., :k] = own
        widened[..., k:] = torch.from_numpy(peaks).to(own.dtype).view(*rows, 1).to(device)
        return Origin(QuantizedWeight("bf16", widened), slice(0, rows[-1]), slice(0, k))

    def cut(self, weight: QuantizedWeight, region: Origin, num_rows: int) -> QuantizedWeight:
        """Return the slice's part of its quantized region. The slice has `num_rows` rows."""
        share = padded_rows(weight.columns(region.columns), region.rows, num_rows)
        if share.scales is not None and share.row_scales and not self._spec.row_scales:
            # All of its rows are from one block.
            share = replace(share, scales=share.scales[..., :: self._codec.block[0], :])
        return share
