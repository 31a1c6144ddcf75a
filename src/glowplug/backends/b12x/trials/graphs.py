"""Run a call as a server would: from a CUDA graph, on inputs that have changed since capture."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

from glowplug._util.graph_capture import garbage_collection_paused

Result = TypeVar("Result")


def capture_and_replay(call: Callable[[], Result], change_inputs: Callable[[], None]) -> Result:
    """Capture `call` on the current GPU, change its inputs, and return what a replay gives.

    `call` must have run before, since a capture cannot compile. This does not use `CudaRecorder`,
    which frees cuBLAS's workspaces: graphs of the caller's own may point to those.
    """
    graph = torch.cuda.CUDAGraph()
    capture_stream = _capture_stream(torch.cuda.current_device())
    with (
        # If a capture fails, torch leaves its stream current. This puts the caller's back.
        torch.cuda.stream(torch.cuda.current_stream()),
        garbage_collection_paused(),
        torch.cuda.graph(graph, stream=capture_stream, capture_error_mode="thread_local"),
    ):
        result = call()
    change_inputs()
    graph.replay()
    # The graph's scratch memory is freed on return, so the replay has to be over by then.
    torch.cuda.current_stream().synchronize()
    return result


@cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    """torch's default stream for captures stays on the GPU of the first capture."""
    return torch.cuda.Stream(device_index)
