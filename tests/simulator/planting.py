"""Plant a fault in a kernel's PTX."""

import re
from dataclasses import dataclass

from glowplug.jit.binary import Binary


@dataclass(frozen=True)
class Fault:
    """An `edit` for `SimulatedRuntime`, which replaces a pattern in each binary of one kernel.

    count: how many matches to replace, from the first on. 0 replaces them all.
    """

    kernel: str
    pattern: str
    replacement: str
    count: int = 0

    def __call__(self, binary: Binary, ptx: str) -> str:
        if binary.kernel.name != self.kernel:
            return ptx
        edited = re.sub(self.pattern, self.replacement, ptx, count=self.count)
        assert edited != ptx, f"replacing {self.pattern} changes nothing in {binary}"
        return edited


# Registers 1 and 2 of an `mma.sync`'s left operand change places, as if its layout were transposed.
SWAPPED_MMA_OPERANDS = Fault(
    "gemm", r"(mma\.sync\S+\s+\{[^}]*\},\s*\{\s*%\w+), (%\w+), (%\w+)", r"\1, \3, \2"
)
