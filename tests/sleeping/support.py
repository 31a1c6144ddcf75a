"""Exact counts of what is alive."""

import gc
from collections import Counter
from typing import NamedTuple

import torch
from torch import nn


class Census(NamedTuple):
    tensor_bytes: int
    objects: Counter


def census():
    """Count what has been made since the tests were collected: `conftest.py` hides the rest."""
    gc.collect()
    sizes, objects = {}, Counter()
    for value in gc.get_objects():
        kind = type(value)
        objects[kind.__name__] += 1
        if kind in (torch.Tensor, nn.Parameter):
            storage = value.untyped_storage()
            sizes[id(storage)] = storage.nbytes()
    return Census(sum(sizes.values()), objects)


def growth(cycle, count):
    """Return the bytes and the objects that `count` more cycles add, once caches have filled."""
    counts = []
    for repeats in 3, 1, count:
        for _ in range(repeats):
            cycle()
        counts.append(census())
    _, before, after = counts
    # The one that was taken in between is alive too.
    added = after.objects - before.objects - Counter(Census=1, Counter=1)
    return after.tensor_bytes - before.tensor_bytes, dict(added)
