"""One safetensors file, whose header is parsed once and whose tensors are read one by one.

The safetensors library checks the header. Its reader is of no use for the tensors: opening a file
parses the whole header, and an open file takes a descriptor or keeps all that was read mapped in
memory. Here a tensor is copied to memory of its own, which is free again once the tensor is.

The file is never mapped. If a trainer truncated it meanwhile, that would end the process.
"""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from glowplug._util.files import naming
from glowplug.checkpoints.divisors import read_precise_divisors, widen_divisor

# A file starts with the length of its header.
_LENGTH_BYTES = 8
# The library refuses longer headers.
_MAX_HEADER_BYTES = 100_000_000
_METADATA_KEY = "__metadata__"
_DTYPES = {
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
}

# How files begin that are often mistaken for safetensors, and how much of a file shows that.
_GIT_LFS_HEADER = b"version https://git-lfs."
_ZIP_HEADER = b"PK\x03\x04"
_PICKLE_HEADER = b"\x80\x02"
_HEADER_BYTES = 32

# A tensor's dtype as the header names it, its first byte in the file, its size and its shape.
_Entry = tuple[str, int, int, tuple[int, ...]]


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
            self._check_unchanged(file)
            with _open_copy(header, os.fstat(file.fileno()).st_size) as checked:
                self.names: list[str] = checked.keys()
                with naming(path):
                    self._precise_divisors = read_precise_divisors(checked.metadata())
        self._entries = _parse_header(header)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def describe(self, name: str) -> tuple[torch.dtype, tuple[int, ...]]:
        """Return a tensor's dtype and shape, without reading it."""
        dtype_name, _, _, shape = self._entries[name]
        if dtype_name not in _DTYPES:
            raise ValueError(f"{self.path}: {name} is {dtype_name}, for which torch has no dtype")
        dtype = _DTYPES[dtype_name]
        if dtype == torch.float4_e2m1fn_x2:
            # The header counts numbers, and torch counts pairs of them.
            if shape[-1] % 2:
                raise ValueError(f"{self.path}: the rows of {name} end within a byte")
            shape = (*shape[:-1], shape[-1] // 2)
        return dtype, shape

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        with self._open() as file:
            return {name: self._read_tensor(file, name) for name in names}

    def _read_tensor(self, file: FileIO, name: str) -> Tensor:
        dtype, shape = self.describe(name)
        _, start, num_bytes, _ = self._entries[name]
        if num_bytes == 0:
            return torch.empty(shape, dtype=dtype, device="cpu")
        data = self._read_bytes(file, start, num_bytes)
        tensor = torch.from_numpy(data).view(dtype).view(shape)
        if self._precise_divisors is None:
            return tensor
        return widen_divisor(name, tensor, self._precise_divisors)

    def _read_header(self, file: FileIO) -> bytes:
        """Return the header with its length in front, or less if that length is wrong."""
        length = os.pread(file.fileno(), _LENGTH_BYTES, 0)
        num_bytes = int.from_bytes(length, "little")
        if num_bytes > min(_MAX_HEADER_BYTES, os.fstat(file.fileno()).st_size - _LENGTH_BYTES):
            return length
        return length + self._read_bytes(file, _LENGTH_BYTES, num_bytes).tobytes()

    def _read_bytes(self, file: FileIO, start: int, num_bytes: int) -> NDArray[np.uint8]:
        # numpy asks for huge pages, with which a large array is filled faster.
        data = np.empty(num_bytes, np.uint8)
        done = 0
        # One call reads at most 2 GiB, and on a network it may read less.
        while done < num_bytes:
            count = os.preadv(file.fileno(), [data[done:].data], start + done)
            if count == 0:
                raise self._changed()
            done += count
        return data

    @contextmanager
    def _open(self) -> Iterator[FileIO]:
        try:
            with FileIO(self.path) as file:
                self._check_unchanged(file)
                yield file
                self._check_unchanged(file)
        except (OSError, SafetensorError) as error:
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


@contextmanager
def _open_copy(header: bytes, file_size: int) -> Iterator[Any]:
    """Have the library open a copy of the file. Its tensors are a hole, which takes no memory."""
    with _nameless_file() as copy:
        copy.write(header)
        copy.truncate(file_size)
        with safe_open(f"/proc/self/fd/{copy.fileno()}", "numpy") as checked:
            yield checked


def _nameless_file() -> BinaryIO:
    # Builds of Python for an old glibc, such as some of conda's, lack this function.
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("safetensors header"), "wb")
    return tempfile.TemporaryFile()


def _parse_header(header: bytes) -> dict[str, _Entry]:
    """Parse a header that the safetensors library has accepted."""
    fields = json.loads(header[_LENGTH_BYTES:])
    fields.pop(_METADATA_KEY, None)
    entries = {}
    for name, entry in fields.items():
        start, end = entry["data_offsets"]
        entries[name] = entry["dtype"], len(header) + start, end - start, tuple(entry["shape"])
    return entries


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
