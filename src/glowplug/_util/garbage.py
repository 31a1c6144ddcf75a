"""Keep Python's garbage collector from walking the whole heap again and again."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**31 - 1

_lock = threading.Lock()
# For each block that is running, in any thread, the threshold from before the first of them.
_saved_thresholds: list[int] = []


@contextmanager
def postponing_full_collections() -> Iterator[None]:
    """Within the block, collect only young objects. `gc.collect()` still collects all.

    Python visits every object of the process whenever their number has grown by a quarter. An index
    of 100,000 tensor names sets that off many times, although none of it is garbage.
    """
    with _lock:
        young, middle, full = gc.get_threshold()
        _saved_thresholds.append(_saved_thresholds[0] if _saved_thresholds else full)
        gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        with _lock:
            full = _saved_thresholds.pop()
            if not _saved_thresholds:
                young, middle, _ = gc.get_threshold()
                gc.set_threshold(young, middle, full)
