"""Safetensors files, for a rank that needs only its share of their tensors."""

from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from glowplug.checkpoints.gathering import is_scale_name
from glowplug.checkpoints.sources import SOURCE_FLOATS, FileSource
from glowplug.checkpoints.unread import unread


class ShareSource:
    """Gives matrices and their block scales as `UnreadTensor`s. Smaller tensors are read whole.

    Args:
        files: The checkpoint.
        validates_floats: Validation gets the values of float matrices, which are so read twice.
            Otherwise it gets zeros, and a NaN is found only when its layer is to be written.

    Attributes:
        bytes_read: What has been copied out of the files so far.
    """

    in_memory = False

    def __init__(self, files: FileSource, *, validates_floats: bool) -> None:
        self.names, self.config = files.names, files.config
        self.bytes_read = 0
        self._files = files
        self._validates_floats = validates_floats

    def read(self, names: Sequence[str], for_validation: bool = False) -> dict[str, Tensor]:
        tensors = self._files.read([name for name in names if not self._is_large(name)])
        self.bytes_read += sum(tensor.nbytes for tensor in tensors.values())
        for name in names:
            if name in tensors:
                continue
            if for_validation and self._has_stand_in(name):
                tensors[name] = self._files.zeros_like(name)
            else:
                tensors[name] = unread(*self._files.describe(name), partial(self._read_runs, name))
        return {name: tensors[name] for name in names}

    def _is_large(self, name: str) -> bool:
        # Scales of more than one byte are few, and parsing converts all of them.
        dtype, shape = self._files.describe(name)
        is_matrix = len(shape) >= 2 and prod(shape) > 1
        return is_matrix and (dtype.itemsize == 1 or not is_scale_name(name))

    def _has_stand_in(self, name: str) -> bool:
        if self._files.describe(name)[0] in SOURCE_FLOATS:
            return not self._validates_floats
        return self._files.holds_quantized_values(name)

    def _read_runs(self, name: str, starts: NDArray[np.int64], length: int) -> NDArray[np.uint8]:
        data = self._files.file_of(name).read_runs(name, starts, length)
        self.bytes_read += data.size
        return data
