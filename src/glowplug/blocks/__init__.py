"""Tools for models that repeat a block: regional compile, offload, micro-batching and fusion."""

from glowplug.blocks.chunking import chunk_mbs_forward, chunk_modules
from glowplug.blocks.discovery import (
    get_blocks_attr_names,
    get_blocks_from_dit,
    set_blocks_attr_names,
)
from glowplug.blocks.offload import offload_blocks, restore_blocks
from glowplug.blocks.regional import regionally_compile
from glowplug.fusion import Fusion, FusionReport

__all__ = [
    "Fusion",
    "FusionReport",
    "chunk_mbs_forward",
    "chunk_modules",
    "get_blocks_attr_names",
    "get_blocks_from_dit",
    "offload_blocks",
    "regionally_compile",
    "restore_blocks",
    "set_blocks_attr_names",
]
