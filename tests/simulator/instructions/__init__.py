"""What each opcode does, written from the PTX ISA. Importing a module registers its opcodes."""

from tests.simulator.instructions import (
    arithmetic,
    dependent,
    integers,
    mma,
    transfers,
    warps,
    wgmma,
)
from tests.simulator.instructions.registry import Opcode, decode

__all__ = [
    "Opcode",
    "arithmetic",
    "decode",
    "dependent",
    "integers",
    "mma",
    "transfers",
    "warps",
    "wgmma",
]
