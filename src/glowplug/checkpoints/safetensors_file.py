"""One safetensors file, whose header is parsed once and whose tensors are read one by one.

The safetensors library's reader is of no use here: opening a file parses the whole header, and an
open file takes a descriptor or keeps all that was read mapped in memory. Here no tensor points
into the file. Each is copied to memory of its own, which is free again once the tensor is.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from glowplug._util.files import naming
from glowplug.checkpoints.divisors import read_precise_divisors, widen_divisor
from glowplug.checkpoints.safetensors_header import (
    DTYPES,
    LENGTH_BYTES,
    MAX_HEADER_BYTES,
    DamagedHeaderError,
    Header,
    parse_header,
)
from glowplug.checkpoints.short_runs import MAX_SHORT_RUN, MIN_RUNS, copy_short_runs

# How files begin that are often mistaken for safetensors, and how much of a file shows that.
_GIT_LFS_HEADER = b"version https://git-lfs."
_ZIP_HEADER = b"PK\x03\x04"
_PICKLE_HEADER = b"\x80\x02"
_HEADER_BYTES = 32


class SafetensorsFile:
    """A file that is open only while it is read. Every fault raises a `ValueError` that names it.

    Attributes:
        path: Where it is.
        names: The names of its tensors, in alphabetical order.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        if not os.path.isfile(path):
            raise ValueError(f"{path}: no such file")
        # The inode, size and time of the file when it was first opened.
        self._first_status: tuple[int, int, int] | None = None
        with self._open() as file:
            header = self._read_header(file)
        self._entries = header.entries
        self.names: list[str] = sorted(header.entries)
        with naming(path):
            self._precise_divisors = read_precise_divisors(header.metadata)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def describe(self, name: str) -> tuple[torch.dtype, tuple[int, ...]]:
        """Return a tensor's dtype and shape, without reading it."""
        entry = self._entries[name]
        dtype_name, shape = entry.dtype, entry.shape
        if dtype_name not in DTYPES:
            raise ValueError(f"{self.path}: {name} is {dtype_name}, for which torch has no dtype")
        dtype = DTYPES[dtype_name]
        if dtype == torch.float4_e2m1fn_x2:
            # The header counts numbers, and torch counts pairs of them.
            if shape[-1] % 2:
                raise ValueError(f"{self.path}: the rows of {name} end within a byte")
            shape = (*shape[:-1], shape[-1] // 2)
        return dtype, shape

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        with self._open() as file:
            return {name: self._read_tensor(file, name) for name in names}

    def read_runs(self, name: str, starts: NDArray[np.int64], length: int) -> NDArray[np.uint8]:
        """Return runs of `length` bytes of a tensor, end to end. They start at `starts` in it."""
        starts = starts + (self._data_start + self._entries[name].data_offsets[0])
        data = np.empty((len(starts), length), np.uint8)
        are_short = length <= MAX_SHORT_RUN and len(starts) >= MIN_RUNS
        with self._open() as file:
            if not (are_short and copy_short_runs(file, starts, data)):
                for start, run in zip(starts.tolist(), data, strict=True):
                    self._fill(file, start, run)
        return data.reshape(-1)

    def _read_tensor(self, file: FileIO, name: str) -> Tensor:
        dtype, shape = self.describe(name)
        start, end = self._entries[name].data_offsets
        if start == end:
            return torch.empty(shape, dtype=dtype, device="cpu")
        data = self._read_bytes(file, self._data_start + start, end - start)
        tensor = torch.from_numpy(data).view(dtype).view(shape)
        if self._precise_divisors is None:
            return tensor
        return widen_divisor(name, tensor, self._precise_divisors)

    def _read_header(self, file: FileIO) -> Header:
        header_bytes = int.from_bytes(os.pread(file.fileno(), LENGTH_BYTES, 0), "little")
        self._data_start = LENGTH_BYTES + header_bytes
        data_bytes = os.fstat(file.fileno()).st_size - self._data_start
        if header_bytes > MAX_HEADER_BYTES or data_bytes < 0:
            raise DamagedHeaderError("the length of its header is wrong")
        text = self._read_bytes(file, LENGTH_BYTES, header_bytes).tobytes()
        self._check_unchanged(file)
        return parse_header(text, data_bytes)

    def _read_bytes(self, file: FileIO, start: int, num_bytes: int) -> NDArray[np.uint8]:
        # numpy asks for huge pages, with which a large array is filled faster.
        data = np.empty(num_bytes, np.uint8)
        self._fill(file, start, data)
        return data

    def _fill(self, file: FileIO, start: int, data: NDArray[np.uint8]) -> None:
        done = 0
        # One call reads at most 2 GiB, and on a network it may read less.
        while done < len(data):
            count = os.preadv(file.fileno(), [data[done:].data], start + done)
            if count == 0:
                raise self._changed()
            done += count

    @contextmanager
    def _open(self) -> Iterator[FileIO]:
        try:
            with FileIO(self.path) as file:
                self._check_unchanged(file)
                yield file
                self._check_unchanged(file)
        except (OSError, DamagedHeaderError) as error:
            raise ValueError(f"{self.path}: {_why_unreadable(self.path, error)}") from error

    def _check_unchanged(self, file: FileIO) -> None:
        stat = os.fstat(file.fileno())
        status = stat.st_ino, stat.st_size, stat.st_mtime_ns
        if self._first_status is None:
            self._first_status = status
        elif status != self._first_status:
            raise self._changed()

    def _changed(self) -> ValueError:
        return ValueError(f"{self.path} has changed while it was being read")


def _why_unreadable(path: Path, error: Exception) -> str:
    try:
        with path.open("rb") as opened:
            header = opened.read(_HEADER_BYTES)
    except OSError as failure:
        return str(failure.strerror)
    if _GIT_LFS_HEADER in header:
        return "it is a Git LFS pointer; fetch the file with `git lfs pull`"
    if header.startswith((_ZIP_HEADER, _PICKLE_HEADER)):
        return "it is a pickle, which is never loaded; save the weights as safetensors"
    return f"not a whole safetensors file ({error})"
