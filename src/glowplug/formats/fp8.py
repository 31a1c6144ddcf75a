"""FP8 with float32 scales: one per 128 x 128 block, per row or per matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from glowplug.formats.base import FP8, FP8_MAX, Encoded, Format, ceil_div, divide, positive

BLOCK = 128


def _encode(dense: Tensor, block_rows: int) -> tuple[Tensor, Tensor]:
    *lead, n, k = dense.shape
    padded = F.pad(dense.float(), (0, -k % BLOCK, 0, -n % block_rows))
    blocks = padded.reshape(*lead, ceil_div(n, block_rows), block_rows, ceil_div(k, BLOCK), BLOCK)
    scales = positive(divide(blocks.abs().amax(dim=(-3, -1), keepdim=True), FP8_MAX))
    values = (blocks / scales).clamp(-FP8_MAX, FP8_MAX).reshape(padded.shape)
    return values[..., :n, :k].to(FP8).contiguous(), scales[..., 0, :, 0].contiguous()


class Fp8Block(Format):
    name = "fp8_block"
    quantized = True
    value_dtypes = (FP8,)
    scale_dtype = torch.float32
    block = (BLOCK, BLOCK)

    def encode(self, dense: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        return _encode(dense, BLOCK)

    def decode(self, values: Tensor, scales: Tensor | None, global_scale: Tensor | None) -> Tensor:
        assert scales is not None
        n, k = values.shape[-2:]
        if scales.shape[-2] != n:
            scales = scales.repeat_interleave(BLOCK, -2)[..., :n, :]
        return values.float() * scales.repeat_interleave(BLOCK, -1)[..., :k]

    def encode_activations(self, x: Tensor, input_scale: Tensor | None) -> Encoded:
        return *_encode(x, 1), None


class Fp8Channel(Format):
    name = "fp8_channel"
    quantized = True
    value_dtypes = (FP8,)
    has_global_scale = True
    largest = FP8_MAX

    def encode(self, dense: Tensor, global_scale: Tensor | None) -> tuple[Tensor, None]:
        assert global_scale is not None
        values = dense.float() / positive(global_scale[..., None])
        return values.clamp(-FP8_MAX, FP8_MAX).to(FP8), None

    def decode(self, values: Tensor, scales: Tensor | None, global_scale: Tensor | None) -> Tensor:
        assert global_scale is not None
        return values.float() * global_scale[..., None]


class Fp8Tensor(Fp8Channel):
    name = "fp8_tensor"
    shares_global_scale = True
