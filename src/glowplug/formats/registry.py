"""The formats that exist."""

from glowplug._util.checks import check_choice
from glowplug.formats.base import Format
from glowplug.formats.fp4 import Nvfp4
from glowplug.formats.fp8 import Fp8Block, Fp8Channel, Fp8Tensor
from glowplug.formats.mx import Mxfp4, Mxfp8

_KINDS = Format, Fp8Tensor, Fp8Channel, Fp8Block, Mxfp8, Mxfp4, Nvfp4
FORMATS: dict[str, Format] = {kind.name: kind() for kind in _KINDS}


def get_format(name: str) -> Format:
    """Look a format up, in any letter case."""
    return FORMATS[check_choice("format", name.lower() if isinstance(name, str) else name, FORMATS)]
