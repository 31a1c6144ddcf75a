"""Load diffusers models and pipelines with their linear layers on Glowplug.

Importing this registers the quantization method `"glowplug"` with diffusers.
"""

try:
    import accelerate  # noqa: F401
    import diffusers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"glowplug.diffusers needs {error.name}: pip install 'glowplug[diffusers]'", name=error.name
    ) from error

from glowplug.diffusers.config import GlowplugConfig
from glowplug.diffusers.registration import register

register()

__all__ = ["GlowplugConfig"]
