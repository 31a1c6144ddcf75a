"""Barriers, and exchanges between the lanes of a warp."""

import numpy as np

from tests.simulator.blocks import PRED, S32, U32, WARP, Blocks
from tests.simulator.errors import Unsupported
from tests.simulator.instructions.registry import Opcode, instruction
from tests.simulator.parsing import Operand


def _check_all_lanes(blocks: Blocks, member_mask: str) -> None:
    if (blocks.read(member_mask, S32) != -1).any():
        raise Unsupported("a member mask that leaves lanes out")


def _to_every_lane(blocks: Blocks, per_warp: np.ndarray) -> np.ndarray:
    return per_warp.repeat(WARP).reshape(-1, blocks.threads)


@instruction("bar.sync", "barrier.sync(.aligned)?", scope="block")
def barrier(blocks: Blocks, op: Opcode, number: str, thread_count: str | None = None) -> None:
    if thread_count is not None:
        raise Unsupported("a barrier for part of the block")
    blocks.shared.barrier()


@instruction("bar.warp.sync", scope="warp")
def warp_barrier(blocks: Blocks, op: Opcode, member_mask: str) -> None:
    """The lanes of a warp are always in step here."""
    _check_all_lanes(blocks, member_mask)


@instruction("shfl.sync.(up|down|bfly|idx).b32", scope="warp")
def shuffle(
    blocks: Blocks, op: Opcode, d: Operand, a: str, b: str, c: str, member_mask: str
) -> None:
    """`b` is a lane or a distance. `c` holds a clamp value and a mask that divides the warp."""
    _check_all_lanes(blocks, member_mask)
    lane, mode = blocks.lane, op.parts[2]
    amount, limits = blocks.read(b, S32) & 31, blocks.read(c, S32)
    clamp, segment_mask = limits & 31, (limits >> 8) & 31
    first_lane = lane & segment_mask
    bound = first_lane | (clamp & ~segment_mask)
    if mode == "up":
        source = lane - amount
    elif mode == "down":
        source = lane + amount
    elif mode == "bfly":
        source = lane ^ amount
    else:
        source = first_lane | (amount & ~segment_mask)
    in_range = source >= bound if mode == "up" else source <= bound
    source_thread = blocks.warp * WARP + np.where(in_range, source, lane)

    values = blocks.read(a, U32)
    if len(source_thread) == 1:
        result = values.take(source_thread[0], axis=1)
    else:
        result = np.take_along_axis(values, source_thread, axis=1)
    if isinstance(d, tuple):
        d, flag = d
        blocks.write(flag, in_range)
    blocks.write(d, result)


_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@instruction("redux.sync.(add|min|max|and|or|xor).[bsu]32", scope="warp")
def reduce(blocks: Blocks, op: Opcode, d: str, a: str, member_mask: str) -> None:
    _check_all_lanes(blocks, member_mask)
    warps = blocks.read(a, op.dtype).reshape(-1, WARP)
    result = _REDUCTIONS[op.parts[2]].reduce(warps, axis=1, dtype=op.dtype)
    blocks.write(d, _to_every_lane(blocks, result))


@instruction("vote.sync.ballot.b32", scope="warp")
def ballot(blocks: Blocks, op: Opcode, d: str, a: str, member_mask: str) -> None:
    _check_all_lanes(blocks, member_mask)
    votes = np.packbits(blocks.read(a, PRED), bitorder="little").view(U32)
    blocks.write(d, _to_every_lane(blocks, votes))
