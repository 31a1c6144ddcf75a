"""Put new weights at the addresses of the old, which captured CUDA graphs hold."""

from typing import TypeVar

import torch

from glowplug.weights.matching import pair_tensors
from glowplug.weights.overlap import plan_copies

T = TypeVar("T")


def reuse_packed_weight_storage(current: T | None, replacement: T) -> T:
    """Copy `replacement` into `current` if the two are laid out alike.

    Use it to reload packed weight objects of your own, or b12x's, under captured CUDA graphs:
    `self.packed = reuse_packed_weight_storage(self.packed, pack(new_weights))`.

    It copies when both have the same structure and metadata, and each tensor has the same shape,
    strides, dtype and device. Memory that fields share in `current` must be shared in the same way
    in `replacement`. A cycle, or nesting deeper than 64 levels, counts as a difference.

    Args:
        current: A tensor, or any nest of containers and objects that holds tensors. None if there
            are no old weights yet.
        replacement: The same kind of object with the new values. It may view `current`'s memory.

    Returns:
        `current`, which now has the new values. If the two differ, nothing is written and the
        result is `replacement`: CUDA graphs must then be captured again.
    """
    if current is None:
        return replacement
    pairs = pair_tensors(current, replacement)
    if pairs is None:
        return replacement

    # Only this mode can write to both inference tensors and ordinary ones.
    with torch.inference_mode():
        copies = plan_copies(pairs)
        if copies is None:
            return replacement
        for target, source in copies:
            target.copy_(source)

    # The copies went through views that have no version counter. Autograd and b12x notice a write
    # by the counters of the original tensors.
    written = [old for old, new in pairs if old.data_ptr() != new.data_ptr()]
    torch.autograd.graph.increment_version(written)
    return current
