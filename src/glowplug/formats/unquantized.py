"""The format `bf16`, which keeps weights as they are."""

import torch
from torch import Tensor

from glowplug._util.checks import FLOAT_DTYPES
from glowplug.formats.base import Format


class Unquantized(Format):
    """In spite of its name, the values may also be float16 or float32."""

    name = "bf16"
    tile_loader = "bf16"
    quantized = False
    value_dtypes = tuple(FLOAT_DTYPES.values())
    checkpoint_value_dtypes = value_dtypes
    modelopt_algorithm = "NONE"

    def encode(self, dense: Tensor, global_scale: Tensor | None) -> tuple[Tensor, None]:
        return dense.clone(), None

    def decode(self, values: Tensor, scales: Tensor | None, global_scale: Tensor | None) -> Tensor:
        return values.to(torch.float32, copy=True)
