"""Protect the capture of a CUDA graph from Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Keep the garbage collector off while a CUDA graph is captured.

    Destroying a graph while another is being captured makes that capture fail. A dropped model's
    graphs are in a reference cycle, so any allocation might otherwise free them.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
