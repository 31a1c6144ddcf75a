"""Under `torch.compile`, fuse what computes a `Linear`'s input with that input's quantization."""

from glowplug.fusion.backend import Fusion
from glowplug.fusion.report import FusionReport

__all__ = ["Fusion", "FusionReport"]
