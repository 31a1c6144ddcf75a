"""Give back the KV pages that a failed call has taken.

A cache frees its pages when it is freed itself. But an exception's traceback keeps the frames of
the call alive, and so its caches: during an `except` block, and in a notebook until the next error.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from glowplug.hf.sequences import Sequences


class _OpenCalls(threading.local):
    def __init__(self) -> None:
        # For each call that this thread is in: the positions that each batch had at its start.
        self.starts: list[WeakKeyDictionary[Sequences, int]] = []


_open_calls = _OpenCalls()


def note_first_tokens(sequences: "Sequences") -> None:
    """Call this before an empty batch takes pages."""
    for starts in _open_calls.starts:
        starts[sequences] = 0


@contextmanager
def pages_returned_on_error(given: Iterable["Sequences"]) -> Iterator[None]:
    """If the block raises, cut `given` back to its present length, and empty what it has begun.

    That includes caches which the caller never sees, such as an assistant model's.
    """
    starts = WeakKeyDictionary({sequences: sequences.num_positions for sequences in given})
    outer_calls = _open_calls.starts
    try:
        _open_calls.starts = [*outer_calls, starts]
        yield
    except BaseException:
        for sequences, num_positions in list(starts.items()):
            if num_positions == 0:
                sequences.clear()
            else:
                sequences.truncate(num_positions)
        raise
    finally:
        _open_calls.starts = outer_calls
