"""Exact counts of what is alive, which neither earlier tests nor other threads can change."""

import gc
import json
import sys
from collections import Counter

import pytest
import torch
from torch import nn


def _live_tensors():
    """Return those made since the tests were collected: `conftest.py` hides the rest."""
    gc.collect()
    return [value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter)]


def _bytes_of(tensors):
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({id(storage): storage.nbytes() for storage in storages}.values())


@pytest.fixture
def tensor_bytes():
    """A function that returns the bytes of the live tensors that this test has made."""
    # Holding the earlier tensors keeps their ids from being given to new ones.
    earlier = {id(tensor): tensor for tensor in _live_tensors()}
    return lambda: _bytes_of(tensor for tensor in _live_tensors() if id(tensor) not in earlier)


def _census():
    """Return the bytes of all tensors, and the number of objects by type, as JSON text.

    The collector does not track text, so one census does not count an earlier one.
    """
    num_bytes = _bytes_of(_live_tensors())
    objects = Counter(type(value).__name__ for value in gc.get_objects())
    return json.dumps({"tensor bytes": num_bytes, **objects})


def growth(cycle, count):
    """Return the bytes and the objects that `count` more cycles add, once caches have filled.

    Call it in a process of its own. In pytest-xdist's workers, another thread makes objects
    whenever a message arrives.
    """
    assert len(sys._current_frames()) == 1, "the objects of other threads would be counted"
    gc.freeze()
    counts = []
    for repeats in 3, 1, count:
        for _ in range(repeats):
            cycle()
        counts.append(_census())
    _, before, after = map(json.loads, counts)
    return dict(Counter(after) - Counter(before))
