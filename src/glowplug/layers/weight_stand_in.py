"""What `Linear.weight` is: a tensor that has a shape, a dtype and a device, but no values.

Libraries such as PEFT ask a linear layer's `weight` where to put their own tensors. A meta tensor
would send those to the meta device. A decoded copy would take writes, and lose them in silence.
"""

from typing import Any, NoReturn, Self

import torch
from torch import Tensor

_aten = torch.ops.aten
# These make a new tensor, and read nothing from their first argument but its description.
_FACTORIES = (
    _aten.empty_like,
    _aten.zeros_like,
    _aten.ones_like,
    _aten.new_empty,
    _aten.new_zeros,
    _aten.new_ones,
    _aten.new_full,
)


def refuse_use_of_weight(action: str) -> NoReturn:
    """Raise the error for code that reads or writes the values of `Linear.weight`."""
    # Not a TypeError, which operators such as `+=` would replace with a message of their own.
    raise RuntimeError(
        f"the weight of a Glowplug Linear is packed, so `weight` has only a shape, a dtype and a "
        f"device, and cannot be used for {action}. To read the values, call "
        "`layer.unpack()['weight'].dequantize()`; to change them, use `WeightManager.reload`; to "
        "keep a layer dense, name it in `ignore=`. With PEFT, this rules out merging, DoRA, and "
        "initialisations that read the weight, such as PiSSA: run a plain LoRA adapter unmerged, "
        "or merge it into the dense model and quantize the result"
    )


class TracedStandIn:
    """What `torch.compile` gets in place of a `WeightStandIn`, which it cannot make."""

    def __init__(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, device

    def __getattr__(self, name: str) -> Any:
        # After a graph break, code that wants more than the description runs on this object.
        return getattr(WeightStandIn((self.shape[0], self.shape[1]), self.dtype, self.device), name)

    @classmethod
    def __torch_function__(cls, function: Any, *others: Any, **keywords: Any) -> NoReturn:
        refuse_use_of_weight(function.__name__)


class WeightStandIn(Tensor):
    """Describes a packed weight. Whatever would read or write its values raises `RuntimeError`.

    Attributes:
        layer_id: The `id` of the layer whose weight it is.
    """

    layer_id: int | None = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    # transformers' initialisers leave such a tensor alone.
    _is_hf_initialized = True

    @staticmethod
    def __new__(cls, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op.overloadpacket not in _FACTORIES:
            refuse_use_of_weight(str(op.overloadpacket))
        weight, *others = args
        like = torch.empty((), dtype=weight.dtype, device=weight.device).expand(weight.shape)
        return op(like, *others, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightStandIn({list(self.shape)}, {self.dtype}, {self.device})"

    # torch does not send the following through `__torch_dispatch__`.

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        refuse_use_of_weight("an assignment")

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            refuse_use_of_weight("training")
        return self

    def data_ptr(self) -> NoReturn:
        refuse_use_of_weight("data_ptr")

    def tolist(self) -> NoReturn:
        refuse_use_of_weight("tolist")

    def numpy(self, *, force: bool = False) -> NoReturn:
        refuse_use_of_weight("numpy")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refuse_use_of_weight("saving")

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        refuse_use_of_weight("a copy")
