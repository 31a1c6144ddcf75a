"""Brings each block's weights into a device slot while the block before it runs."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from glowplug.blocks import host
from glowplug.blocks.trees import map_leaves, tensors_in


@dataclass
class _Block:
    """tensors: the host's, which `views` mirror in the block's slot. places: their identities.

    versions: those of `views` when the block's last call began.
    """

    module: Callable[[], nn.Module | None]
    resident: frozenset[str]
    tensors: list[Tensor] = field(default_factory=list)
    places: list[tuple[Any, ...]] | None = None
    views: list[Tensor] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)


@dataclass
class _Slot:
    """filled, drained: events after the last copy into `memory`, and after its last reader.

    holds: the block that was copied and has not run since, with its tensors' versions.
    """

    memory: Tensor
    filled: Any
    drained: Any
    holds: tuple[int, list[int]] | None = None


def _places(weights: list[host.Weight]) -> list[tuple[Any, ...]]:
    return [(id(t), t.data_ptr(), t.shape, t.dtype) for t in (each.tensor for each in weights)]


def _refuse_backward(grad: Tensor) -> None:
    raise RuntimeError("offloaded blocks have no backward pass: their slots hold other weights now")


class Streamer:
    """Block `i` runs from slot `i % count`, while the next `count - 1` blocks are copied.

    A copy serves one call, and none is kept for the next pass over the blocks. A write between
    passes is therefore seen even if it goes through `.data`, which leaves no trace.
    """

    def __init__(
        self,
        blocks: Sequence[tuple[nn.Module, frozenset[str]]],
        device: torch.device,
        count: int,
        pin: bool,
    ) -> None:
        self._blocks = [_Block(weakref.ref(module), resident) for module, resident in blocks]
        self._indices = {id(module): index for index, (module, _) in enumerate(blocks)}
        self._device, self._count, self._pin = device, min(count, len(blocks)), pin
        self._slots: list[_Slot] = []
        self._stream: Any = None
        self._lock = threading.RLock()
        self._running: int | None = None
        self._last = -1

    def __getstate__(self) -> tuple[Any, ...]:
        blocks = [
            (m, block.resident) for block in self._blocks if (m := block.module()) is not None
        ]
        return blocks, self._device, self._count, self._pin

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Streamer.__init__(self, *state)

    @property
    def _api(self) -> Any:
        """`torch.cpu` has the same streams and events, which do nothing."""
        return torch.cuda if self._device.type == "cuda" else torch.cpu

    def prepare(self) -> None:
        """Move all weights to the host, and only then take the device memory for the slots."""
        api, sizes = self._api, [0] * self._count
        self._stream = torch.cuda.Stream(self._device) if api is torch.cuda else api.Stream()
        for index, block in enumerate(self._blocks):
            if (module := block.module()) is not None:
                weights = host.settle(host.weights_of(module, block.resident), self._pin)
                size = sum(map(host.padded_bytes, host.distinct(weights)))
                sizes[index % self._count] = max(sizes[index % self._count], size)
        self._slots = [self._new_slot(size) for size in sizes]

    def _new_slot(self, size: int) -> _Slot:
        with torch.inference_mode(False):
            memory = torch.empty(size, dtype=torch.uint8, device=self._device)
        slot = _Slot(memory, self._api.Event(), self._api.Event())
        # Work that is still queued may use this memory under its former owner's name.
        slot.drained.record(self._api.current_stream(self._device))
        if memory.is_cuda:
            memory.record_stream(self._stream)
        return slot

    def _fetch(self, index: int) -> list[host.Weight]:
        """Start copying a block to its slot, unless its present values are on their way."""
        block, at = self._blocks[index], index % self._count
        if (module := block.module()) is None:
            return []
        weights = host.weights_of(module, block.resident)
        if block.places != _places(weights):
            weights = host.settle(weights, self._pin)
            block.tensors = host.distinct(weights)
            if (size := sum(map(host.padded_bytes, block.tensors))) > len(self._slots[at].memory):
                for other in self._blocks[at :: self._count]:
                    other.places, other.views = None, []
                self._slots[at] = self._new_slot(size)
            block.views = host.views_like(block.tensors, self._slots[at].memory)
            block.places, self._slots[at].holds = _places(weights), None
        slot, wanted = self._slots[at], (index, [tensor._version for tensor in block.tensors])
        if slot.holds != wanted:
            slot.holds = None
            with self._api.stream(self._stream):
                slot.drained.wait(self._stream)
                for view, tensor in zip(block.views, block.tensors, strict=True):
                    view.copy_(tensor, non_blocking=True)
                slot.filled.record(self._stream)
            slot.holds = wanted
        return weights

    @torch.compiler.disable
    def _enter(self, index: int, swapped: list[tuple[host.Weight, Tensor]]) -> None:
        """Point the block at its slot. `swapped` gets each change as it is made."""
        if not self._slots:
            self.prepare()
        if index <= self._last:
            for slot in self._slots:
                slot.holds = None
        self._last = index
        with torch.inference_mode(False), torch.no_grad():
            weights = self._fetch(index)
            for ahead in range(index + 1, min(index + self._count, len(self._blocks))):
                self._fetch(ahead)
        block, slot = self._blocks[index], self._slots[index % self._count]
        stream, slot.holds = self._api.current_stream(self._device), None
        slot.filled.wait(stream)
        if slot.memory.is_cuda:
            slot.memory.record_stream(stream)
        block.versions = [view._version for view in block.views]
        views = dict(zip(map(id, block.tensors), block.views, strict=True))
        for weight in weights:
            view = views[id(weight.tensor)]
            # Autocast would keep a device copy of each weight that requires gradients.
            view.requires_grad = weight.tensor.requires_grad and torch.is_grad_enabled()
            swapped.append((weight, view))
            weight.table[weight.name] = view

    @staticmethod
    def _keep_writes(block: _Block) -> None:
        """Copy back the weights that the call has changed in place."""
        for view, tensor, version in zip(block.views, block.tensors, block.versions, strict=True):
            if view._version != version and not view.is_meta:
                with torch.no_grad():
                    tensor.copy_(view)

    @torch.compiler.disable
    def _leave(self, index: int, swapped: list[tuple[host.Weight, Tensor]]) -> None:
        for weight, view in swapped:
            if weight.table.get(weight.name) is view:
                weight.table[weight.name] = weight.tensor
        if swapped:
            self._keep_writes(self._blocks[index])
            slot = self._slots[index % self._count]
            slot.drained.record(self._api.current_stream(self._device))
            # The caller may write to the host's copy next. This block's work is queued by now, so
            # the device stays busy during the wait.
            slot.filled.synchronize()

    @torch.compiler.disable
    def _detach(self, index: int, output: Any) -> Any:
        """Let nothing of the output depend on the slot, which the next blocks overwrite."""
        storage = self._slots[index % self._count].memory.untyped_storage()

        def in_slot(leaf: Any) -> bool:
            plain = type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided
            return plain and leaf.untyped_storage() is storage

        if any(map(in_slot, tensors := tensors_in(output))):
            output = map_leaves(lambda leaf: leaf.clone() if in_slot(leaf) else leaf, output)
            tensors = tensors_in(output)
        for tensor in tensors:
            if tensor.grad_fn is not None:
                tensor.register_hook(_refuse_backward)
        return output

    @torch.compiler.disable(recursive=False)
    def run(self, module: nn.Module, call: Callable[[], Any]) -> Any:
        """Return `call()`, during which the weights of the block `module` are on the device."""
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "offloaded blocks cannot be captured in a CUDA graph; call restore_blocks first"
            )
        index = self._indices[id(module)]
        swapped: list[tuple[host.Weight, Tensor]] = []
        with self._lock:
            if self._running == index:
                return call()
            if self._running is not None:
                raise RuntimeError("an offloaded block cannot call another: they share slots")
            try:
                self._running = index
                self._enter(index, swapped)
                return self._detach(index, call())
            finally:
                self._running = None
                self._leave(index, swapped)
