"""Which binaries have run, and which of their instructions."""

from collections import defaultdict
from dataclasses import astuple, dataclass

import numpy as np


@dataclass
class BinaryCoverage:
    """`reached` has a byte for each PTX instruction, which is 1 if any thread has run it."""

    arch: int
    name: str
    reached: bytes

    @property
    def kernel(self) -> str:
        return self.name.partition("[")[0]

    @property
    def share(self) -> float:
        return self.reached.count(1) / len(self.reached)


class Coverage:
    def __init__(self) -> None:
        # By the key of the binary's recipe.
        self.binaries: dict[str, BinaryCoverage] = {}

    def add(self, key: str, arch: int, name: str, reached: bytes) -> None:
        if key in self.binaries:
            before = np.frombuffer(self.binaries[key].reached, np.uint8)
            reached = (before | np.frombuffer(reached, np.uint8)).tobytes()
        self.binaries[key] = BinaryCoverage(arch, name, reached)

    def export(self) -> list[tuple]:
        """Return the arguments with which `add` copies this record into another process's."""
        return [(key, *astuple(binary)) for key, binary in self.binaries.items()]

    def summary(self, name_lowest: bool = False) -> list[str]:
        """Return the lines of a table, with a row for each kernel on each target."""
        by_arch = defaultdict(list)
        for binary in self.binaries.values():
            by_arch[binary.arch].append(binary)
        lines = [f"{'':26}{'binaries':>9}{'PTX instructions':>18}{'ran':>8}{'lowest binary':>15}"]
        for arch, binaries in sorted(by_arch.items()):
            lines.append(_row(f"sm{arch}", binaries))
            for kernel in sorted({binary.kernel for binary in binaries}):
                builds = [binary for binary in binaries if binary.kernel == kernel]
                lines.append(_row(f"  {kernel}", builds))
                if name_lowest:
                    lines.append(f"      {min(builds, key=lambda binary: binary.share).name}")
        lines.append(_row("all targets", list(self.binaries.values())))
        return lines


def _row(title: str, binaries: list[BinaryCoverage]) -> str:
    total = sum(len(binary.reached) for binary in binaries)
    reached = sum(binary.reached.count(1) for binary in binaries)
    lowest = min(binary.share for binary in binaries)
    return f"{title:26}{len(binaries):9}{total:18,}{reached / total:8.1%}{lowest:15.1%}"


# What this process has run.
COVERAGE = Coverage()
