"""The build job of a Triton binary."""

from dataclasses import dataclass, field

from glowplug.cache.base import BuildJob, BuildResult, Store
from glowplug.jit import compiler
from glowplug.jit.binary import Binary
from glowplug.jit.keys import code_size
from glowplug.jit.store import TritonStore
from glowplug.target import Target


@dataclass(frozen=True)
class BinaryJob(BuildJob):
    """Cards of one architecture share a binary, so jobs for them are equal."""

    store_type = TritonStore

    binary: Binary
    target: Target = field(compare=False)
    _arch: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_arch", self.target.arch)

    @property
    def name(self) -> str:
        return self.binary.name

    @property
    def arch(self) -> int:
        return self._arch

    @property
    def cost(self) -> int:
        """Compile time grows with the kernel's source and with its output tile."""
        cost = code_size(self.binary.kernel)
        rows = self.binary.constants.get("BLOCK_M")
        columns = self.binary.constants.get("BLOCK_N")
        if isinstance(rows, int) and isinstance(columns, int):
            cost += rows * columns
        return cost

    def record_name(self) -> str:
        return TritonStore.record_name(compiler.recipe_for(self.binary, self.target).key)

    def is_in_memory(self) -> bool:
        return compiler.is_built(self.binary, self.target)

    def build(self, store: Store, wait: bool) -> BuildResult:
        build = compiler.build(self.binary, self.target, store.cache_folder, wait)
        return BuildResult(
            binaries={self: self.name},
            compiled={self} if build.compiled else set(),
            seconds=build.seconds,
        )
