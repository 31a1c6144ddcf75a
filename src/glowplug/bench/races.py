"""Look for a race: launch a kernel many times on the same input, and require the same bits."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from glowplug._util.modules import extent_bytes

# Launches after the first.
REPEATS = 32
# A launch with larger tensors is not repeated, since the comparison holds several copies of them.
MAX_BYTES = 2**27


class RaceError(RuntimeError):
    """Launches of the binary named `variant` gave different results for the same input."""

    def __init__(self, variant: str, tensors: list[str]) -> None:
        super().__init__(f"the same input gave other bits in {', '.join(tensors)} of {variant}")
        self.variant = variant


def can_repeat(tensors: Mapping[str, Tensor]) -> bool:
    """Whether a launch has tensors to compare, and they are small enough."""
    total_bytes = sum(extent_bytes(tensor) for tensor in tensors.values())
    return 0 < total_bytes <= MAX_BYTES


def require_same_bits(
    variant: str, launch: Callable[[], None], tensors: Mapping[str, Tensor], repeats: int
) -> None:
    """Call `launch` 1 + `repeats` times, and leave `tensors` as one call would.

    What a launch has written is put back before the next, so a kernel may work in place. Bytes are
    compared, so NaN equals itself. Any difference raises `RaceError`.
    """
    # A caller's dispatch mode should see only the caller's own operations.
    with _disable_current_modes():
        # Snapshots join all tensors in one, so that a comparison takes few launches of its own.
        views = [_as_bytes(tensor) for tensor in tensors.values()]
        sizes = [len(view) for view in views]
        before = torch.cat(views)
        launch()
        expected = torch.cat(views)

        was_written = _any_in_each(before != expected, sizes)
        to_restore = []
        for view, original, written in zip(views, before.split(sizes), was_written, strict=True):
            if written:
                to_restore.append((view, original))

        byte_differs = torch.zeros_like(expected, dtype=torch.bool)
        for _ in range(repeats):
            for view, original in to_restore:
                view.copy_(original)
            launch()
            byte_differs |= torch.cat(views) != expected
        tensor_differs = _any_in_each(byte_differs, sizes)

    differing = [name for name, differs in zip(tensors, tensor_differs, strict=True) if differs]
    if differing:
        raise RaceError(variant, differing)


def _as_bytes(tensor: Tensor) -> Tensor:
    """Return a flat view of a tensor's memory, with any gaps between its rows."""
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    offset = int(tensor.storage_offset()) * tensor.itemsize
    return view.set_(tensor.untyped_storage(), offset, size=(extent_bytes(tensor),), stride=(1,))


def _any_in_each(flags: Tensor, sizes: list[int]) -> list[bool]:
    """Split `flags` into parts of these sizes, and read from the GPU whether each has one set."""
    return torch.stack([part.any() for part in flags.split(sizes)]).tolist()
