"""The versions of all that a kernel's measured time depends on, besides the GPU."""

from pathlib import Path

import torch

from glowplug._util.version import __version__
from glowplug.backends import vendor
from glowplug.backends.registry import registered
from glowplug.backends.triton.tables import architectures, load_table
from glowplug.cache.records import checksum
from glowplug.jit.toolchain import described_toolchain


def library_versions(arch: int) -> dict[str, str]:
    """Return the versions here for an architecture, by library. This imports Triton.

    The driver is left out, so that a machine without a GPU can build what the choices need.
    """
    versions = {
        "glowplug": __version__,
        "torch": str(torch.__version__),
        "CUDA": torch.version.cuda or "none",
        **described_toolchain(arch),
        # A tile that has won without that rival must not take the route's place later.
        "vendor route": "off" if vendor.is_turned_off() else "on",
    }
    if arch in architectures():
        # The tables decide each contest's range and default, and when activations are quantized.
        versions["variant tables"] = checksum(repr(load_table(arch)).encode())[:16]
    for backend in registered().values():
        if backend.store_type is not None:
            # No toolchain depends on the folder.
            store = backend.store_type(Path())
            for tool, version in store.versions(arch).items():
                versions[f"{store.backend}: {tool}"] = str(version)
    return versions
