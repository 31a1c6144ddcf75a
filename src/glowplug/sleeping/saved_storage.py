"""The bytes behind a sleeping model's tensors: copied to the host, dropped, or left in place."""

import weakref

import torch
from torch import Tensor, UntypedStorage

from glowplug._util.pinned_memory import piece_sizes


class SavedStorage:
    """One storage, which tied weights and views share.

    It is never freed by force, which would leave any other tensor on it dangling. The model only
    lets go of it. If it is still alive after that, something else uses it, and it stays as it is.

    Attributes:
        is_reloadable: A full reload writes all of it that matters.
        is_dropped: Its values have been given up.
        is_held: Something outside the model has kept it from being freed.
    """

    def __init__(self, storage: UntypedStorage, *, is_reloadable: bool) -> None:
        self.device = storage.device
        self.nbytes = storage.nbytes()
        self.is_reloadable = is_reloadable
        self.is_dropped = False
        self.is_held = False
        self._storage_ref = weakref.ref(storage)
        self._host_pieces: list[Tensor] = []

    @property
    def host_bytes(self) -> int:
        return sum(map(len, self._host_pieces))

    def copy_to_host(self, storage: UntypedStorage) -> None:
        """Queue the copy. It is complete once the device has been synchronized."""
        if self.device.type == "meta":
            return
        pin = self.device.type == "cuda"
        for piece in _as_bytes(storage).split(piece_sizes(self.nbytes)):
            host_piece = _host_buffer(len(piece), pin=pin)
            self._host_pieces.append(host_piece.copy_(piece, non_blocking=pin))

    def drop(self) -> None:
        self.is_dropped = True
        self.free_host_copy()

    def free_host_copy(self) -> None:
        self._host_pieces = []

    def if_alive(self) -> UntypedStorage | None:
        return self._storage_ref()

    def restore(self) -> UntypedStorage:
        """Return the storage on its device: the old one if it is alive, and else a new one."""
        storage = self.if_alive()
        if storage is not None:
            return storage
        data = torch.empty(self.nbytes, dtype=torch.uint8, device=self.device)
        if self._host_pieces:
            pieces = data.split(piece_sizes(self.nbytes))
            for piece, host_piece in zip(pieces, self._host_pieces, strict=True):
                piece.copy_(host_piece, non_blocking=data.is_cuda)
        else:
            # Capturing graphs runs the kernels before the reload, so they must not find NaN.
            data.zero_()
        storage = data.untyped_storage()
        self._storage_ref = weakref.ref(storage)
        return storage


def _host_buffer(nbytes: int, *, pin: bool) -> Tensor:
    """torch caches pinned memory when it is freed, so only the first sleep has to pin any."""
    try:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=pin)
    except RuntimeError:
        if not pin:
            raise
    # The system limits pinned memory. Ordinary memory is only slower to copy.
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
