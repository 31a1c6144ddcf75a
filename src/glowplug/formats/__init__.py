"""Weight formats: `QuantizedWeight`, `quantize`, and one codec per format.

`base.py` defines what a codec is, and how to add one.
"""

from glowplug.formats import producers as producers
from glowplug.formats.base import Format
from glowplug.formats.quantizer import quantize
from glowplug.formats.registry import FORMATS, get_format
from glowplug.formats.weight import QuantizedWeight

__all__ = ["FORMATS", "Format", "QuantizedWeight", "get_format", "quantize"]
