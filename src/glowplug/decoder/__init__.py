"""A fused decoder block, for engines that build their own models. It needs no transformers."""

from glowplug.decoder.block import DecoderBlock
from glowplug.decoder.dependent_launch import LaunchChoice, check_dependent_launch
from glowplug.jit.dependent import dependent_launches
from glowplug.ops.block import Batch, BlockFeatures, Residual, Rotation

__all__ = [
    "Batch",
    "BlockFeatures",
    "DecoderBlock",
    "LaunchChoice",
    "Residual",
    "Rotation",
    "check_dependent_launch",
    "dependent_launches",
]
