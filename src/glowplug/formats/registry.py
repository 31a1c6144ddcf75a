"""The formats that exist."""

from glowplug._util.checks import check_choice
from glowplug.formats.base import Format
from glowplug.formats.fp4 import Nvfp4
from glowplug.formats.fp8 import Fp8Block, Fp8Channel, Fp8Tensor
from glowplug.formats.int4 import Int4
from glowplug.formats.mx import Mxfp4, Mxfp8
from glowplug.formats.unquantized import Unquantized

# From the coarsest scales to the finest. `Format.matches_tensors` relies on this order.
_CODECS = (
    Unquantized(),
    Fp8Tensor(),
    Fp8Channel(),
    Fp8Block(),
    Mxfp8(),
    Mxfp4(),
    Nvfp4(),
    Int4(),
)

FORMATS: dict[str, Format] = {codec.name: codec for codec in _CODECS}


def get_format(name: str) -> Format:
    """Return the codec of a format, in any letter case. An unknown name raises `ValueError`."""
    if isinstance(name, str):
        name = name.lower()
    return FORMATS[check_choice("format", name, FORMATS)]
