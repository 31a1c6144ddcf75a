"""Find what machine code does before a wait that it needs. Needs no GPU.

A kernel that is launched as a dependent must not use global memory, or end, before its `ACQBULK`.
That is the machine code for `griddepcontrol.wait`.

A `wgmma` is asynchronous. Until a wait has covered it, nothing may change its accumulator, or its
left operand if that is in registers. In machine code, a `wgmma` marked `gsb0` closes a group, and
`WARPGROUP.DEPBAR.LE gsb0, N` waits for all groups but the newest N.

A finding shows that nothing orders the write after the product, not that a GPU loses the race.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from glowplug.jit.instructions import Instruction, registers

_DIRECT_JUMPS = {"BRA", "CALL", "RET", "EXIT"}
_INDIRECT_JUMPS = {"BRX", "BRXU", "JMP", "JMX", "JMXU"}
_LEFT_OPERAND_REGISTERS = 4
# No wait leaves more groups than this pending, so counting can stop here.
_MAX_GROUPS = 64
GRID_WAIT = "ACQBULK"
# Loads, stores, copies and atomics on global or generic addresses, and the end of a thread.
_NEED_GRID_WAIT = {
    *("LD", "LDG", "LDGSTS", "ST", "STG", "UBLKCP", "UTMALDG", "UTMASTG"),
    *("ATOM", "ATOMG", "RED", "REDG", "EXIT"),
}


def grid_wait_hazards(code: Sequence[Instruction]) -> Iterator[str]:
    """Describe what can run before the wait for the kernel ahead, and must not."""
    if not any(instruction.name == GRID_WAIT for instruction in code):
        return
    successors = _successors(code)
    queue, seen = deque([0]), set()
    while queue:
        index = queue.popleft()
        instruction = code[index]
        if index in seen or (instruction.name == GRID_WAIT and not instruction.guard):
            continue
        seen.add(index)
        if instruction.name in _NEED_GRID_WAIT and not instruction.never_runs:
            yield f"{instruction} can run before the wait for the kernel ahead"
        queue.extend(successors[index])


def wgmma_hazards(code: Sequence[Instruction]) -> Iterator[str]:
    """Describe the first write to each operand of each `wgmma` in flight."""
    if not any(instruction.is_wgmma for instruction in code):
        return
    successors = _successors(code)
    for index, instruction in enumerate(code):
        if instruction.is_wgmma:
            yield from _hazards_of(instruction, _before_the_wait(code, successors, index))


def _hazards_of(product: Instruction, while_in_flight: Iterable[Instruction]) -> Iterator[str]:
    registers_by_role = {
        "left operand": registers(product.operands[1], _LEFT_OPERAND_REGISTERS),
        "accumulator": product.writes,
    }
    for later in while_in_flight:
        for role, in_use in list(registers_by_role.items()):
            # The hardware orders products that add to the same accumulator.
            is_chained = role == "accumulator" and later.is_wgmma and later.writes == in_use
            overwritten = in_use & later.writes
            if overwritten and not is_chained:
                del registers_by_role[role]
                yield f"{later} writes R{min(overwritten)}, in the {role} of {product}"


def _successors(code: Sequence[Instruction]) -> list[list[int]]:
    """Return, for each instruction, the indices of those that can run next."""
    index_of_address = {instruction.address: index for index, instruction in enumerate(code)}
    # A return is taken to go back to any call.
    return_indices = [index + 1 for index, each in enumerate(code) if each.name == "CALL"]
    successors = []
    for index, instruction in enumerate(code):
        if instruction.name in _INDIRECT_JUMPS:
            raise NotImplementedError(f"cannot follow the indirect jump {instruction}")
        following = []
        if instruction.name in ("BRA", "CALL"):
            following.append(index_of_address[instruction.target])
        elif instruction.name == "RET":
            following += return_indices
        if _may_fall_through(instruction) and index + 1 < len(code):
            following.append(index + 1)
        successors.append(following)
    return successors


def _may_fall_through(instruction: Instruction) -> bool:
    if instruction.opcode == "BPT.TRAP":
        # A trap ends the kernel with an error.
        return bool(instruction.guard)
    if instruction.name not in _DIRECT_JUMPS:
        return True
    # A jump's condition is its guard, or an operand before its target.
    return bool(instruction.guard) or len(instruction.operands) > 1


def _closes_group(instruction: Instruction) -> bool:
    return instruction.is_wgmma and "gsb0" in instruction.operands


def _waits_for_product(instruction: Instruction, groups_closed: int) -> bool:
    """Whether this surely waits for a product, if so many groups have closed from its own on."""
    if instruction.opcode != "WARPGROUP.DEPBAR.LE" or instruction.guard:
        return False
    groups_left_running = int(instruction.operands[1], 16)
    return groups_closed > groups_left_running


def _before_the_wait(
    code: Sequence[Instruction], successors: Sequence[Sequence[int]], product_index: int
) -> Iterator[Instruction]:
    """Yield what can run, nearest first, while a product has not been waited for.

    This is a breadth-first search. A state is an instruction's index and the number of groups that
    were closed on the way there, the product's own included.
    """
    groups_closed = 1 if _closes_group(code[product_index]) else 0
    queue = deque((index, groups_closed) for index in successors[product_index])
    seen = set()
    while queue:
        state = queue.popleft()
        if state in seen:
            continue
        seen.add(state)
        index, groups_closed = state
        instruction = code[index]
        if _waits_for_product(instruction, groups_closed):
            continue
        yield instruction
        if _closes_group(instruction) and not instruction.guard:
            groups_closed = min(groups_closed + 1, _MAX_GROUPS)
        queue.extend((following, groups_closed) for following in successors[index])
