"""Capture a decoder's decode step as CUDA graphs, one for each batch size."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from glowplug._util.graph_capture import garbage_collection_paused
from glowplug._util.integers import ceil_div
from glowplug.hf.pages import PagePool
from glowplug.hf.sequences import Sequences
from glowplug.hf.step import Step, pack_metadata
from glowplug.hf.structure import is_unconverted_experts
from glowplug.layers import PagedAttention
from glowplug.layers.base import Layer

# Runs one decode step eagerly: from token ids, their positions and a step to the decoder's output.
DecodeFunction = Callable[[Tensor, Tensor, Step], Any]
# A module's `_parameters` or `_buffers`, a name in it, and that tensor's address at capture.
_Address = tuple[Mapping[str, Tensor | None], str, int]


class CudaRecorder:
    """Captures calls into one memory pool, which is safe since they never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._memory_pool = torch.cuda.graph_pool_handle()

    @staticmethod
    def supports(device: torch.device) -> bool:
        return device.type == "cuda"

    def __call__(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Capture `run`. Return a function that replays it, and the output that replays write."""
        with torch.cuda.device(self._device):
            # A first run does the setup that cannot be captured, such as making cuBLAS's handle.
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                run()
            graph = torch.cuda.CUDAGraph()
            with (
                garbage_collection_paused(),
                _fresh_cublas_workspaces(),
                torch.cuda.graph(
                    graph,
                    pool=self._memory_pool,
                    stream=self._stream,
                    capture_error_mode="thread_local",
                ),
            ):
                output = run()
        return graph.replay, output


@contextmanager
def _fresh_cublas_workspaces() -> Iterator[None]:
    """Make a capture allocate its cuBLAS workspace in the graph's own memory pool.

    torch caches a workspace for each stream, and frees it even if a graph still points to it:
    when Inductor records a graph and, in newer releases, when another graph of that stream is
    destroyed. Memory in the graph's pool stays reserved for as long as the graph lives. Clearing
    the cache again afterwards keeps later work on the stream out of that pool. Inductor protects
    its own graphs in the same way.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def can_capture(decoder: nn.Module, device: torch.device) -> bool:
    if not CudaRecorder.supports(device):
        return False
    return not any(_prevents_capture(module) for module in decoder.modules())


def _prevents_capture(module: nn.Module) -> bool:
    rope_type = str(getattr(module, "rope_type", ""))
    if "dynamic" in rope_type or "longrope" in rope_type:
        # These read the largest position on the host.
        return True
    if is_unconverted_experts(module):
        # transformers' experts read the routing on the host.
        return True
    if getattr(module, "weights_on_host", False):
        # An offloaded layer or block. A replay would not bring its weights to the device.
        return True
    if isinstance(module, PagedAttention) and module.device.type == "cuda":
        # Plain PyTorch would gather every page that the graph's page table has room for.
        return module.selection.plan.is_fallback
    return False


@dataclass(frozen=True)
class _Graph:
    """One captured step, with the tensors that a replay reads and the output that it writes."""

    input_ids: Tensor
    position_ids: Tensor
    metadata: Tensor
    replay: Callable[[], None]
    output: Any


class DecodeGraphs:
    """The graphs of a decode step for all `batch_sizes`, which are captured on construction."""

    def __init__(
        self,
        decoder: nn.Module,
        decode: DecodeFunction,
        pool: PagePool,
        *,
        batch_sizes: Sequence[int],
        max_seq_len: int,
    ) -> None:
        self._table_width = ceil_div(max_seq_len, pool.page_size)
        self._pool_storage_id = pool.storage_id
        self._layer_addresses: list[_Address] = []
        self._other_addresses: list[_Address] = []
        for module in decoder.modules():
            if isinstance(module, Layer):
                self._layer_addresses += _addresses_in(module)
            else:
                self._other_addresses += _addresses_in(module)

        self._graphs: dict[int, _Graph] = {}
        recorder = CudaRecorder(pool.device)
        with torch.inference_mode(False), torch.no_grad():
            # The largest goes first, so that the others fit in its memory.
            for batch_size in sorted(batch_sizes, reverse=True):
                self._graphs[batch_size] = self._capture(recorder, decode, batch_size, pool.device)

    def _capture(
        self, recorder: CudaRecorder, decode: DecodeFunction, batch_size: int, device: torch.device
    ) -> _Graph:
        """Capture a step on a batch that is all padding, and so leaves the KV cache alone."""
        input_ids, position_ids = torch.zeros(2, batch_size, 1, dtype=torch.long, device=device)
        empty = np.zeros(0, np.int64)
        metadata = pack_metadata(
            Sequences(),
            slots=empty,
            query_lens=empty,
            padding_rows=batch_size,
            min_table_width=self._table_width,
        ).to(device)
        step = Step.from_metadata(
            metadata, num_tokens=batch_size, num_seqs=batch_size, max_query_len=1
        )
        replay, output = recorder(partial(decode, input_ids, position_ids, step))
        return _Graph(
            input_ids=input_ids,
            position_ids=position_ids,
            metadata=metadata,
            replay=replay,
            output=output,
        )

    def is_stale(self, pool: PagePool) -> bool:
        """Whether the pages, or a tensor of one of transformers' modules, have moved."""
        return pool.storage_id is not self._pool_storage_id or _any_moved(self._other_addresses)

    def layers_have_moved(self) -> bool:
        """Whether a tensor of one of Glowplug's layers has moved.

        This need not be checked at every step, only when `Layer.rebind_count` has changed.
        """
        return _any_moved(self._layer_addresses)

    def replay(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        sequences: Sequences,
        slots: NDArray[np.int64],
    ) -> Any:
        """Run one new token for each row on the smallest graph that fits, and return the output."""
        num_rows = len(input_ids)
        batch_size = min(size for size in self._graphs if size >= num_rows)
        graph = self._graphs[batch_size]
        metadata = pack_metadata(
            sequences,
            slots=slots,
            query_lens=np.ones_like(slots),
            padding_rows=batch_size - num_rows,
            min_table_width=self._table_width,
        )
        graph.input_ids[:num_rows].copy_(input_ids)
        graph.position_ids[:num_rows].copy_(position_ids)
        graph.metadata.copy_(metadata)
        graph.replay()
        # The next replay overwrites the graph's own output.
        hidden_states = graph.output.last_hidden_state[:num_rows].clone()
        return type(graph.output)(last_hidden_state=hidden_states)


def _addresses_in(module: nn.Module) -> Iterator[_Address]:
    for table in module._parameters, module._buffers:
        for name, tensor in table.items():
            if tensor is not None:
                yield table, name, tensor.data_ptr()


def _any_moved(addresses: list[_Address]) -> bool:
    for table, name, address in addresses:
        tensor = table.get(name)
        if tensor is None or tensor.data_ptr() != address:
            return True
    return False
