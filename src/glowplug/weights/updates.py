"""A checked change to one tensor or layer, which has not been written yet."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from glowplug._util.checks import dtype_name
from glowplug.layers import PagedAttention
from glowplug.layers.stateful import STATE_VERSION, StatefulLayer
from glowplug.weights.names import STATE, Slot, Target, join
from glowplug.weights.shards import Shard
from glowplug.weights.stored import FLOATS, Stored, check_float


@dataclass(frozen=True)
class Terms:
    """device: where targets on the meta device are to get their storage."""

    shard: Shard
    partial: bool
    device: torch.device | None


class Update(ABC):
    """To make one is to validate it.

    missing: names that a full reload needs and the source lacks.
    mismatch: why the target's storage cannot hold the new weights.
    unused: names that were given and are not needed.
    """

    def __init__(self, target: Target, terms: Terms) -> None:
        self.missing: list[str] = []
        self.unused: list[str] = []
        self.mismatch: str | None = None
        self.device = target.device if isinstance(target, Tensor) else target._home
        self.creates = self.device.type == "meta" and terms.device is not None
        if self.creates and terms.device is not None:
            self.device = terms.device

    @abstractmethod
    def write(self) -> None: ...


class TensorUpdate(Update):
    """split: the dimension, from the end, that is sharded. With `zero`, it is to hold zeros."""

    def __init__(
        self, path: str, target: Tensor, given: Stored | None, terms: Terms, zero: bool
    ) -> None:
        super().__init__(target, terms)
        self.split: int | None = None
        if given is None:
            self.missing.append(path)
            return
        name, tensor = given.prefix, given.tensors[""]
        if target.dtype in FLOATS:
            check_float(name, tensor)
        elif tensor.dtype != target.dtype:
            wanted, found = dtype_name(target.dtype), dtype_name(tensor.dtype)
            raise TypeError(f"{name} must be {wanted}, got {found}")
        if hasattr(target, "full_tensor"):
            raise TypeError(f"the model's {path} is a DTensor, which cannot be reloaded")
        if self.creates and weakref.getweakrefs(target):
            raise ValueError(f"{path} cannot be given storage while weak references to it exist")
        self.split = (terms.shard.cut(name, tensor.shape, target.shape) or [None])[0]
        tensor = terms.shard.take(name, tensor, target.shape)
        self._target, self._tensor = target, torch.zeros_like(tensor) if zero else tensor

    def write(self) -> None:
        target = self._target
        if self.creates:
            new = torch.empty_like(target, device=self.device)
            if isinstance(target, torch.nn.Parameter):
                new = torch.nn.Parameter(new, target.requires_grad)
            # The object stays the same, so tied weights stay tied.
            vars(new).update(vars(target))
            torch.utils.swap_tensors(target, new)
        with torch.inference_mode():
            target.copy_(self._tensor)


class AttentionUpdate(Update):
    """A trainer has no KV scales, so those that a source leaves out stay as they are."""

    def __init__(
        self, path: str, layer: PagedAttention, given: Mapping[Slot, Stored], terms: Terms
    ) -> None:
        super().__init__(layer, terms)
        self._layer, own = layer, layer.packed_tensors()
        self._state: dict[str, Tensor] = {}
        for (part, _), stored in given.items():
            name, tensor = stored.prefix, stored.tensors[""]
            fields = ("k_scale", "v_scale") if part == "kv_scale" else (part,)
            if part == STATE:
                if not tensor.is_meta and tensor.tolist() != STATE_VERSION:
                    raise ValueError(f"{name} must be {STATE_VERSION} for this release to read it")
            elif fields[0] in own:
                if part == "sinks":
                    tensor = terms.shard.take(name, tensor, own[part].shape)
                try:
                    self._state |= layer._checked(dict.fromkeys(fields, tensor))
                except (TypeError, ValueError) as error:
                    raise type(error)(f"{name}: {error}") from error
            elif part == "sinks":
                raise ValueError(f"{name}: the layer has no sinks")
            else:
                self.unused.append(name)
        self.keeps_scales = "k_scale" in own and self._state.keys() <= {"sinks"}
        if self.creates:
            layer._first_selection(layer.spec, self.device)
        if "sinks" in own and "sinks" not in self._state:
            self.missing.append(join(path.rpartition(".")[0], "sinks"))

    def write(self) -> None:
        if self.creates:
            state = {name: self._state.get(name, 1.0) for name in self._layer.packed_names}
            self._layer._load(state, self.device, assign=True)
        else:
            self._layer._overwrite(self._state)


def back_up(target: Target) -> Callable[[], None]:
    """Copy a target's values to the host, and return what puts them back."""
    layer = target if isinstance(target, StatefulLayer) else None
    tensors = [target] if isinstance(target, Tensor) else list(target.packed_tensors().values())
    copies = [(t, t.detach().to("cpu", copy=True)) for t in tensors if not t.is_meta]
    attributes = {} if layer is None else {**vars(layer), "_buffers": dict(layer._buffers)}

    def restore() -> None:
        with torch.inference_mode():
            for tensor, copy in copies:
                tensor.copy_(copy)
        if layer is not None:
            vars(layer).update(attributes)

    return restore
