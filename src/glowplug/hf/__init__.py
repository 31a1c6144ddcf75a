"""Run transformers models on Glowplug.

`load` builds a model from a checkpoint, and `convert` takes one that is in memory. Both return an
ordinary transformers model whose linear layers, experts and attention are Glowplug's.
"""

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError("glowplug.hf needs transformers: pip install 'glowplug[hf]'") from error

from glowplug.hf.cache import PagedCache
from glowplug.hf.conversion import convert
from glowplug.hf.loading import load
from glowplug.hf.pages import OutOfPagesError

__all__ = ["OutOfPagesError", "PagedCache", "convert", "load"]
