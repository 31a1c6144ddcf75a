"""A fused decoder block, for engines that build their own models. It needs no transformers."""

from glowplug.decoder.block import DecoderBlock
from glowplug.ops.block import Batch, BlockFeatures, Residual, Rotation

__all__ = ["Batch", "BlockFeatures", "DecoderBlock", "Residual", "Rotation"]
