"""Capture CUDA graphs, safe from Python's garbage collector and from cuBLAS's workspaces."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Keep the garbage collector off while a CUDA graph is captured.

    Destroying a graph while another is being captured makes that capture fail. A dropped model's
    graphs are in a reference cycle, so any allocation might otherwise free them.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
                # If a capture fails, torch leaves its stream current. This puts the caller's back.
                torch.cuda.stream(torch.cuda.current_stream()),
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
