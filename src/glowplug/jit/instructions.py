"""One line of machine code (SASS), as `cuobjdump --dump-sass` prints it."""

import re
from dataclasses import dataclass
from functools import cached_property

WARP_SIZE = 32

_LINE = re.compile(
    r"""
    /\*([0-9a-f]{4,})\*/ \s+    # the address
    (?:(@!?\w+) \s+)?           # the guard
    ([A-Z][\w.]*) \s*           # the opcode
    ([^&?;\n]*?) \s*            # the operands
    (?:[&?][^;\n]*)? ;          # scheduling hints that some releases add, such as &req={1} ?trans5
    """,
    re.VERBOSE,
)
_REGISTER = re.compile(r"R(\d+)(\.reuse)?")
# PT is the predicate that is always true.
_NEVER = "@!PT"
# These may name a predicate result before their register result.
_PREDICATE_FIRST = {"LOP3", "SHFL", "ATOM", "ATOMG", "MATCH"}
# These begin with a register that they only read.
_NO_RESULT = {"BAR", "WARPSYNC", "NANOSLEEP", "RET"}
_WARP_MMA = {"HMMA", "IMMA", "QMMA"}
_FLOAT64_ARITHMETIC = {"DADD", "DMUL", "DFMA"}


def registers(operand: str, count: int) -> frozenset[int]:
    """Return the numbers of `count` registers from `operand`, or none if it is no register."""
    match = _REGISTER.fullmatch(operand)
    if match is None:
        return frozenset()
    first = int(match[1])
    return frozenset(range(first, first + count))


@dataclass(frozen=True)
class Instruction:
    """An instruction, such as `@!P0 LDG.E.128 R4, desc[UR4][R2.64]`.

    guard: the predicate under which it runs, here `@!P0`. It is empty if there is none.
    opcode: its name and its flags, here `LDG.E.128`.
    """

    address: int
    guard: str
    opcode: str
    operands: tuple[str, ...]

    def __str__(self) -> str:
        text = f"{self.guard} {self.opcode} {', '.join(self.operands)}".strip()
        return f"`{text}` at {self.address:#x}"

    @cached_property
    def name(self) -> str:
        """The opcode without its flags."""
        return self.opcode.partition(".")[0]

    @property
    def is_wgmma(self) -> bool:
        """Whether it is one of Hopper's asynchronous matrix products, such as HGMMA or QGMMA."""
        return self.name.endswith("GMMA")

    @property
    def never_runs(self) -> bool:
        return self.guard == _NEVER

    @property
    def target(self) -> int:
        """The address that a branch or a call goes to."""
        return int(self.operands[-1], 16)

    @cached_property
    def writes(self) -> frozenset[int]:
        """The registers that it sets, by the conventions of SM90."""
        if self.never_runs or self.name in _NO_RESULT:
            return frozenset()
        result = self.operands[0]
        if self.name in _PREDICATE_FIRST and result.startswith("P"):
            result = self.operands[1]
        return registers(result, self._result_width())

    def _result_width(self) -> int:
        """Return how many 32-bit registers the result takes."""
        flags = self.opcode.split(".")[1:]
        if self.is_wgmma:
            # As in HGMMA.64x16x16.F32. 128 threads share 64 rows, so each holds half a row of sums.
            shape, sum_type = flags[:2]
            sums_per_thread = int(shape.split("x")[1]) // 2
            return sums_per_thread // 2 if sum_type == "F16" else sums_per_thread
        if self.name in _WARP_MMA:
            # As in HMMA.16816.F32. Each thread holds 4 sums.
            sum_type = flags[1]
            return 2 if sum_type == "F16" else 4
        if self.name == "LDSM":
            # The last flag counts the matrices to load, unless there is one. Each fills a register.
            return int(flags[-1]) if flags[-1] in ("2", "4") else 1
        if "128" in flags:
            return 4
        return 2 if self._has_64_bit_result(flags) else 1

    def _has_64_bit_result(self, flags: list[str]) -> bool:
        if self.name == "CS2R":
            return "32" not in flags
        if self.name in _FLOAT64_ARITHMETIC or self.opcode.startswith("F2F.F64"):
            return True
        # A conversion's flags give the type of its source too.
        if self.name == "F2I":
            return "S64" in flags or "U64" in flags
        if self.name == "I2F":
            return "F64" in flags
        return "64" in flags or "WIDE" in flags


def parse_listing(listing: str) -> list[Instruction]:
    """Return the instructions in cuobjdump's output. Other lines are ignored."""
    return [
        Instruction(int(address, 16), guard, opcode, tuple(re.split(r",\s*", operands)))
        for address, guard, opcode, operands in _LINE.findall(listing)
    ]
