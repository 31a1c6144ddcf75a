"""Weight formats and their quantizers."""

from glowplug.formats.quantizer import quantize
from glowplug.formats.registry import FORMATS, get_format
from glowplug.formats.weight import QuantizedWeight

__all__ = ["FORMATS", "QuantizedWeight", "get_format", "quantize"]
