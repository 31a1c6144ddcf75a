"""The kernels' side of each weight format: which tile loader and activation quantizer it uses.

To run a new format on Triton:

1. Add its row to `KERNEL_FORMATS`.
2. If no tile loader fits, write one in `kernels/loaders.py`.
3. If no quantizer fits, write its kernel in `kernels/quantize.py`, its launcher in
   `activations.py` and its branch in `kernels/fused.py`.
4. Add the sections `gemm.<format>` and `moe.<format>` to the variant tables.
"""

from dataclasses import dataclass

from glowplug.backends.base import Refusal


@dataclass(frozen=True)
class KernelFormat:
    """How the kernels handle one weight format.

    Attributes:
        tile_loader: The FORMAT constexpr of `gemm` and `expert_gemm`. It chooses a branch of
            `kernels.loaders.accumulate`.
        quantizer: The name of its activation quantizer in `activations.quantizer`, which is also
            the FORMAT constexpr of the fused kernels. None if activations always stay in 16 bits.
    """

    tile_loader: str
    quantizer: str | None


KERNEL_FORMATS = {
    "bf16": KernelFormat(tile_loader="bf16", quantizer=None),
    # A tensor's one scale is stored for each row, so the kernels see no difference between these.
    "fp8_tensor": KernelFormat(tile_loader="fp8_channel", quantizer="fp8_row"),
    "fp8_channel": KernelFormat(tile_loader="fp8_channel", quantizer="fp8_row"),
    "fp8_block": KernelFormat(tile_loader="fp8_block", quantizer="fp8_block"),
    "mxfp8": KernelFormat(tile_loader="mxfp8", quantizer="mxfp8"),
    "mxfp4": KernelFormat(tile_loader="mxfp4", quantizer="mxfp4"),
    "nvfp4": KernelFormat(tile_loader="nvfp4", quantizer="nvfp4"),
}


def kernel_format(format: str) -> KernelFormat:
    """Return a format's row of `KERNEL_FORMATS`, or raise `Refusal` if it has none."""
    if format not in KERNEL_FORMATS:
        raise Refusal(f"Triton has no tile loader for {format}")
    return KERNEL_FORMATS[format]
