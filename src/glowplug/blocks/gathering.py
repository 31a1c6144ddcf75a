"""Gather each block from the ranks' slices into a device slot while the block before it runs."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from glowplug.blocks.host_weights import (
    BlockWeight,
    move_to_host,
    put_in_place,
    sliced_weights_of,
    view_at,
    weights_of,
)
from glowplug.blocks.rank_slices import BlockSlice, cut_slice, whole_weights
from glowplug.blocks.stand_in import SlicedWeight, refuse_use_of_slices
from glowplug.blocks.streaming import ResidentPaths, Swapped, WeightStreamer
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.ranks import BackgroundRankGroup, RankGroup


class OffloadRanks:
    """The ranks that share the offload of one model, and of its deep copies.

    Attributes:
        hosts: Carries messages between the processes, over gloo. On the caller's group, each
            message would wait for the GPU, and could be paired with a collective of the caller's.
    """

    def __init__(self, group: Any) -> None:
        self.hosts: RankGroup = BackgroundRankGroup(group)

    def agree(self, action: str, own: Any = None) -> list[Any]:
        """Raise on all ranks unless all are about to do `action`. Return each rank's `own`."""
        actions, values = zip(*self.hosts.gather([action, own]), strict=True)
        for rank, other in enumerate(actions):
            if other != actions[0]:
                raise RuntimeError(
                    "ranks that offload with a group must all make the same calls, but rank 0 "
                    f"{actions[0]} and rank {rank} {other}"
                )
        return list(values)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        refuse_use_of_slices()


class GatheringStreamer(WeightStreamer):
    """Fills a slot by copying in this rank's slice of a block, and all-gathering the others.

    The gathered bytes lie at the start of the slot. Weights that a block gets later, such as an
    adapter's, are whole on each rank. They follow, and are copied as in any offload.

    A gather does not say which block it is of. So before each call, the hosts tell each other which
    block they run and which gathers they need.
    """

    def __init__(
        self,
        blocks: ResidentPaths,
        device: torch.device,
        *,
        num_slots: int,
        pin: bool,
        ranks: OffloadRanks,
        slices: Mapping[nn.Module, BlockSlice],
    ) -> None:
        super().__init__(blocks, device, num_slots=num_slots, pin=pin)
        self.ranks = ranks
        self._exchange = Exchange.of(ranks.hosts.group)
        self._slices = [slices[module] for module in blocks]
        # By slot: the gather into it that no stream has waited for yet.
        self._gathers: dict[int, Any] = {}
        # By block, and by the id of a stand-in: that stand-in, and its view in the slot.
        self._gathered_views: dict[int, dict[int, tuple[Tensor, Tensor]]] = {}
        # Those views of the running block, each with the version counter that it began with.
        self._view_versions: list[tuple[Tensor, int]] = []

    def __getstate__(self) -> tuple[Any, ...]:
        state = super().__getstate__()
        slices = {module: self._slices[self._index_by_module_id[id(module)]] for module in state[0]}
        return *state, self.ranks, slices

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        blocks, device, num_slots, pin, ranks, slices = state
        GatheringStreamer.__init__(
            self, blocks, device, num_slots=num_slots, pin=pin, ranks=ranks, slices=slices
        )

    # Slicing, and undoing it. All ranks call these together.

    def keep_only_slice(self, module: nn.Module) -> None:
        """Replace a block's weights by stand-ins, once every rank has its slice."""
        index = self._index_by_module_id[id(module)]
        hosts = self.ranks.hosts
        with hosts.together():
            weights = weights_of(module, self._blocks[index].resident_paths)
            block_slice, stand_ins = cut_slice(
                self._slices[index].name,
                move_to_host(weights, pin=False),
                rank=hosts.rank,
                num_ranks=hosts.size,
                pin=self._pin,
            )
        self._slices[index] = block_slice
        put_in_place(stand_ins)

    def make_whole(self) -> None:
        """Give all blocks their weights back. After an error, each is either whole or sliced."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            self.release_memory()
            for index, block_slice in enumerate(self._slices):
                if block_slice.pieces:
                    self._make_block_whole(index)

    def _make_block_whole(self, index: int) -> None:
        hosts = self.ranks.hosts
        device = RankGroup(hosts.group, [self._device]).device
        with hosts.together():
            memory = torch.empty(self._gathered_bytes(index), dtype=torch.uint8, device=device)
        self._exchange.ranks.wait(self._start_gather(index, memory))
        with hosts.together():
            weights = whole_weights(self._stand_ins_of(index), memory)
        put_in_place(weights)
        self._slices[index] = BlockSlice(self._slices[index].name)

    def _stand_ins_of(self, index: int) -> list[BlockWeight]:
        module, block_slice = self._blocks[index].module_ref(), self._slices[index]
        stand_ins = [] if module is None else sliced_weights_of(module)
        for weight in stand_ins:
            assert isinstance(weight.tensor, SlicedWeight)
            if weight.tensor.block_key is not block_slice.key:
                raise RuntimeError(
                    f"{weight.path} of {block_slice.name} was offloaded as part of another block; "
                    "put it back, and call restore_blocks before moving it"
                )
        return stand_ins

    # Running

    def prepare(self) -> None:
        # No view may be left of an earlier slot, which no gather would fill.
        self.release_memory()
        super().prepare()

    def release_memory(self) -> None:
        with self._lock:
            for slot_index in list(self._gathers):
                self._wait_for_gather(slot_index)
            self._gathered_views = {}
            super().release_memory()

    @torch.compiler.disable(recursive=False)
    def run(self, module: nn.Module, call: Callable[[], Any]) -> Any:
        with self._lock:
            if self._running_index is None:
                call = partial(self._call_together, module, call)
            return super().run(module, call)

    @torch.compiler.disable(recursive=False)
    def _call_together(self, module: nn.Module, call: Callable[[], Any]) -> Any:
        """`together` cannot stand around the call: `torch.compile` would trace its messages."""
        try:
            output = call()
        except BaseException as error:
            self._end_call(module, error)
            raise
        self._end_call(module, None)
        return output

    @torch.compiler.disable
    def _end_call(self, module: nn.Module, error: BaseException | None) -> None:
        """Raise on all ranks if the block has raised, or has written to its weights, on any."""
        index = self._index_by_module_id[id(module)]
        has_written = any(view._version != version for view, version in self._view_versions)
        self._view_versions = []
        with self.ranks.hosts.together():
            if error is not None:
                raise error
            if has_written:
                raise RuntimeError(
                    f"{self._slices[index].name} has written to its own weights, which a block "
                    "cannot do while it is offloaded with a group. The write is lost"
                )

    def _start_copies(self, indices: range) -> list[BlockWeight]:
        with self.ranks.hosts.together():
            weights = self._lay_out_blocks(indices)
            self._lay_out_stand_ins(indices[0])
        # One rank alone may have lost a prefetched block, as when it has slept.
        own_needs = [index for index in indices if not self._is_prefetched(index)]
        all_needs = self.ranks.agree(f"runs {self._slices[indices[0]].name}", own_needs)
        for index in indices:
            if any(index in needs for needs in all_needs):
                self._start_copy(index)
        return weights

    def _lay_out_stand_ins(self, index: int) -> None:
        """Make the views of the block's gathered weights, unless it has them in this slot."""
        memory = self._slots[index % self._num_slots].memory
        views = self._gathered_views.setdefault(index, {})
        for weight in self._stand_ins_of(index):
            stand_in = weight.tensor
            assert isinstance(stand_in, SlicedWeight)
            if id(stand_in) not in views:
                values = view_at(memory, stand_in.offset_bytes, like=stand_in)
                views[id(stand_in)] = stand_in, stand_in.with_values(values, requires_grad=False)

    def _replace_slot(self, slot_index: int, size_bytes: int) -> None:
        self._wait_for_gather(slot_index)
        for index in range(slot_index, len(self._blocks), self._num_slots):
            self._gathered_views.pop(index, None)
        super()._replace_slot(slot_index, size_bytes)

    @torch.compiler.disable
    def _swap_in(self, index: int, swapped: Swapped) -> None:
        super()._swap_in(index, swapped)
        self._wait_for_gather(index % self._num_slots)
        views = self._gathered_views[index]
        self._view_versions = [(view, view._version) for _, view in views.values()]
        for weight in self._stand_ins_of(index):
            _, view = views[id(weight.tensor)]
            self._swap(weight, view, swapped)

    def _gathered_bytes(self, index: int) -> int:
        return self._slices[index].nbytes * self._exchange.size

    def _queue_copies(self, index: int) -> None:
        slot_index = index % self._num_slots
        # A block that was prefetched and never ran may still be arriving.
        self._wait_for_gather(slot_index)
        super()._queue_copies(index)
        self._gathers[slot_index] = self._start_gather(index, self._slots[slot_index].memory)

    def _start_gather(self, index: int, memory: Tensor) -> Any:
        """Begin to fill the start of `memory`, after the work that the current stream has."""
        block_slice = self._slices[index]
        if not block_slice.pieces:
            return None
        parts = memory[: self._gathered_bytes(index)].view(self._exchange.size, -1)
        block_slice.copy_to(parts[self._exchange.rank])
        return self._exchange.start_all_gather_in_place(parts)

    def _wait_for_gather(self, slot_index: int) -> None:
        """With NCCL, only the current stream waits."""
        self._exchange.ranks.wait(self._gathers.pop(slot_index, None))
