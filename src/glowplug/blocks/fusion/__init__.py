"""Under `torch.compile`, fuse what computes a `Linear`'s input with that input's quantization."""

from glowplug.blocks.fusion.backend import Fusion
from glowplug.blocks.fusion.report import FusionReport

__all__ = ["Fusion", "FusionReport"]
