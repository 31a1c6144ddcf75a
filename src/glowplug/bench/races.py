"""Look for a race: launch a kernel many times on the same input, and require the same bits."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

# Launches after the first.
REPEATS = 32
# The comparison holds several copies of a launch's tensors.
MAX_BYTES = 2**27


class RaceError(RuntimeError):
    """Launches of the binary named `variant` gave different results for the same input."""

    def __init__(self, variant: str, tensors: list[str]) -> None:
        super().__init__(f"the same input gave other bits in {', '.join(tensors)} of {variant}")
        self.variant = variant


def can_repeat(tensors: Mapping[str, Tensor]) -> bool:
    return 0 < sum(map(_extent_bytes, tensors.values())) <= MAX_BYTES


def require_same_bits(
    variant: str, launch: Callable[[], None], tensors: Mapping[str, Tensor], repeats: int
) -> None:
    """Call `launch` 1 + `repeats` times, and leave `tensors` as one call would.

    What a launch has written is put back before the next, so a kernel may work in place. Bytes are
    compared, so NaN equals itself.
    """
    # A caller's dispatch mode should see only the caller's own operations.
    with _disable_current_modes():
        memory = [_as_bytes(tensor) for tensor in tensors.values()]
        sizes = [len(each) for each in memory]
        before = torch.cat(memory)
        launch()
        expected = torch.cat(memory)
        was_written = _any_in_each(before != expected, sizes)
        differs = torch.zeros_like(expected, dtype=torch.bool)
        originals = before.split(sizes)
        for _ in range(repeats):
            for current, original, written in zip(memory, originals, was_written, strict=True):
                if written:
                    current.copy_(original)
            launch()
            differs |= torch.cat(memory) != expected
        verdicts = zip(tensors, _any_in_each(differs, sizes), strict=True)
    if unsteady := [name for name, varies in verdicts if varies]:
        raise RaceError(variant, unsteady)


def _extent_bytes(tensor: Tensor) -> int:
    """Return the distance from a tensor's first byte to the end of its last element."""
    if not tensor.numel():
        return 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last_element = sum((size - 1) * stride for size, stride in steps)
    return (last_element + 1) * tensor.itemsize


def _as_bytes(tensor: Tensor) -> Tensor:
    """Return a flat view of a tensor's memory, with any gaps between its rows."""
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    offset = int(tensor.storage_offset()) * tensor.itemsize
    return view.set_(tensor.untyped_storage(), offset, (_extent_bytes(tensor),), (1,))


def _any_in_each(flags: Tensor, sizes: list[int]) -> list[bool]:
    """Split `flags` into parts of these sizes, and read from the GPU whether each has one set."""
    return torch.stack([part.any() for part in flags.split(sizes)]).tolist()
