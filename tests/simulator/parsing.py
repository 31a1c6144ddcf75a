"""From the PTX text of one kernel to a list of instructions."""

import re
import string
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath

from tests.simulator.errors import Unsupported

JUMPS = ("bra", "bra.uni", "ret", "exit")


@dataclass(slots=True)
class Address:
    """`[base + offset]`"""

    base: str
    offset: int


# A register or a literal is a string. A vector `{a, b}` or a pair `a|b` is a tuple.
Operand = str | tuple[str, ...] | Address


@dataclass(slots=True)
class Instruction:
    """guard: a predicate register, perhaps after a "!".

    source: the file and line of the Triton code that the instruction came from.
    last_uses: the registers that nothing needs afterwards.
    """

    opcode: str
    operands: list[Operand]
    guard: str | None
    text: str
    source: str
    last_uses: tuple[str, ...] = ()


@dataclass
class Program:
    """parameters: the type of each, by name and in order.

    declared_bits: the width of each register, or of each numbered family such as `%r<100>`.
    """

    name: str
    threads: int
    parameters: dict[str, str]
    declared_bits: dict[str, int] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)

    @cached_property
    def has_grid_wait(self) -> bool:
        """Whether it waits for the kernel before it, and so may start while that still runs."""
        return any(each.opcode == "griddepcontrol.wait" for each in self.instructions)

    def register_bits(self, name: str) -> int | None:
        """Return the width of a register, or None if `name` is no register. A predicate has 1."""
        return self.declared_bits.get(name) or self.declared_bits.get(name.rstrip(string.digits))


# A brace opens or closes a scope only at the start of a statement. Later, it holds a vector.
_STATEMENT = re.compile(r"\s*([{}]|\.loc\b[^\n]*|[$\w]+:(?!:)|[^;]+;)")
_INSTRUCTION = re.compile(r"(?:@(\S+) )?([\w.:]+) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,]+")
_NAME = re.compile(r"[%$\w.]+")


def parse(ptx: str) -> Program:
    files = {
        number: PurePath(path).name for number, path in re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx)
    }
    ptx = re.sub(r"//[^\n]*", "", ptx)
    program, position = _parse_header(ptx)

    # Inline assembly reuses register names, so each inner scope maps its own to unique ones.
    scopes: list[dict[str, str]] = []
    source = "an unknown line"
    while statement := _STATEMENT.match(ptx, position):
        position = statement.end()
        text = " ".join(statement[1].removesuffix(";").split())
        if text == "{":
            scopes.append(dict(scopes[-1]) if scopes else {})
        elif text == "}":
            scopes.pop()
            if not scopes:
                _find_last_uses(program)
                return program
        elif text.startswith(".loc "):
            _, file, line, *_ = text.split()
            source = f"{files.get(file, file)}:{line}"
        elif text.endswith(":"):
            if text[:-1] in program.labels:
                raise Unsupported(f"the label {text} occurs twice")
            program.labels[text[:-1]] = len(program.instructions)
        elif text.startswith(".reg"):
            suffix = f"@{position}" if len(scopes) > 1 else ""
            _declare_registers(text, program, scopes[-1], suffix)
        elif not text.startswith(".pragma"):
            program.instructions.append(_parse_instruction(text, scopes[-1], source))
    raise Unsupported("the kernel's body does not end")


def _parse_header(ptx: str) -> tuple[Program, int]:
    """Return a program without instructions, and the position of its body."""
    entry = re.search(r"\.entry\s+(\w+)\s*\(([^)]*)\)([^{]*)(?=\{)", ptx)
    threads = entry and re.search(r"\.reqntid\s+(\d+)(, 1, 1)?\s*\n", entry[3])
    if not entry or not threads:
        raise Unsupported("expected one .entry with a one-dimensional .reqntid")
    parameters = {}
    for declaration in entry[2].split(","):
        _, kind, *_, name = declaration.split()
        parameters[name] = kind.removeprefix(".")
    return Program(entry[1], int(threads[1]), parameters), entry.end()


def _declare_registers(text: str, program: Program, scope: dict[str, str], suffix: str) -> None:
    kind, names = re.fullmatch(r"\.reg ?\.(\w+) (.*)", text).groups()
    bits = 1 if kind == "pred" else int(re.search(r"\d+", kind)[0])
    if kind.endswith("x2"):
        bits *= 2
    for stem, count in re.findall(r"([%$\w]+)(?:<(\d+)>)?", names):
        if not suffix:
            program.declared_bits[stem] = bits
            continue
        for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
            scope[name] = name + suffix
            program.declared_bits[name + suffix] = bits


def _parse_instruction(text: str, scope: dict[str, str], source: str) -> Instruction:
    def renamed(names: str) -> str:
        return _NAME.sub(lambda name: scope.get(name[0], name[0]), names)

    guard, opcode, operands = _INSTRUCTION.fullmatch(text).groups()
    if scope:
        guard, operands = guard and renamed(guard), renamed(operands)
    parsed = [_parse_operand(each) for each in _OPERAND.findall(operands.replace(" ", ""))]
    return Instruction(opcode, parsed, guard, text, source)


def _parse_operand(text: str) -> Operand:
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Address(base, int(offset or "0", 0))
    if text[0] == "{" or "|" in text:
        return tuple(text.strip("{}").replace("|", ",").split(","))
    return text


def _names(operands: list[Operand]) -> Iterator[str]:
    for operand in operands:
        if isinstance(operand, str):
            yield operand.removeprefix("!")
        elif isinstance(operand, Address):
            yield operand.base
        else:
            yield from operand


def _find_last_uses(program: Program) -> None:
    """Note where each temporary register dies. Freeing them keeps numpy's arrays in the CPU cache.

    A temporary is written before it is read, and is named in only one straight run of code.
    """
    instructions = program.instructions
    jumps = [place for place, each in enumerate(instructions) if each.opcode in JUMPS]
    run_starts = {program.labels[name] for j in jumps for name in instructions[j].operands}
    run_starts.update(place + 1 for place in jumps)

    # For each name, the run in which it is a temporary, or None if it is not one.
    home: dict[str, int | None] = {}
    last_place: dict[str, int] = {}
    run = 0
    for place, each in enumerate(instructions):
        if place in run_starts:
            run += 1
        # The first operand is the destination. A guard may keep its old value; wgmma adds to it.
        overwrites = each.guard is None and not each.opcode.startswith(("wgmma", "st", "cp"))
        destinations = each.operands[:1] if overwrites else []
        sources = each.operands[len(destinations) :]
        for name in _names([*sources, each.guard] if each.guard else sources):
            if home.get(name) != run:
                home[name] = None
            last_place[name] = place
        for name in _names(destinations):
            if home.setdefault(name, run) != run:
                home[name] = None
            last_place[name] = place
    for name, run in home.items():
        if run is not None:
            instructions[last_place[name]].last_uses += (name,)
