"""Hold the tensors of a stream that cannot be written yet."""

from collections.abc import Iterable

from torch import Tensor


class WaitingTensors:
    """Copies of tensors, since senders reuse their buffers.

    Most streams send a layer's tensors one after the other. So those of the layer that came last
    stay on their device, and move to the host only when another layer begins to wait.
    """

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._latest_layer: str | None = None
        self._on_device: list[str] = []

    def add(self, name: str, tensor: Tensor, layer_path: str | None = None) -> None:
        """Keep a copy. Without a `layer_path`, it goes to the host at once."""
        if layer_path is None:
            self._tensors[name] = _to_host(tensor, copy=True)
            return
        if layer_path != self._latest_layer:
            self.move_to_host()
            self._latest_layer = layer_path
        self._tensors[name] = tensor.clone()
        self._on_device.append(name)

    def move_to_host(self) -> None:
        """Move whatever is still on a device."""
        for name in self._on_device:
            if name in self._tensors:
                self._tensors[name] = _to_host(self._tensors[name], copy=False)
        self._on_device = []

    def take(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Return and forget those of `names` that are waiting."""
        return {name: self._tensors.pop(name) for name in names if name in self._tensors}

    def take_all(self) -> dict[str, Tensor]:
        return self.take(list(self._tensors))


def _to_host(tensor: Tensor, *, copy: bool) -> Tensor:
    return tensor if tensor.is_meta else tensor.to("cpu", copy=copy)
