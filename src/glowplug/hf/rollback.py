"""Give back the KV pages that a failed call has taken, and the recurrent states it began with.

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


def is_in_open_call(sequences: "Sequences") -> bool:
    """Whether a call that is under way will put the batch back as it was, if that call fails."""
    return any(sequences in starts for starts in _open_calls.starts)


@contextmanager
def pages_returned_on_error(given: Iterable["Sequences"]) -> Iterator[None]:
    """If the block raises, put `given` back as it is now, and empty what the block has begun.

    That includes caches which the caller never sees, such as an assistant model's.
    """
    starts = WeakKeyDictionary({sequences: sequences.num_positions for sequences in given})
    # Saved states cost a copy, so only the outermost call saves them, and not each step within it.
    saving = [each for each in starts if each.states is not None and not is_in_open_call(each)]
    outer_calls = _open_calls.starts
    try:
        for sequences in saving:
            sequences.save_states()
        _open_calls.starts = [*outer_calls, starts]
        yield
    except BaseException:
        for sequences, num_positions in list(starts.items()):
            sequences.take_back(num_positions)
        raise
    finally:
        _open_calls.starts = outer_calls
        for sequences in saving:
            sequences.drop_saved_states()
