"""What takes a tensor's place while its model sleeps."""

import weakref
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from glowplug.errors import AsleepError
from glowplug.sleeping.saved_storage import SavedStorage


class SavedTensor:
    """All that is needed to make a tensor again, or to find it if it has stayed alive."""

    def __init__(self, tensor: Tensor, storage: SavedStorage) -> None:
        self.storage = storage
        self._tensor_ref = weakref.ref(tensor)
        self._type = type(tensor)
        self._dtype = tensor.dtype
        self._view = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._is_inference = tensor.is_inference()
        self._requires_grad = tensor.requires_grad
        # Libraries set attributes on parameters.
        self._attributes = dict(vars(tensor))
        self._survivor: object = None

    def hold_if_alive(self) -> None:
        """Call this once the model has let go. What is still alive then must last until `wake`.

        Its other owner may write to it, so a copy on the host would go out of date.
        """
        tensor = self._tensor_ref()
        self._survivor = self.storage.if_alive() if tensor is None else tensor
        if self._survivor is not None:
            self.storage.is_held = True
            self.storage.free_host_copy()

    def restore(self, *, requires_grad: bool) -> Tensor:
        """Return the old tensor if it is alive, and otherwise one just like it."""
        tensor = self._tensor_ref()
        if tensor is None:
            tensor = self._rebuild()
            self._tensor_ref = weakref.ref(tensor)
        if requires_grad != self._requires_grad:
            tensor.requires_grad_(requires_grad)
        return tensor

    def _rebuild(self) -> Tensor:
        storage = self.storage.restore()
        # `torch.compile` would compile again for a tensor of the other mode.
        with torch.inference_mode(self._is_inference):
            data = torch.empty(0, dtype=self._dtype, device=storage.device)
            data.set_(storage, *self._view)
            tensor = Tensor._make_subclass(self._type, data, self._requires_grad)
        vars(tensor).update(self._attributes)
        return tensor


class SleepingTensor(Tensor):
    """Has a tensor's shape, dtype and device. Any use of its values raises `AsleepError`.

    A meta tensor would not do: it would change `model.device`, and some ops take one in silence.
    """

    saved: SavedTensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, tensor: Tensor, storage: SavedStorage) -> Self:
        stand_in = Tensor._make_wrapper_subclass(
            cls,
            tensor.shape,
            dtype=tensor.dtype,
            device=tensor.device,
            requires_grad=tensor.requires_grad,
        )
        stand_in.saved = SavedTensor(tensor, storage)
        # This is how `isinstance` knows a parameter of a tensor subclass.
        vars(stand_in)["_is_param"] = isinstance(tensor, nn.Parameter)
        return stand_in

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SleepingTensor({list(self.shape)}, {self.dtype}, {self.device})"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise AsleepError

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> NoReturn:  # type: ignore[override]
        raise AsleepError

    # torch does not send these through `__torch_dispatch__`.
    data = property(_refuse, _refuse)  # type: ignore[assignment]
    data_ptr = untyped_storage = tolist = numpy = _refuse
    __reduce_ex__ = __deepcopy__ = __dlpack__ = _refuse
