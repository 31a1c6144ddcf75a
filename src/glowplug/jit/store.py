"""Where Triton's binaries are kept: a cubin and Triton's metadata for each key."""

from glowplug.cache.entries import EntryStore
from glowplug.jit.toolchain import described_toolchain


class TritonStore(EntryStore):
    backend = "triton"
    prefix = "v1"
    file_pattern = r"(?!entry\.)\w{1,150}\.(cubin|json)"

    def toolchain(self, arch: int) -> dict[str, str]:
        return described_toolchain(arch)
