"""Layers that may have no tensors at all, and must still follow their model to another device."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import torch

from glowplug._util.checks import check_device
from glowplug.layers.base import SpecT, TensorConversion
from glowplug.layers.stateful import StatefulLayer
from glowplug.selection import BackendChoice


class AnchoredLayer(StatefulLayer[SpecT]):
    """Has an empty buffer, `anchor`, by which tools that look at its tensors find its device.

    Args:
        spec: The layer's spec.
        backend: The requested back end.
        device: Defaults to torch's default.
        tensors: The layer's packed tensors, by name, as `check_tensors` takes them.
    """

    def __init__(
        self,
        spec: SpecT,
        backend: BackendChoice,
        device: torch.device | str | int | None,
        *,
        tensors: Mapping[str, Any],
    ) -> None:
        anchor = _new_anchor(None if device is None else check_device(device))
        super().__init__(spec, backend, anchor.device)
        self.register_buffer("anchor", anchor, persistent=False)
        # If the requested back ends refuse, say so now and not at the first call.
        self.select_for_storage(spec, anchor.device)
        self.load_tensors(tensors, anchor.device, assign=True)

    def load_tensors(
        self, tensors: Mapping[str, Any], device: torch.device, *, assign: bool
    ) -> None:
        super().load_tensors(tensors, device, assign=assign)
        if assign:
            self.anchor = _new_anchor(device)

    def _apply(self, fn: TensorConversion, recurse: bool = True) -> Self:
        if self._device.type == "meta" and not self.packed_names:
            # No state dict holds anything of this layer, so only a move can take it off the meta
            # device. torch refuses to copy the anchor from there, so make a new one.
            with suppress(NotImplementedError):
                return super()._apply(fn, recurse)
            device = fn(torch.empty(0, device="cpu")).device
            self.load_tensors({}, device, assign=True)
        return super()._apply(fn, recurse)


def _new_anchor(device: torch.device | None) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=device)
