"""What takes a weight's place while each rank keeps only a slice of its block."""

from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn


def refuse_use_of_slices(*args: Any, **kwargs: Any) -> NoReturn:
    # Not a TypeError, which operators such as `+=` would replace with a message of their own.
    raise RuntimeError(
        "the blocks are offloaded with a group, so this rank keeps only a slice of their weights, "
        "which cannot be read, written or saved. Call restore_blocks on all ranks first"
    )


class SlicedWeight(Tensor):
    """Has a weight's shape, strides and dtype. Any use of its values raises `RuntimeError`.

    A meta tensor would not do: a write to one is lost in silence, and some ops read one in silence.

    Attributes:
        block_key: The `key` of its block's `BlockSlice`.
        offset_bytes: Where the weight starts among the block's bytes.
        attributes: What libraries had set on the weight.
        kept_grad: The gradient that the weight had.
    """

    block_key: object
    offset_bytes: int
    attributes: dict[str, Any]
    kept_grad: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, weight: Tensor, block_key: object, offset_bytes: int) -> Self:
        stand_in = Tensor._make_wrapper_subclass(
            cls,
            weight.shape,
            strides=weight.stride(),
            dtype=weight.dtype,
            device=weight.device,
            requires_grad=weight.requires_grad,
        )
        vars(stand_in).update(vars(weight))
        stand_in.block_key = block_key
        stand_in.offset_bytes = offset_bytes
        stand_in.attributes = dict(vars(weight))
        stand_in.kept_grad = weight.grad if weight.is_leaf else None
        # This is how `isinstance` knows a parameter of a tensor subclass.
        vars(stand_in)["_is_param"] = isinstance(weight, nn.Parameter)
        return stand_in

    def with_values(self, values: Tensor, *, requires_grad: bool) -> Tensor:
        """Return `values` as the kind of tensor that the weight was, with its attributes."""
        if isinstance(self, nn.Parameter):
            values = nn.Parameter(values, requires_grad)
        vars(values).update(self.attributes)
        return values

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SlicedWeight({list(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "SlicedWeight":
        """Nothing writes to the slices, so a copy of a model shares them."""
        twin = SlicedWeight(self, self.block_key, self.offset_bytes)
        twin.attributes = dict(self.attributes)
        return twin

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tensor:
        # A layer describes its state dict by meta copies of its buffers.
        kwargs = kwargs or {}
        if op is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("meta"):
            return torch.empty(args[0].shape, dtype=kwargs.get("dtype"), device="meta")
        refuse_use_of_slices()

    # torch does not send the following through `__torch_dispatch__`.

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        # When torch moves a model, it assigns each parameter that stays to itself.
        if values is not self:
            refuse_use_of_slices()

    data_ptr = untyped_storage = tolist = numpy = refuse_use_of_slices
    __reduce_ex__ = __dlpack__ = refuse_use_of_slices
