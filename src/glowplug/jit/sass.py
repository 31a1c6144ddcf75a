"""Read registers, spills and the main loops from a cubin's machine code. Needs no GPU."""

import re
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

from glowplug.jit.hazards import GRID_WAIT, grid_wait_hazards, wgmma_hazards
from glowplug.jit.instructions import Instruction, parse_listing

# Where a cubin names its architecture: the second byte of the ELF header's flags.
_ELF_ARCH_OFFSET = 49
# The flags of a load that give its bytes per thread.
_LOAD_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}
_DEFAULT_LOAD_BYTES = 4
# The operands of a wait for every `wgmma` in flight.
_WAIT_FOR_ALL = ("gsb0", "0x0")


@dataclass(frozen=True)
class MachineCode:
    """What a kernel's machine code shows about its speed and its safety.

    registers: per thread.
    spill_bytes: the local memory per thread, for values that did not fit in registers.
    opcodes: those of the whole kernel, in order.
    loops: the opcodes of each loop that holds a matrix product.
    drains: the number of places in those loops that wait for every `wgmma` in flight.
    hazards: a line on each write to an operand of a `wgmma` in flight, which may spoil its result.
    before_grid_wait: a line on each access or exit that can precede the wait of dependent launch.
    """

    registers: int
    spill_bytes: int
    opcodes: tuple[str, ...]
    loops: tuple[tuple[str, ...], ...]
    drains: int
    hazards: tuple[str, ...]
    before_grid_wait: tuple[str, ...]

    @property
    def has_grid_wait(self) -> bool:
        """Whether it waits for the kernel ahead of it, as a dependent launch requires."""
        return GRID_WAIT in self.opcodes

    @property
    def main_loop(self) -> tuple[str, ...]:
        """The longest loop."""
        return max(self.loops, key=len, default=())

    @property
    def steady_loop(self) -> tuple[str, ...]:
        """The shortest loop: in prefill attention, the one for the many tiles that need no mask."""
        return min(self.loops, key=len, default=())

    @property
    def mma(self) -> tuple[str, ...]:
        """The distinct matrix instructions."""
        return tuple(sorted({opcode for opcode in self.opcodes if _is_mma(opcode)}))

    @property
    def loop_spills(self) -> int:
        """The number of loads from and stores to local memory inside the loops."""
        count = 0
        for loop in self.loops:
            count += len([opcode for opcode in loop if opcode.startswith(("LDL", "STL"))])
        return count

    @property
    def pipelined(self) -> bool:
        """Whether the main loop never waits on a load into registers."""
        return all(_name(opcode) != "LDG" for opcode in self.main_loop)

    @property
    def load_bytes(self) -> dict[int, int]:
        """The number of global loads, by their bytes per thread."""
        return _load_widths(self.opcodes)

    @property
    def loop_load_bytes(self) -> dict[int, int]:
        """As `load_bytes`, for the main loop alone."""
        return _load_widths(self.main_loop)


def disassemble(cubin: bytes) -> MachineCode:
    listing = _listing(cubin)
    usage = re.search(r"REG:(?P<registers>\d+) STACK:(?P<stack_bytes>\d+)", listing)
    if usage is None:
        raise RuntimeError("cuobjdump reported no resource usage")
    code = parse_listing(listing)
    loops = list(_matrix_loops(code))
    drains = [each for loop in loops for each in loop if each.operands == _WAIT_FOR_ALL]
    return MachineCode(
        registers=int(usage["registers"]),
        spill_bytes=int(usage["stack_bytes"]),
        opcodes=_opcodes(code),
        loops=tuple(_opcodes(loop) for loop in loops),
        drains=len(drains),
        hazards=tuple(wgmma_hazards(code)),
        before_grid_wait=tuple(grid_wait_hazards(code)),
    )


def _listing(cubin: bytes) -> str:
    """Return cuobjdump's text for a cubin."""
    from triton import knobs

    # Triton 3.6's disassembler does not know SM121, whose instructions are those of SM120.
    image = bytearray(cubin)
    if image[_ELF_ARCH_OFFSET] == 121:
        image[_ELF_ARCH_OFFSET] = 120
    cuobjdump = Path(knobs.nvidia.cuobjdump.path)
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(image)
        file.flush()
        result = subprocess.run(
            [cuobjdump, "--dump-resource-usage", "--dump-sass", file.name],
            # cuobjdump looks for nvdisasm on PATH, and Triton ships both in one folder.
            env={"PATH": str(cuobjdump.parent)},
            capture_output=True,
            text=True,
        )
    if result.returncode != 0:
        raise RuntimeError(f"cuobjdump failed: {result.stderr.strip()}")
    return result.stdout


def _matrix_loops(code: Sequence[Instruction]) -> Iterator[list[Instruction]]:
    """Yield the body of each loop that holds a matrix product. A loop ends in a backward branch."""
    # Slow paths sit after the last exit and jump back into the code without being loops.
    last_exit = max(each.address for each in code if each.opcode == "EXIT")
    for branch in code:
        if branch.name == "BRA" and branch.target < branch.address < last_exit:
            body = [each for each in code if branch.target <= each.address <= branch.address]
            if any(_is_mma(each.opcode) for each in body):
                yield body


def _opcodes(code: Iterable[Instruction]) -> tuple[str, ...]:
    return tuple(instruction.opcode for instruction in code)


def _name(opcode: str) -> str:
    """Return an opcode without its flags."""
    return opcode.partition(".")[0]


def _is_mma(opcode: str) -> bool:
    # Flags do not count: HFMA2.MMA is ordinary arithmetic.
    return _name(opcode).endswith("MMA")


def _load_widths(opcodes: Iterable[str]) -> dict[int, int]:
    # LDG loads into registers, and LDGSTS into shared memory.
    loads = [opcode for opcode in opcodes if _name(opcode) in ("LDG", "LDGSTS")]
    counts = Counter(_bytes_per_thread(opcode) for opcode in loads)
    return dict(sorted(counts.items()))


def _bytes_per_thread(load_opcode: str) -> int:
    for flag in load_opcode.split("."):
        if flag in _LOAD_BYTES:
            return _LOAD_BYTES[flag]
    return _DEFAULT_LOAD_BYTES
