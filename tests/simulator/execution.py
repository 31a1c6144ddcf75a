"""Launches a kernel: steps through its instructions and follows its branches.

Blocks run together until they take different branches, and then go on as separate groups. Threads
of one block that take different branches wait at their places, and the earliest runs first, so they
meet again where their paths join.
"""

from collections.abc import Sequence

import numpy as np

from tests.simulator.blocks import PRED, WARP, Blocks, BlocksDiverge
from tests.simulator.errors import KernelFault, SimulatorError, Unsupported
from tests.simulator.global_memory import GlobalMemory
from tests.simulator.instructions import Opcode, decode
from tests.simulator.parsing import JUMPS, Instruction, parse

# More threads at once would make the registers too large for the CPU's cache.
_THREADS_AT_ONCE = 16384
# A block that branches more often than this is taken to be in an endless loop.
_MAX_JUMPS = 100_000


class Kernel:
    """One kernel. Making it raises if any instruction is unknown, even one that never runs.

    reached: for each instruction, whether any thread has run it.
    """

    def __init__(self, ptx: str, shared_bytes: int) -> None:
        self.program, self.shared_bytes = parse(ptx), shared_bytes
        self._opcodes = [
            None if each.opcode in JUMPS else decode(each.opcode)
            for each in self.program.instructions
        ]
        self.reached = bytearray(len(self._opcodes))

    def launch(
        self, grid: Sequence[int], arguments: Sequence[int | float], memory: GlobalMemory
    ) -> None:
        """`arguments` are in the order of the PTX parameters. A pointer is its address."""
        parameters = {}
        for (name, kind), value in zip(self.program.parameters.items(), arguments, strict=True):
            number_type = "float" if isinstance(value, float) else "int"
            parameters[name] = np.array(value, f"{number_type}{kind[1:]}").tobytes()

        indices = np.indices(grid).reshape(3, -1).T
        at_once = _THREADS_AT_ONCE // self.program.threads
        for first in range(0, len(indices), at_once):
            chosen = indices[first : first + at_once]
            # Overflow, NaN and division by zero all have defined results in PTX.
            with np.errstate(all="ignore"):
                self._run(Blocks(self.program, parameters, memory, self.shared_bytes, chosen, grid))

    def _run(self, all_blocks: Blocks) -> None:
        unfinished = [all_blocks]
        while unfinished:
            blocks = unfinished.pop()
            try:
                while blocks.paths:
                    self._run_path(blocks)
            except BlocksDiverge as divergence:
                unfinished += blocks.select(divergence.chosen), blocks.select(~divergence.chosen)

    def _run_path(self, blocks: Blocks) -> None:
        """Run the earliest threads until they branch, or must wait for other threads."""
        instructions, registers, others = self.program.instructions, blocks.registers, blocks.paths
        # An instruction for the whole block goes last, when no other thread can move.
        place = min(others, key=lambda place: (self._needs_whole_block(place), place))
        threads = others.pop(place)
        everyone = threads.all()
        try:
            while (opcode := self._opcodes[place]) is not None:
                step = instructions[place]
                if everyone and step.guard is None:
                    blocks.active = None
                    opcode.run(blocks, opcode, *step.operands)
                    self.reached[place] = True
                elif _run_masked(blocks, opcode, step, threads):
                    self.reached[place] = True
                for name in step.last_uses:
                    registers.pop(name, None)
                place += 1
                if others and (place in others or self._needs_whole_block(place)):
                    self._wait_at(blocks, place, threads)
                    return
            self._jump(blocks, place, threads)
        except BlocksDiverge:
            others[place] = threads
            raise
        except SimulatorError as error:
            step = instructions[place]
            where = f"in {self.program.name}, at `{step.text[:120]}` from {step.source}"
            raise type(error)(f"{error}; {where}") from None

    def _jump(self, blocks: Blocks, place: int, threads: np.ndarray) -> None:
        step = self.program.instructions[place]
        jumping = threads if step.guard is None else threads & blocks.read(step.guard, PRED)
        staying = threads & ~jumping
        any_jumping, any_staying = jumping.any(axis=1), staying.any(axis=1)
        threads_agree = not blocks.paths and not (any_jumping & any_staying).any()
        if threads_agree and any_jumping.any() and any_staying.any():
            raise BlocksDiverge(any_jumping)

        blocks.jumps += 1
        if blocks.jumps > _MAX_JUMPS:
            raise KernelFault(f"still running after {_MAX_JUMPS} branches")
        self.reached[place] = True
        if step.operands:  # `ret` and `exit` have none, and their threads end here.
            self._wait_at(blocks, self.program.labels[step.operands[0]], jumping)
        else:
            blocks.check_waited("returns", jumping)
        self._wait_at(blocks, place + 1, staying)

    def _wait_at(self, blocks: Blocks, place: int, threads: np.ndarray) -> None:
        if threads.any() and place < len(self._opcodes):
            blocks.paths[place] = blocks.paths.get(place, False) | threads

    def _needs_whole_block(self, place: int) -> bool:
        opcode = self._opcodes[place]
        return opcode is not None and opcode.scope == "block"


def _run_masked(blocks: Blocks, opcode: Opcode, step: Instruction, threads: np.ndarray) -> bool:
    """Run an instruction in those of `threads` whose guard holds. Return whether there were any."""
    active = threads if step.guard is None else threads & blocks.read(step.guard, PRED)
    count = np.count_nonzero(active)
    if count == 0:
        return False
    blocks.active = None if count == active.size else active
    if blocks.active is not None and opcode.scope != "thread":
        _check_all_arrived(active, opcode.scope)
    opcode.run(blocks, opcode, *step.operands)
    return True


def _check_all_arrived(active: np.ndarray, scope: str) -> None:
    """Some instructions need all the threads of a warp, or of a block, or else none of them."""
    groups = active if scope == "block" else active.reshape(-1, WARP)
    complete = groups.all(axis=1)
    if (groups.any(axis=1) != complete).any():
        raise Unsupported(f"only part of a {scope} has arrived")
    if scope == "block":
        raise BlocksDiverge(complete)
