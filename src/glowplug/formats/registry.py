"""The formats that exist."""

from glowplug.checks import check_choice
from glowplug.formats.base import Format
from glowplug.formats.fp4 import Nvfp4
from glowplug.formats.fp8 import Fp8Block

FORMATS: dict[str, Format] = {form.name: form for form in (Format(), Fp8Block(), Nvfp4())}


def get_format(name: str) -> Format:
    return FORMATS[check_choice("format", name, FORMATS)]
