"""Where Triton's binaries are kept: a cubin and Triton's metadata for each key."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Self

from glowplug.cache.entries import EntryStore
from glowplug.jit.toolchain import described_toolchain


class TritonStore(EntryStore):
    backend = "triton"
    prefix = "v1"
    file_pattern = r"(?!entry\.)\w{1,150}\.(cubin|json)"

    def toolchain(self, arch: int) -> dict[str, str]:
        return described_toolchain(arch)

    @contextmanager
    def opened(self, for_sharing: bool) -> Iterator[Self]:
        """A Triton binary is used from memory, so only sharing needs a folder that is writable."""
        with super().opened(for_sharing) if for_sharing else nullcontext(self) as store:
            yield store
