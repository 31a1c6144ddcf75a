"""One line of machine code, as `cuobjdump --dump-sass` prints it."""

import re
from dataclasses import dataclass
from functools import cached_property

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
# These may name a predicate result before their register result.
_PREDICATE_FIRST = {"LOP3", "SHFL", "ATOM", "ATOMG", "MATCH"}
# These begin with a register that they only read.
_NO_RESULT = {"BAR", "WARPSYNC", "NANOSLEEP", "RET"}


def registers(operand: str, count: int) -> frozenset[int]:
    """Return the numbers of `count` registers from `operand`, or none if it is no register."""
    first = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count) if first else ())


@dataclass(frozen=True)
class Instruction:
    """`guard` is the predicate under which it runs, such as `@!P0`, or empty."""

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
        return self.name.endswith("GMMA")

    @property
    def target(self) -> int:
        """The address that a branch or a call goes to."""
        return int(self.operands[-1], 16)

    @cached_property
    def writes(self) -> frozenset[int]:
        """The registers that it sets, by the conventions of SM90."""
        never_runs = self.guard == "@!PT"
        if never_runs or self.name in _NO_RESULT:
            return frozenset()
        after_predicate = self.name in _PREDICATE_FIRST and self.operands[0].startswith("P")
        return registers(self.operands[1 if after_predicate else 0], self._result_width())

    def _result_width(self) -> int:
        """Return how many registers the result takes."""
        flags = self.opcode.split(".")[1:]
        if self.is_wgmma:
            # As in HGMMA.64x16x16.F32: 128 threads share 64 rows of sums.
            columns = int(flags[0].split("x")[1])
            return columns // 4 if flags[1] == "F16" else columns // 2
        if self.name in ("HMMA", "IMMA", "QMMA"):
            return 2 if flags[1] == "F16" else 4
        if self.name == "LDSM":
            return int(flags[-1]) if flags[-1] in ("2", "4") else 1
        if self.name == "CS2R":
            return 1 if "32" in flags else 2
        if "128" in flags:
            return 4
        if self.name in ("DADD", "DMUL", "DFMA") or self.opcode.startswith("F2F.F64"):
            return 2
        wide_flags = {"F2I": {"S64", "U64"}, "I2F": {"F64"}}.get(self.name, {"64", "WIDE"})
        return 2 if wide_flags.intersection(flags) else 1


def parse_listing(listing: str) -> list[Instruction]:
    return [
        Instruction(int(address, 16), guard, opcode, tuple(re.split(r",\s*", operands)))
        for address, guard, opcode, operands in _LINE.findall(listing)
    ]
