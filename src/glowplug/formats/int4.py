"""4-bit integers in groups along K, as AWQ, GPTQ and compressed-tensors store them.

A weight is `(code - zero_point) * scale`. Codes and zero points are unsigned, 0 to 15, and a weight
without zero points has 8 for all of them. The last group of a row may be short.

With act-order, the columns of a group are scattered. They are stored sorted by group, and
`input_order[j]` is the input that the stored column `j` multiplies:

    x @ weight.T == x[:, input_order] @ stored.T

Scales are float32, which holds the float16 and bfloat16 ones of checkpoints exactly. They may be
negative, as AutoRound's are.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug._util.checks import FLOAT_DTYPES, check_count
from glowplug._util.integers import ceil_div
from glowplug.formats.base import DeclaredWeights, Encoded, Format, divide
from glowplug.formats.fp4 import pack_nibbles, unpack_nibbles
from glowplug.formats.search import SmallInteger, best_scales

# The group size that stands for one group in each row, as in GPTQ's configs.
WHOLE_ROWS = -1
GROUP_SIZES = (128, 64, 32)
DEFAULT_GROUP_SIZE = 128
SYMMETRIC_ZERO_POINT = 8
MAX_CODE = 15

# The scale of "max" spreads the codes over this many steps on each side of zero.
_HALF_RANGE = MAX_CODE / 2
# The candidates of a search, as multiples of the first. Those below one clip a group's outliers.
_SEARCH_FACTORS = (1.0, 1.0625, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7)
# The bits of a float32 that a bfloat16 lacks.
_LOW_BITS = 0xFFFF
# More columns than any weight has.
_ENDLESS_ROW = 2**31


def check_group_size(name: str, value: Any) -> int:
    """Check a group size: one of `GROUP_SIZES`, or `WHOLE_ROWS`."""
    size = check_count(name, value, minimum=WHOLE_ROWS)
    if size != WHOLE_ROWS and size not in GROUP_SIZES:
        raise ValueError(f"{name} must be 32, 64, 128, or -1 for whole rows; got {size}")
    return size


def group_size_of(k: int, num_groups: int) -> int | None:
    """Return the group size that gives `k` columns so many groups, if there is one."""
    for size in GROUP_SIZES:
        if ceil_div(k, size) == num_groups:
            return size
    return WHOLE_ROWS if num_groups == 1 else None


class Int4(Format):
    """The codec for one group size. The registry holds the one for groups of 128."""

    name = "int4"
    tile_loader = "int4"
    quantizes_activations = False

    value_dtypes = (torch.uint8,)
    weights_per_value = 2
    k_multiple = min(GROUP_SIZES)

    scale_dtype = torch.float32
    signed_scales = True

    checkpoint_value_dtypes = (torch.int32, torch.uint8)
    checkpoint_scale_dtypes = tuple(FLOAT_DTYPES.values())

    def __init__(self, group_size: int = DEFAULT_GROUP_SIZE) -> None:
        self.group_size = group_size
        self.block = (1, _ENDLESS_ROW if group_size == WHOLE_ROWS else group_size)

    def with_group_size(self, group_size: int | None) -> "Int4":
        if group_size is None:
            return self
        return _codec_for(check_group_size("group_size", group_size))

    @property
    def column_step(self) -> int:
        # Each share of a row keeps the row's one scale.
        return self.k_multiple if self.group_size == WHOLE_ROWS else self.block[1]

    def encode(self, dense: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        values, scales, _ = self.encode_groups(dense, zero_points=False, search=False)
        return values, scales

    def encode_by_search(self, dense: Tensor, global_scale: Tensor | None) -> Encoded:
        values, scales, _ = self.encode_groups(dense, zero_points=False, search=True)
        return values, scales, None

    def encode_groups(
        self, dense: Tensor, *, zero_points: bool, search: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return values, scales and zero points. Without `zero_points`, those are all 8."""
        k = dense.shape[-1]
        groups = self._as_groups(dense.float())
        low, high = groups.amin(-1).clamp_max(0), groups.amax(-1).clamp_min(0)
        if zero_points:
            # The halves are taken first, since the whole range may overflow.
            scales = _round_up_to_bfloat16(divide(high / 2 - low / 2, _HALF_RANGE))
            zeros = _steps(-low, scales).clamp_max(MAX_CODE)
        else:
            scales = _round_up_to_bfloat16(divide(torch.maximum(high, -low), _HALF_RANGE))
            zeros = torch.full_like(scales, SYMMETRIC_ZERO_POINT)

        # Rounding a weight up must not take it past what its dtype can hold.
        finite_steps = (scales.new_full((), torch.finfo(dense.dtype).max) / scales).floor()
        lowest = torch.maximum(-zeros, -finite_steps)
        highest = torch.minimum(MAX_CODE - zeros, finite_steps)
        if search:
            candidates = torch.stack([_round_up_to_bfloat16(scales * f) for f in _SEARCH_FACTORS])
            codes = SmallInteger.for_blocks(groups, lowest, highest)
            scales = best_scales(groups, candidates, candidates, codes, dense.dtype)

        steps = _steps(groups, scales[..., None]).clamp_(lowest[..., None], highest[..., None])
        unpacked = steps.add_(zeros[..., None]).flatten(-2)[..., :k].to(torch.uint8)
        return pack_nibbles(unpacked), scales, zeros.to(torch.uint8)

    def round_activations(self, x: Tensor, input_scale: Tensor | None) -> Tensor:
        return x.float()

    def decode(self, values: Tensor, scales: Tensor | None, global_scale: Tensor | None) -> Tensor:
        assert scales is not None
        return self.decode_fields({"values": values, "scales": scales})

    def decode_fields(self, fields: Mapping[str, Tensor]) -> Tensor:
        codes = unpack_nibbles(fields["values"]).float()
        zero_points = fields.get("zero_points")
        zeros = SYMMETRIC_ZERO_POINT if zero_points is None else zero_points[..., None]
        groups = self._as_groups(codes).sub_(zeros).mul_(fields["scales"][..., None])
        stored = groups.flatten(-2)[..., : codes.shape[-1]]
        if "input_order" not in fields:
            return stored.contiguous()
        columns = column_index(fields["input_order"], stored.shape)
        return stored.new_zeros(stored.shape).scatter_(-1, columns, stored)

    def _as_groups(self, rows: Tensor) -> Tensor:
        """`[..., K]` -> `[..., groups, group size]`. Zeros fill up a short last group."""
        k = rows.shape[-1]
        size = min(self.block[1], k)
        if k % size:
            rows = F.pad(rows, (0, -k % size))
        return rows.unflatten(-1, (-1, size))

    def matches_config(self, declared: DeclaredWeights) -> bool:
        is_grouped = declared.strategy in ("group", "channel")
        return declared.type == "int" and declared.num_bits == 4 and is_grouped

    def matches_tensors(self, values: Tensor, scale: Tensor) -> bool:
        if values.dtype == torch.int32:
            return True
        if scale.dtype != torch.float32 or scale.shape[:-1] != values.shape[:-1]:
            return False
        # These are a `QuantizedWeight`'s own tensors. In groups of 32, they might be MXFP4's.
        k, num_groups = self.weight_shape(values.shape)[-1], scale.shape[-1]
        return group_size_of(k, num_groups) not in (None, min(GROUP_SIZES))


@cache
def _codec_for(group_size: int) -> Int4:
    return Int4(group_size)


def column_index(order: Tensor, shape: torch.Size) -> Tensor:
    """Return `order: [..., K]` as an index that gathers or scatters the columns of `shape`."""
    return order.long()[..., None, :].expand(shape)


def _steps(weights: Tensor, scales: Tensor) -> Tensor:
    """Return the nearest number of steps of `scales`. A scale of zero is that of only zeros."""
    return (weights / scales.masked_fill(scales == 0, 1.0)).round_()


def _round_up_to_bfloat16(scales: Tensor) -> Tensor:
    """Checkpoints store scales in 16 bits. With so few digits, saving does not round them."""
    return ((scales.view(torch.int32) + _LOW_BITS) & ~_LOW_BITS).view(torch.float32)
