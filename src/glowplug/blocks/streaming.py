"""Copy each block's weights into a device slot while the block before it runs."""

import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from glowplug._util.memory_holders import MemoryHolder, add_holder
from glowplug.blocks.host_weights import (
    BlockWeight,
    distinct_tensors,
    is_plain,
    move_to_host,
    slot_bytes,
    views_in_slot,
    weights_of,
)
from glowplug.blocks.trees import map_leaves, tensors_in
from glowplug.weights.failure import is_asleep

# The blocks in the order that they run, each with the paths of its weights that stay on the device.
ResidentPaths = Mapping[nn.Module, frozenset[str]]
# The weights of the running block, each with the view that has been put in its place.
Swapped = list[tuple[BlockWeight, Tensor]]


@dataclass
class _Block:
    """An offloaded block.

    Attributes:
        host_tensors: Its weights on the host, each tensor once.
        views: For each of those, its counterpart in the block's slot.
        fingerprint: Identifies the tensors that `views` were laid out for, or is None if the views
            are to be laid out again.
        view_versions: The version counters of `views` when the block's last call began.
    """

    module_ref: Callable[[], nn.Module | None]
    resident_paths: frozenset[str]
    host_tensors: list[Tensor] = field(default_factory=list)
    views: list[Tensor] = field(default_factory=list)
    fingerprint: list[tuple[Any, ...]] | None = None
    view_versions: list[int] = field(default_factory=list)

    def weights(self) -> list[BlockWeight]:
        module = self.module_ref()
        return [] if module is None else weights_of(module, self.resident_paths)

    def host_versions(self) -> list[int]:
        return [tensor._version for tensor in self.host_tensors]


@dataclass
class _Slot:
    """Device memory for one block at a time.

    Attributes:
        copy_done: An event after the last copy into `memory`.
        compute_done: An event after the last kernel that reads `memory`.
        prefetched: The index of the block that was copied here and has not run since, and the
            version counters that its host tensors had then.
    """

    memory: Tensor
    copy_done: Any
    compute_done: Any
    prefetched: tuple[int, list[int]] | None = None


class WeightStreamer(MemoryHolder):
    """Runs block `i` from slot `i % num_slots`, while the next `num_slots - 1` blocks are copied.

    A copy serves one call, and none is kept for the next pass over the blocks. A write between
    passes is therefore seen even if it goes through `.data`, which changes no version counter.
    """

    def __init__(
        self, blocks: ResidentPaths, device: torch.device, *, num_slots: int, pin: bool
    ) -> None:
        self._blocks = [_Block(weakref.ref(module), paths) for module, paths in blocks.items()]
        self._index_by_module_id = {id(module): index for index, module in enumerate(blocks)}
        self._device = device
        self._num_slots = min(num_slots, len(blocks))
        self._pin = pin
        # `prepare` makes these two.
        self._slots: list[_Slot] = []
        self._copy_stream: Any = None
        self._lock = threading.RLock()
        self._running_index: int | None = None
        self._previous_index = -1
        for module in blocks:
            add_holder(module, self)

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy of a model makes its own slots, at its first call."""
        blocks = {}
        for block in self._blocks:
            module = block.module_ref()
            if module is not None:
                blocks[module] = block.resident_paths
        return blocks, self._device, self._num_slots, self._pin

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        blocks, device, num_slots, pin = state
        WeightStreamer.__init__(self, blocks, device, num_slots=num_slots, pin=pin)

    @property
    def _device_api(self) -> Any:
        """`torch.cuda`, or `torch.cpu`, which has the same streams and events that do nothing."""
        return torch.cuda if self._device.type == "cuda" else torch.cpu

    def prepare(self) -> None:
        """Move all weights to the host, and only then take the device memory for the slots."""
        if self._device.type == "cuda":
            self._copy_stream = torch.cuda.Stream(self._device)
        else:
            self._copy_stream = torch.cpu.Stream()
        sizes = [0] * self._num_slots
        for index, block in enumerate(self._blocks):
            weights = move_to_host(block.weights(), pin=self._pin)
            size = self._gathered_bytes(index) + slot_bytes(distinct_tensors(weights))
            slot_index = index % self._num_slots
            sizes[slot_index] = max(sizes[slot_index], size)
        self._slots = [self._new_slot(size) for size in sizes]

    def release_memory(self) -> None:
        """Free the slots. The weights are on the host already."""
        with self._lock:
            self._slots = []
            self._blocks = [_Block(old.module_ref, old.resident_paths) for old in self._blocks]

    def restore_memory(self) -> None:
        # While another block still sleeps, its weights cannot be laid out.
        modules = [block.module_ref() for block in self._blocks]
        if not any(module is not None and is_asleep(module) for module in modules):
            with self._lock:
                self.prepare()

    @torch.compiler.disable(recursive=False)
    def run(self, module: nn.Module, call: Callable[[], Any]) -> Any:
        """Return `call()`, during which the weights of the block `module` are on the device."""
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "offloaded blocks cannot be captured in a CUDA graph; call restore_blocks first"
            )
        index = self._index_by_module_id[id(module)]
        swapped: Swapped = []
        with self._lock:
            if self._running_index == index:
                # The block calls itself, and its weights are in place.
                return call()
            if self._running_index is not None:
                raise RuntimeError("an offloaded block cannot call another: they share slots")
            try:
                self._running_index = index
                self._swap_in(index, swapped)
                return self._detach_from_slot(index, call())
            finally:
                self._running_index = None
                self._swap_out(index, swapped)

    @torch.compiler.disable
    def _swap_in(self, index: int, swapped: Swapped) -> None:
        """Point the block at its slot, and start copying the blocks that follow it.

        Each change goes into `swapped` as it is made, so that it can be undone after an error.
        """
        starts_new_pass = index <= self._previous_index
        if starts_new_pass:
            for slot in self._slots:
                slot.prefetched = None
        self._previous_index = index
        end = min(index + self._num_slots, len(self._blocks))
        with torch.inference_mode(False), torch.no_grad():
            weights = self._start_copies(range(index, end))

        block = self._blocks[index]
        slot = self._slots[index % self._num_slots]
        slot.prefetched = None
        compute_stream = self._device_api.current_stream(self._device)
        slot.copy_done.wait(compute_stream)
        if slot.memory.is_cuda:
            slot.memory.record_stream(compute_stream)

        block.view_versions = [view._version for view in block.views]
        view_by_host_id = dict(zip(map(id, block.host_tensors), block.views, strict=True))
        for weight in weights:
            self._swap(weight, view_by_host_id[id(weight.tensor)], swapped)

    @staticmethod
    def _swap(weight: BlockWeight, view: Tensor, swapped: Swapped) -> None:
        # Autocast would keep a device copy of each weight that requires gradients.
        view.requires_grad = weight.tensor.requires_grad and torch.is_grad_enabled()
        swapped.append((weight, view))
        weight.holder[weight.name] = view

    @torch.compiler.disable
    def _swap_out(self, index: int, swapped: Swapped) -> None:
        """Point the block back at its host tensors, and release its slot."""
        if not swapped:
            return
        for weight, view in swapped:
            # A weight that the call has replaced stays as the call left it.
            if weight.holder.get(weight.name) is view:
                weight.holder[weight.name] = weight.tensor
        block = self._blocks[index]
        _copy_back_writes(block)
        slot = self._slots[index % self._num_slots]
        slot.compute_done.record(self._device_api.current_stream(self._device))
        if block.host_tensors:
            # The caller may write to the host's copy next. This block's work is queued by now, so
            # the device stays busy during the wait.
            slot.copy_done.synchronize()

    @torch.compiler.disable
    def _detach_from_slot(self, index: int, output: Any) -> Any:
        """Let nothing of the output depend on the slot, which the next blocks overwrite."""
        storage = self._slots[index % self._num_slots].memory.untyped_storage()

        def is_in_slot(leaf: Any) -> bool:
            return is_plain(leaf) and leaf.untyped_storage() is storage

        tensors = tensors_in(output)
        if any(map(is_in_slot, tensors)):
            output = map_leaves(lambda leaf: leaf.clone() if is_in_slot(leaf) else leaf, output)
            tensors = tensors_in(output)
        for tensor in tensors:
            if tensor.grad_fn is not None:
                tensor.register_hook(_refuse_backward)
        return output

    def _start_copies(self, indices: range) -> list[BlockWeight]:
        """Start copying those blocks that are not on their way. Return the first one's weights."""
        weights = self._lay_out_blocks(indices)
        for index in indices:
            if not self._is_prefetched(index):
                self._start_copy(index)
        return weights

    def _is_prefetched(self, index: int) -> bool:
        """Whether the block's present values are in its slot, or on their way."""
        slot = self._slots[index % self._num_slots]
        return slot.prefetched == (index, self._blocks[index].host_versions())

    def _start_copy(self, index: int) -> None:
        slot = self._slots[index % self._num_slots]
        wanted = (index, self._blocks[index].host_versions())
        # If a copy fails, the slot holds neither the old block nor the new one.
        slot.prefetched = None
        with self._device_api.stream(self._copy_stream):
            slot.compute_done.wait(self._copy_stream)
            self._queue_copies(index)
            slot.copy_done.record(self._copy_stream)
        slot.prefetched = wanted

    def _queue_copies(self, index: int) -> None:
        """Fill the block's slot, on the current stream."""
        block = self._blocks[index]
        for view, tensor in zip(block.views, block.host_tensors, strict=True):
            view.copy_(tensor, non_blocking=True)

    def _gathered_bytes(self, index: int) -> int:
        """Hook: return how much of the start of the block's slot a subclass fills."""
        return 0

    def _lay_out_blocks(self, indices: range) -> list[BlockWeight]:
        """Bring the blocks' views up to date, and return the first one's weights."""
        if not self._slots:
            self.prepare()
        all_weights = []
        for index in indices:
            block = self._blocks[index]
            weights = block.weights()
            if block.fingerprint != _fingerprint(weights):
                # It is the block's first call, or someone has replaced one of its weights.
                weights = move_to_host(weights, pin=self._pin)
                self._lay_out(index, weights)
            all_weights.append(weights)
        return all_weights[0]

    def _lay_out(self, index: int, weights: list[BlockWeight]) -> None:
        """Make the block's views in its slot, which is replaced if it is too small."""
        block = self._blocks[index]
        slot_index = index % self._num_slots
        block.host_tensors = distinct_tensors(weights)
        offset_bytes = self._gathered_bytes(index)
        size = offset_bytes + slot_bytes(block.host_tensors)
        if size > len(self._slots[slot_index].memory):
            self._replace_slot(slot_index, size)
        slot = self._slots[slot_index]
        block.views = views_in_slot(block.host_tensors, slot.memory, offset_bytes)
        block.fingerprint = _fingerprint(weights)
        slot.prefetched = None

    def _replace_slot(self, slot_index: int, size_bytes: int) -> None:
        for block in self._blocks[slot_index :: self._num_slots]:
            block.fingerprint = None
            block.views = []
        self._slots[slot_index] = self._new_slot(size_bytes)

    def _new_slot(self, size_bytes: int) -> _Slot:
        api = self._device_api
        with torch.inference_mode(False):
            memory = torch.empty(size_bytes, dtype=torch.uint8, device=self._device)
        slot = _Slot(memory, copy_done=api.Event(), compute_done=api.Event())
        # torch may reuse memory that queued kernels still need, so the first copy waits for them.
        slot.compute_done.record(api.current_stream(self._device))
        if memory.is_cuda:
            memory.record_stream(self._copy_stream)
        return slot


def _fingerprint(weights: list[BlockWeight]) -> list[tuple[Any, ...]]:
    """Return a value that changes if a weight is replaced, or its `.data` is."""
    tensors = [weight.tensor for weight in weights]
    return [(id(tensor), tensor.data_ptr(), tensor.shape, tensor.dtype) for tensor in tensors]


def _copy_back_writes(block: _Block) -> None:
    """Update the host's copy of the weights that the call has changed in place."""
    for view, version, tensor in zip(
        block.views, block.view_versions, block.host_tensors, strict=True
    ):
        if view._version != version and not view.is_meta:
            with torch.no_grad():
                tensor.copy_(view)


def _refuse_backward(grad: Tensor) -> None:
    raise RuntimeError("offloaded blocks have no backward pass: their slots hold other weights now")
