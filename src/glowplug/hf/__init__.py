"""Run transformers models on Glowplug.

Give `from_pretrained` a `GlowplugConfig`, or call `load`, to build a model from a checkpoint.
`convert` takes one that is in memory. Each gives an ordinary transformers model whose linear
layers, experts and attention are Glowplug's.
"""

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError("glowplug.hf needs transformers: pip install 'glowplug[hf]'") from error

from glowplug.hf.cache import PagedCache
from glowplug.hf.conversion import convert
from glowplug.hf.loading import load
from glowplug.hf.pages import OutOfPagesError
from glowplug.hf.quantization_config import GlowplugConfig

__all__ = ["GlowplugConfig", "OutOfPagesError", "PagedCache", "convert", "load"]
