"""Keeps `read_quantization` importable from here. It lives in `glowplug.checkpoints.producers`.

The import is lazy because `checkpoints` imports `formats`.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from glowplug.checkpoints.producers import read_quantization

__all__ = ["read_quantization"]


def __getattr__(name: str) -> Any:
    if name == "read_quantization":
        from glowplug.checkpoints.producers import read_quantization

        return read_quantization
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
