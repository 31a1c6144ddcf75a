"""Weight formats and their quantizers."""

from glowplug.formats.registry import FORMATS, get_format
from glowplug.formats.weight import QuantizedWeight, quantize

__all__ = ["FORMATS", "QuantizedWeight", "get_format", "quantize"]
