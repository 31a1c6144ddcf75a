"""Copy many short runs of bytes out of a file, such as some columns of each row of a matrix.

No system call reads from many places of a file, and a call for each run takes longer than the copy.
Copying from a mapping of the file would be quick, but a process that touches the mapping of a file
that has been truncated ends with SIGBUS. So only the operating system touches it: one `pwritev`
gathers many runs into a small file in memory, and merely fails if they are gone.
"""

import mmap
import os
from io import FileIO

import numpy as np
from numpy.typing import NDArray

# In bytes. For runs of this length, a call for each is about as quick.
MAX_SHORT_RUN = 8192
# Mapping a file costs about as much as this many calls.
MIN_RUNS = 32
# Linux's limit for one call.
_MAX_RUNS_PER_CALL = 1024
# Few enough to stay in the CPU's cache between the two copies.
_MAX_BYTES_PER_CALL = 2**19


def copy_short_runs(file: FileIO, starts: NDArray[np.int64], into: NDArray[np.uint8]) -> bool:
    """Fill each row of `into` from its place in the file, or return False if that cannot be done.

    The file may be too short, or the system may not offer what it takes.
    """
    if not hasattr(os, "memfd_create"):
        return False
    length = into.shape[1]
    runs_per_call = min(_MAX_RUNS_PER_CALL, _MAX_BYTES_PER_CALL // length)
    first = int(starts.min()) // mmap.ALLOCATIONGRANULARITY * mmap.ALLOCATIONGRANULARITY
    span = int(starts.max()) + length - first
    try:
        with (
            FileIO(os.memfd_create("glowplug"), "r+") as scratch,
            mmap.mmap(file.fileno(), span, access=mmap.ACCESS_READ, offset=first) as mapping,
            memoryview(mapping) as mapped,
        ):
            for run in range(0, len(starts), runs_per_call):
                rows = into[run : run + runs_per_call]
                places = (starts[run : run + runs_per_call] - first).tolist()
                written = os.pwritev(scratch.fileno(), [mapped[p : p + length] for p in places], 0)
                if written != rows.size or os.preadv(scratch.fileno(), [rows.data], 0) != rows.size:
                    return False
    # `mmap` raises `ValueError` for a file that is too short.
    except (OSError, ValueError):
        return False
    return True
