"""The kernels' side of each weight format: which tile loader and activation quantizer it uses.

To run a new format on Triton:

1. Name its tile loader in its codec's `tile_loader`.
2. If no tile loader fits, write one in `kernels/loaders.py`, and add it to `TILE_LOADERS`.
3. If no quantizer fits, write its kernel in `kernels/quantize.py`, its launcher in
   `activations.py` and its branch in `kernels/operands.py`.
4. Add the sections `gemm.<format>` and `moe.<format>` to the variant tables.
5. To quantize its reloads with a kernel too, give it a branch in `kernels/quantize_weight.py` and a
   tile in `weight_quantizer.py`. Until then, torch quantizes them.
"""

from dataclasses import dataclass

from glowplug.backends.base import Refusal
from glowplug.formats import get_format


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


# Each tile loader, with the quantizer of the activations that its weights are multiplied by.
TILE_LOADERS: dict[str, str | None] = {
    "bf16": None,
    "fp8_channel": "fp8_row",
    "fp8_block": "fp8_block",
    "mxfp8": "mxfp8",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
    "int4": None,
}


def kernel_format(format: str) -> KernelFormat:
    """Return how the kernels handle a format, or raise `Refusal` if they lack its tile loader."""
    tile_loader = get_format(format).tile_loader
    if tile_loader not in TILE_LOADERS:
        raise Refusal(f"Triton has no tile loader for {format}")
    return KernelFormat(tile_loader, quantizer=TILE_LOADERS[tile_loader])
