"""Find writes to the registers of a `wgmma` that may still be running. Needs no GPU.

A `wgmma` is asynchronous. Until a wait has covered it, nothing may change its accumulator, or its
left operand if that is in registers. In machine code, a `wgmma` marked `gsb0` closes a group, and
`WARPGROUP.DEPBAR.LE gsb0, N` waits for all groups but the newest N.

A finding shows that nothing orders the write after the product, not that a GPU loses the race.
"""

from collections import deque
from collections.abc import Iterator, Sequence

from glowplug.jit.instructions import Instruction, registers

_INDIRECT_JUMPS = {"BRX", "BRXU", "JMP", "JMX", "JMXU"}
_LEFT_OPERAND_REGISTERS = 4
# No wait leaves more groups than this pending, so counting can stop here.
_MOST_GROUPS = 64


def wgmma_hazards(code: Sequence[Instruction]) -> Iterator[str]:
    """Describe the first write to each operand of each `wgmma` in flight."""
    products = [index for index, each in enumerate(code) if each.is_wgmma]
    successors = _successors(code) if products else []
    for start in products:
        product = code[start]
        watched = {
            "left operand": registers(product.operands[1], _LEFT_OPERAND_REGISTERS),
            "accumulator": product.writes,
        }
        for later in _before_the_wait(code, successors, start):
            for role, held in list(watched.items()):
                # The hardware orders products that add to the same accumulator.
                chained = role == "accumulator" and later.is_wgmma and later.writes == held
                overwritten = held & later.writes
                if overwritten and not chained:
                    del watched[role]
                    yield f"{later} writes R{min(overwritten)}, in the {role} of {product}"


def _successors(code: Sequence[Instruction]) -> list[list[int]]:
    """Return, for each instruction, the indices of those that can run next."""
    index_at = {each.address: index for index, each in enumerate(code)}
    after_calls = [index + 1 for index, each in enumerate(code) if each.name == "CALL"]
    successors = []
    for index, each in enumerate(code):
        if each.name in _INDIRECT_JUMPS:
            raise NotImplementedError(f"cannot follow the indirect jump {each}")
        following = []
        if each.name in ("BRA", "CALL"):
            following.append(index_at[each.target])
        elif each.name == "RET":
            following += after_calls
        jumps = each.name in ("BRA", "CALL", "RET", "EXIT")
        # A jump may also take its condition as an operand, before its target.
        conditional = bool(each.guard) or len(each.operands) > 1
        if (conditional or not jumps) and index + 1 < len(code):
            following.append(index + 1)
        successors.append(following)
    return successors


def _closes_group(instruction: Instruction) -> bool:
    return instruction.is_wgmma and "gsb0" in instruction.operands


def _before_the_wait(
    code: Sequence[Instruction], successors: Sequence[Sequence[int]], start: int
) -> Iterator[Instruction]:
    """Yield what can run, nearest first, while the product at `start` has not been waited for."""
    # With each place goes the number of groups closed on the way there, the product's own included.
    queue = deque((index, int(_closes_group(code[start]))) for index in successors[start])
    seen = set()
    while queue:
        index, closed = queue.popleft()
        if (index, closed) in seen:
            continue
        seen.add((index, closed))
        each = code[index]
        waits = each.opcode == "WARPGROUP.DEPBAR.LE" and not each.guard
        if waits and closed > int(each.operands[1], 16):
            continue
        yield each
        if _closes_group(each) and not each.guard:
            closed = min(closed + 1, _MOST_GROUPS)
        queue.extend((following, closed) for following in successors[index])
