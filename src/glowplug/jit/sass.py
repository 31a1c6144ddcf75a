"""Read registers, spills and the main loops from a cubin's machine code. Needs no GPU."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

from glowplug.jit.hazards import wgmma_hazards
from glowplug.jit.instructions import parse_listing

# The second byte of the ELF header's flags.
_ELF_ARCH_AT = 49


def _is_mma(opcode: str) -> bool:
    # Only the first part counts: HFMA2.MMA is ordinary arithmetic.
    return opcode.partition(".")[0].endswith("MMA")


@dataclass(frozen=True)
class MachineCode:
    """`opcodes` covers the whole kernel; `loops` has those of each loop with a matrix product.

    `drains` counts the places in those loops that wait for every `wgmma` in flight.
    `hazards` describes each write to an operand of a `wgmma` in flight, which may spoil its result.
    """

    registers: int
    spill_bytes: int
    opcodes: tuple[str, ...]
    loops: tuple[tuple[str, ...], ...]
    drains: int
    hazards: tuple[str, ...]

    @property
    def main_loop(self) -> tuple[str, ...]:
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
        """Local-memory accesses inside matrix loops."""
        return sum(opcode.startswith(("LDL", "STL")) for loop in self.loops for opcode in loop)

    @property
    def pipelined(self) -> bool:
        """Whether the main loop never waits on a load into registers."""
        return not any(opcode.partition(".")[0] == "LDG" for opcode in self.main_loop)

    @property
    def load_bytes(self) -> dict[int, int]:
        """Global loads: bytes per thread -> how many instructions."""
        return _load_widths(self.opcodes)

    @property
    def loop_load_bytes(self) -> dict[int, int]:
        return _load_widths(self.main_loop)


def _load_widths(opcodes: tuple[str, ...]) -> dict[int, int]:
    sizes = {"128": 16, "256": 32, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}
    widths = [
        next((sizes[part] for part in opcode.split(".") if part in sizes), 4)
        for opcode in opcodes
        if opcode.partition(".")[0] in ("LDG", "LDGSTS")
    ]
    return {width: widths.count(width) for width in sorted(set(widths))}


def _listing(cubin: bytes) -> str:
    from triton import knobs

    # Triton 3.6's disassembler does not know SM121, whose instructions are those of SM120.
    if cubin[_ELF_ARCH_AT] == 121:
        cubin = cubin[:_ELF_ARCH_AT] + bytes([120]) + cubin[_ELF_ARCH_AT + 1 :]
    tool = Path(knobs.nvidia.cuobjdump.path)
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        # cuobjdump looks for nvdisasm on PATH, and Triton ships both in one folder.
        result = subprocess.run(
            [tool, "--dump-resource-usage", "--dump-sass", file.name],
            env={"PATH": str(tool.parent)},
            capture_output=True,
            text=True,
        )
    if result.returncode:
        raise RuntimeError(f"cuobjdump failed: {result.stderr.strip()}")
    return result.stdout


def disassemble(cubin: bytes) -> MachineCode:
    listing = _listing(cubin)
    usage = re.search(r"REG:(\d+) STACK:(\d+)", listing)
    if usage is None:
        raise RuntimeError("cuobjdump reported no resource usage")
    code = parse_listing(listing)
    last_exit = max(each.address for each in code if each.opcode == "EXIT")
    loops, drains = [], 0
    for jump in code:
        # Slow paths sit after the last exit and jump back into the code without being loops.
        if jump.name == "BRA" and jump.target < jump.address < last_exit:
            body = [each for each in code if jump.target <= each.address <= jump.address]
            if any(_is_mma(each.opcode) for each in body):
                loops.append(tuple(each.opcode for each in body))
                drains += sum(each.operands == ("gsb0", "0x0") for each in body)
    opcodes, hazards = tuple(each.opcode for each in code), tuple(wgmma_hazards(code))
    return MachineCode(int(usage[1]), int(usage[2]), opcodes, tuple(loops), drains, hazards)
