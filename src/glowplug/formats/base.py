"""What a format must define, and the unquantized one."""

from typing import ClassVar

import torch
from torch import Tensor

from glowplug._util.checks import FLOAT_DTYPES

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0

# Values, block scales and global scale.
Encoded = tuple[Tensor, Tensor | None, Tensor | None]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def divide(values: Tensor, number: float) -> Tensor:
    """On CUDA, torch would multiply by a number's reciprocal, and round unlike the kernels."""
    return values / values.new_full((), number)


def positive(scale: Tensor) -> Tensor:
    return scale.clamp_min(torch.finfo(torch.float32).tiny)


class Format:
    """The arithmetic of one format. As it stands, this is `bf16`: values kept as they are."""

    name: ClassVar[str] = "bf16"
    quantized: ClassVar[bool] = False
    value_dtypes: ClassVar[tuple[torch.dtype, ...]] = tuple(FLOAT_DTYPES.values())
    weights_per_value: ClassVar[int] = 1
    k_multiple: ClassVar[int] = 1
    scale_dtype: ClassVar[torch.dtype | None] = None
    # Weights that share a scale, as (rows, columns).
    block: ClassVar[tuple[int, int]] = (1, 1)
    # Block scales are powers of two, stored as their exponent plus 127.
    exponent_scales: ClassVar[bool] = False
    # The format has a float32 scale per row of weights, and may have one for activations.
    has_global_scale: ClassVar[bool] = False
    # That scale is the same for all rows of a matrix, unless parts were joined.
    shares_global_scale: ClassVar[bool] = False
    # The magnitude that a global scale maps the largest value to.
    largest: ClassVar[float] = 1.0
    # `activations="auto"` quantizes only if the checkpoint has an input scale.
    needs_calibration: ClassVar[bool] = False

    def check_k(self, k: int) -> None:
        if k % self.k_multiple:
            raise ValueError(f"{self.name} needs K to be a multiple of {self.k_multiple}, got {k}")

    def global_scale(self, amax: Tensor) -> Tensor | None:
        """Return the global scale for values whose largest magnitude is `amax`."""
        if not self.has_global_scale:
            return None
        return positive(divide(amax.float(), self.largest))

    def encode(self, dense: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the values and block scales of `dense: [..., N, K]`."""
        return dense.clone(), None

    def decode(self, values: Tensor, scales: Tensor | None, global_scale: Tensor | None) -> Tensor:
        """Return float32 `[..., N, K]`."""
        return values.to(torch.float32, copy=True)

    def encode_activations(self, x: Tensor, input_scale: Tensor | None) -> Encoded:
        """Quantize `x: [rows, K]`, each row apart from the others."""
        scale = self.global_scale(x.abs().amax(-1)) if input_scale is None else input_scale
        return *self.encode(x, scale), scale

    def round_activations(self, x: Tensor, input_scale: Tensor | None) -> Tensor:
        """Return float32 `x: [rows, K]` as the format's activation quantizer leaves it."""
        return self.decode(*self.encode_activations(x, input_scale))
