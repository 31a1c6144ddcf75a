"""The format codec contract: all that the rest of Glowplug knows about a weight format.

A weight of shape `[..., N, K]` is stored as some of these tensors:

- `values`: one code per weight, or several packed into a byte.
- `scales`: one for each block of weights.
- `global_scale`: a float32 factor for each row, on top of any block scales.
- `input_scale`: a calibrated float32 scale for the layer's activations.
- `zero_points` and `input_order`: only for groups of integers. See `int4.py`.

To add a format:

1. Subclass `Format` in a file of this package.
2. Add one line to `registry.py`.
3. Write its tile loader and its table sections. `backends/triton/formats.py` says how.

Other code asks the codec for a property. It does not compare format names.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from glowplug._util.checks import FLOAT_DTYPES
from glowplug._util.integers import ceil_div

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0

# The dtypes under which checkpoints store two 4-bit codes in a byte.
PACKED_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
# The dtypes under which checkpoints store a power of two as its exponent (E8M0).
EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
# The dtypes under which checkpoints store a scale that is used as a float32.
FLOAT_SCALE_DTYPES = (*FLOAT_DTYPES.values(), torch.float8_e8m0fnu)

# Values, block scales and global scale.
Encoded = tuple[Tensor, Tensor | None, Tensor | None]


@dataclass(frozen=True)
class DeclaredWeights:
    """What a compressed-tensors config says about the weights of a group of modules.

    Attributes:
        type: "float" or "int".
        num_bits: The bits of one weight.
        strategy: What shares a scale: "tensor", "channel", "block", "group" or "tensor_group".
        group_size: The weights of a row that share a scale, for the last two strategies.
        block: The rows and columns that share a scale, as a list, for the strategy "block".
        scale_dtype: The name of the scales' dtype in lower case, or "" if none is given.
    """

    type: str
    num_bits: object
    strategy: str
    group_size: object
    block: object
    scale_dtype: str

    def is_float(self, num_bits: int) -> bool:
        return self.type == "float" and self.num_bits == num_bits


class Format(ABC):
    """The codec of one weight format. It has no state, and the registry holds one instance."""

    # The name that users pass and that specs hold, in lower case.
    name: ClassVar[str]
    # The branch of the Triton kernels that loads and decodes a tile of weights. Two formats have
    # the same tile loader only if the kernels see no difference between them.
    tile_loader: ClassVar[str]
    # False only for the format that keeps weights as they are.
    quantized: ClassVar[bool] = True
    # False if activations stay in 16 bits, whatever is asked for.
    quantizes_activations: ClassVar[bool] = True

    # Values

    # The dtypes that `values` may have. A quantized format has exactly one.
    value_dtypes: ClassVar[tuple[torch.dtype, ...]]
    # How many weights are packed into one element of `values`, along K.
    weights_per_value: ClassVar[int] = 1
    # K must be a multiple of this.
    k_multiple: ClassVar[int] = 1

    # Scales

    # The dtype of `scales`, or None if the format has no block scales.
    scale_dtype: ClassVar[torch.dtype | None] = None
    # The weights that share a block scale, as (rows, columns).
    block: tuple[int, int] = (1, 1)
    # Set only where each weight chooses how many columns share a scale: see `with_group_size`.
    # Such a weight may also have zero points and an order of its inputs.
    group_size: int | None = None
    # Block scales may be negative.
    signed_scales: ClassVar[bool] = False
    # Block scales are powers of two, stored as their exponent plus 127.
    exponent_scales: ClassVar[bool] = False
    # The format has a `global_scale`, and may have an `input_scale`.
    has_global_scale: ClassVar[bool] = False
    # The global scale is the same for all rows of a matrix, unless several matrices were joined.
    shares_global_scale: ClassVar[bool] = False
    # The largest magnitude that the format can hold under a scale of one.
    largest: ClassVar[float] = 1.0
    # `activations="auto"` quantizes activations only if the checkpoint has an input scale.
    needs_calibration: ClassVar[bool] = False

    # Checkpoints

    # The dtypes under which checkpoints store the values. They are viewed, never converted.
    checkpoint_value_dtypes: ClassVar[tuple[torch.dtype, ...]]
    # The dtypes under which checkpoints store the block scales.
    checkpoint_scale_dtypes: ClassVar[tuple[torch.dtype, ...]] = ()
    # Exporters give each of q, k and v, or of gate and up, a global scale of its own.
    exported_with_mixed_scales: ClassVar[bool] = False
    # ModelOpt's `quant_algo` for this format: with quantized activations, and with 16-bit ones.
    modelopt_algorithm: ClassVar[str | None] = None
    modelopt_weight_only_algorithm: ClassVar[str | None] = None

    def with_group_size(self, group_size: int | None) -> "Format":
        """Return this format's codec for a group size. None stands for the default."""
        if group_size is not None:
            raise ValueError(f"group_size does not apply to {self.name}")
        return self

    # Quantizing and dequantizing

    @abstractmethod
    def encode(self, dense: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Quantize `dense: [..., N, K]`, and return its values and block scales.

        `global_scale` broadcasts to `[..., N]`. It is None if the format has none.
        """

    def encode_by_search(self, dense: Tensor, global_scale: Tensor | None) -> Encoded:
        """Quantize as `encode` does, but give each block the best of a few scales: see `search.py`.

        A global scale that rows share is returned as it is, since other chunks, the other parts of
        a fused layer and later reloads of single parts rely on it. So a format with no other scale
        has nothing to choose, and does not override this.
        """
        return *self.encode(dense, global_scale), global_scale

    @abstractmethod
    def decode(self, values: Tensor, scales: Tensor | None, global_scale: Tensor | None) -> Tensor:
        """Dequantize to float32 `[..., N, K]`."""

    def decode_fields(self, fields: Mapping[str, Tensor]) -> Tensor:
        """Dequantize the tensors of a `QuantizedWeight`, given by the names of its fields."""
        return self.decode(fields["values"], fields.get("scales"), fields.get("global_scale"))

    def global_scale(self, amax: Tensor) -> Tensor | None:
        """Return the global scale for values whose largest magnitude is `amax`."""
        if not self.has_global_scale:
            return None
        return positive(divide(amax.float(), self.largest))

    def encode_activations(self, x: Tensor, input_scale: Tensor | None) -> Encoded:
        """Quantize `x: [rows, K]`. Without a calibrated `input_scale`, each row gets its own."""
        global_scale = input_scale
        if global_scale is None:
            global_scale = self.global_scale(x.abs().amax(-1))
        values, scales = self.encode(x, global_scale)
        return values, scales, global_scale

    def round_activations(self, x: Tensor, input_scale: Tensor | None) -> Tensor:
        """Quantize `x: [rows, K]` and dequantize it again, to float32."""
        return self.decode(*self.encode_activations(x, input_scale))

    # Shapes

    @property
    def column_step(self) -> int:
        """A weight can be cut along K at the multiples of this."""
        return self.block[1]

    def check_k(self, k: int) -> None:
        """Raise `ValueError` unless a weight may have `k` columns."""
        if k % self.k_multiple:
            raise ValueError(f"{self.name} needs K to be a multiple of {self.k_multiple}, got {k}")

    def values_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of `values` for a weight of `shape`."""
        return (*shape[:-1], shape[-1] // self.weights_per_value)

    def weight_shape(self, values_shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of the weight that `values` of this shape hold."""
        return (*values_shape[:-1], values_shape[-1] * self.weights_per_value)

    def scales_shape(self, shape: Sequence[int], *, row_scales: bool = False) -> tuple[int, ...]:
        """Return the shape of `scales` for a weight of `shape`.

        With `row_scales`, every row has scales of its own, even if a block spans several rows.
        """
        *experts, n, k = shape
        block_rows, block_columns = self.block
        rows = n if row_scales else ceil_div(n, block_rows)
        return (*experts, rows, ceil_div(k, block_columns))

    # Checkpoints

    def matches_config(self, declared: DeclaredWeights) -> bool:
        """Whether a compressed-tensors config that says this means this format."""
        return False

    def matches_tensors(self, values: Tensor, scale: Tensor) -> bool:
        """Whether a checkpoint's values and scale look like this format, by dtype and shape.

        This is asked where no config names the format. Of several formats that match, the last
        in the registry is taken. The reader checks the tensors in full afterwards.
        """
        return False

    def can_hold(self, other: "Format") -> bool:
        """Whether a weight in `other` is also a valid weight in this format, as it stands."""
        return other.name == self.name


def divide(values: Tensor, number: float) -> Tensor:
    """Return `values / number`, rounded as the kernels round it.

    Given a Python number on CUDA, torch would multiply by its reciprocal instead.
    """
    return values / values.new_full((), number)


def positive(scale: Tensor) -> Tensor:
    """Raise a scale of zero to the least normal float32, so that it can be divided by."""
    return scale.clamp_min(torch.finfo(torch.float32).tiny)
