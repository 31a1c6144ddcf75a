"""Dependent launch: the wait for the kernel before, and the prefetches that may precede it.

Launches never overlap here. Instead, `Blocks.check_waited` fails a thread that would have raced.
"""

import numpy as np

from tests.simulator.blocks import S64, U32, Blocks
from tests.simulator.errors import Misaligned
from tests.simulator.instructions.registry import Opcode, instruction
from tests.simulator.parsing import Address

_BULK_UNIT = 16


@instruction("griddepcontrol.wait")
def wait_for_kernel_before(blocks: Blocks, op: Opcode) -> None:
    if blocks.active is None:
        blocks.yet_to_wait = None
    elif blocks.yet_to_wait is not None:
        blocks.yet_to_wait = blocks.yet_to_wait & ~blocks.active


@instruction("griddepcontrol.launch_dependents")
def launch_dependents(blocks: Blocks, op: Opcode) -> None:
    """It changes only when the next kernel starts, and that kernel's own wait keeps it safe."""


@instruction("cp.async.bulk.prefetch.L2.global")
def prefetch(blocks: Blocks, op: Opcode, a: Address, size: str) -> None:
    addresses = _of_active_threads(blocks, blocks.address(a))
    sizes = _of_active_threads(blocks, blocks.read(size, U32)).astype(S64)
    if (sizes % _BULK_UNIT).any():
        raise Misaligned(f"the size of a bulk prefetch must be a multiple of {_BULK_UNIT}")
    blocks.memory.prefetch(addresses, sizes, _BULK_UNIT)


@instruction("prefetch.global.L2")
def prefetch_line(blocks: Blocks, op: Opcode, a: Address) -> None:
    """Only the address itself must be in a tensor, not the rest of its cache line."""
    addresses = _of_active_threads(blocks, blocks.address(a))
    blocks.memory.prefetch(addresses, np.ones_like(addresses), alignment=1)


def _of_active_threads(blocks: Blocks, values: np.ndarray) -> np.ndarray:
    shape = len(blocks.indices), blocks.threads
    active = np.broadcast_to(True if blocks.active is None else blocks.active, shape)
    return np.broadcast_to(values, shape)[active]
