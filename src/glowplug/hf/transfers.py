"""Copies between the host and the device that do not make the host wait for queued work."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload_into(destination: Tensor, values: NDArray[Any]) -> None:
    """Queue a copy of `values`, which the caller may change as soon as this returns."""
    source = torch.from_numpy(values)
    if destination.is_cuda:
        # Each copy gets a pinned buffer of its own from torch's cache. torch hands that buffer out
        # again only once the copy has run, so the host may be any number of steps ahead.
        source = source.pin_memory()
    destination.copy_(source, non_blocking=True)


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Return a new tensor on `device`, into which a copy of `values` is queued."""
    destination = torch.empty_like(torch.from_numpy(values), device=device)
    upload_into(destination, values)
    return destination


class Download:
    """A queued copy of a tensor to the host. Work that is queued later does not delay it."""

    def __init__(self, source: Tensor) -> None:
        # From a GPU, this goes to pinned memory.
        self._copy = source.to("cpu", non_blocking=source.is_cuda, copy=True)
        self._done = None
        if source.is_cuda:
            self._done = torch.cuda.current_stream(source.device).record_event()

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._copy
