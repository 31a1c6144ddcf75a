"""Decode steps as CUDA graphs, one for each capture size."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from glowplug._util.graph_capture import garbage_collection_paused
from glowplug.formats.base import ceil_div
from glowplug.hf.attention import Step, describe
from glowplug.hf.pages import PagePool, Sequences
from glowplug.layers import PagedAttention
from glowplug.layers.base import Layer

# From token ids, their positions and a step to the decoder's output.
Decode = Callable[[Tensor, Tensor, Step], Any]


class CudaRecorder:
    """Captures calls into one memory pool, which is safe since they never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    @staticmethod
    def suits(device: torch.device) -> bool:
        return device.type == "cuda"

    def __call__(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Return what replays `run`, and the output that it writes to."""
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
                    graph, self._pool, self._stream, capture_error_mode="thread_local"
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
    return CudaRecorder.suits(device) and not any(map(_spoils_graphs, decoder.modules()))


def _spoils_graphs(module: nn.Module) -> bool:
    rotary = str(getattr(module, "rope_type", ""))
    kept_experts = hasattr(module, "is_concatenated") and not hasattr(module, "moe")
    reads_on_host = "dynamic" in rotary or "longrope" in rotary or kept_experts
    # It would gather every page that a graph's table has room for.
    gathers = (
        isinstance(module, PagedAttention)
        and module.device.type == "cuda"
        and module.backend == "torch"
    )
    # A replay would not bring offloaded weights to the device.
    return reads_on_host or gathers or getattr(module, "_weights_on_host", False)


@dataclass(frozen=True)
class _Graph:
    ids: Tensor
    positions: Tensor
    data: Tensor
    replay: Callable[[], None]
    output: Any


class DecodeGraphs:
    """A batch is padded to the next size with rows of length 0, which write and read nothing."""

    def __init__(
        self,
        decoder: nn.Module,
        decode: Decode,
        pool: PagePool,
        sizes: Sequence[int],
        max_seq_len: int,
    ) -> None:
        self._width = ceil_div(max_seq_len, pool.page_size)
        self._graphs: dict[int, _Graph] = {}
        self._stamp = pool.stamp
        # Where each tensor is kept, and its address: Glowplug's layers' apart from the others'.
        self._places: dict[bool, list[tuple[Any, str, int]]] = {True: [], False: []}
        for module in decoder.modules():
            for table in module._parameters, module._buffers:
                held = ((name, t) for name, t in table.items() if t is not None)
                self._places[isinstance(module, Layer)] += [
                    (table, n, t.data_ptr()) for n, t in held
                ]
        record, nothing = CudaRecorder(pool.device), np.zeros(0, np.int64)
        with torch.inference_mode(False), torch.no_grad():
            # The largest goes first, so that the others fit in its memory.
            for size in sorted(sizes, reverse=True):
                ids, positions = torch.zeros(2, size, 1, dtype=torch.long, device=pool.device)
                data = describe(Sequences(), nothing, nothing, size, self._width).to(pool.device)
                step = Step.of(data, size, size, 1)
                self._graphs[size] = _Graph(
                    ids, positions, data, *record(partial(decode, ids, positions, step))
                )

    def is_stale(self, pool: PagePool, thorough: bool = False) -> bool:
        """Glowplug's layers announce their moves, so only a `thorough` look is at theirs too."""
        places = self._places[False] + self._places[True] if thorough else self._places[False]
        return pool.stamp is not self._stamp or any(
            (tensor := table.get(name)) is None or tensor.data_ptr() != address
            for table, name, address in places
        )

    def run(
        self, ids: Tensor, positions: Tensor, sequences: Sequences, slots: NDArray[np.int64]
    ) -> Any:
        """Return the decoder's output for one new token in each row."""
        rows = len(ids)
        size = min(size for size in self._graphs if size >= rows)
        graph = self._graphs[size]
        graph.ids[:rows].copy_(ids)
        graph.positions[:rows].copy_(positions)
        graph.data.copy_(describe(sequences, slots, np.ones_like(slots), size - rows, self._width))
        graph.replay()
        return type(graph.output)(last_hidden_state=graph.output.last_hidden_state[:rows].clone())
