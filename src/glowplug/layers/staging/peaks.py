"""Find the largest magnitudes of a layer's new tensors, with one wait for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from glowplug._util.checks import dtype_name
from glowplug.layers.storage import Peaks


def matrix_peaks(tensors: Sequence[Tensor]) -> list[Peaks]:
    """Return the largest magnitude of each matrix, or vector, on the host. NaN counts as largest.

    A result has one entry for a vector or a matrix, and one for each matrix of a stack. Meta
    tensors have no values, and give zeros.
    """
    peaks = [np.zeros(len(tensor) if tensor.ndim == 3 else 1) for tensor in tensors]
    for device in {tensor.device for tensor in tensors if not tensor.is_meta}:
        indices = [index for index, tensor in enumerate(tensors) if tensor.device == device]
        on_device = [_peaks_on_device(tensors[index]).reshape(-1) for index in indices]
        joined = on_device[0] if len(on_device) == 1 else torch.cat(on_device)
        numbers = iter(joined.tolist())
        for index in indices:
            peaks[index] = np.fromiter(numbers, np.float64, count=len(peaks[index]))
    return peaks


def row_peaks(tensor: Tensor) -> Peaks:
    """Return the largest magnitude of each row on the host, as a vector."""
    if tensor.is_meta:
        return np.zeros(tensor.shape[:-1]).reshape(-1)
    values = without_repeats(tensor.detach())
    peaks = torch.maximum(values.amax(-1), -values.amin(-1)).cpu().double()
    return peaks.expand(tensor.shape[:-1]).reshape(-1).numpy()


def _peaks_on_device(tensor: Tensor) -> Tensor:
    """Reduce each matrix or vector to its largest magnitude, without the copy that `abs` makes."""
    values = without_repeats(tensor.detach())
    dims = (-2, -1) if tensor.ndim > 1 else (-1,)
    if tensor.is_cpu:
        # On a CPU, the norm takes about ten times as long as these two passes.
        peaks = torch.maximum(values.amax(dims), -values.amin(dims))
    else:
        peaks = torch.linalg.vector_norm(values, torch.inf, dims)
    return peaks.expand(tensor.shape[:-2])


def without_repeats(tensor: Tensor) -> Tensor:
    """Return a view in which each expanded dimension has size 1.

    Validation often gets one expanded number in place of a matrix: see `Source.read`. On a CPU,
    reducing all of that takes many times as long as reducing the real matrix.
    """
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())]


def check_finite(name: str, peaks: Peaks, dtype: torch.dtype | None = None) -> None:
    """Raise `ValueError` unless the values are finite, and stay so if they are cast to `dtype`."""
    peak = float(peaks.max())
    if not np.isfinite(peak):
        raise ValueError(f"{name} holds NaN or infinity")
    if dtype is None or peak <= torch.finfo(dtype).max:
        return
    # A number just above the largest still rounds down to it.
    if torch.tensor(peak, dtype=torch.float64, device="cpu").to(dtype).isinf():
        raise ValueError(
            f"{name} holds a value of magnitude {peak:.6g}, which overflows {dtype_name(dtype)}"
        )
