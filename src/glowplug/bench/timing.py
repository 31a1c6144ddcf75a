"""Clocks for the device and for the host, and the time budget."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from glowplug._util.checks import check_positive
from glowplug._util.graph_capture import garbage_collection_paused

Run = Callable[[], object]

_SAMPLES = 15
# A graph repeats its call until a replay takes about this long, to drown the events' resolution.
_REPLAY_US = 2000
_MAX_CALLS = 20
_MIN_FLUSH_BYTES = 2**28
_HOST_CALLS = 200


@dataclass(frozen=True)
class Timing:
    """The median, and the 10th and 90th percentiles."""

    time_us: float
    low_us: float
    high_us: float

    @classmethod
    def of(cls, samples_us: Sequence[float]) -> "Timing":
        median, low, high = (round(float(t), 3) for t in np.percentile(samples_us, (50, 10, 90)))
        if median <= 0:
            raise RuntimeError("the call is too short for the clock")
        return cls(median, low, high)


Timer = Callable[[Run], Timing]


class Budget:
    def __init__(self, seconds: float | None) -> None:
        allowed = math.inf if seconds is None else check_positive("the budget", seconds)
        self._end = time.monotonic() + allowed

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    @property
    def spent(self) -> bool:
        return self.left <= 0


class GraphTimer:
    """Times a call on the current GPU by replaying it in a CUDA graph, with a cold L2.

    One graph alternates a flush and the call, and another holds only the flushes. Their difference
    is free of launch and event overhead, which for a decode kernel is as large as the kernel.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._flush_graphs: dict[int, torch.cuda.CUDAGraph] = {}

    # These two wait for their first use, so that a process that times nothing holds no GPU memory.
    @cached_property
    def _filler(self) -> torch.Tensor:
        l2_bytes = torch.cuda.get_device_properties(self._device).L2_cache_size
        return torch.rand(max(_MIN_FLUSH_BYTES, 3 * l2_bytes) // 4, device=self._device)

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def _flush(self) -> None:
        # Read, since written lines would be paid for by the call that evicts them.
        self._filler.sum()

    def __call__(self, run: Run) -> Timing:
        def step() -> None:
            self._flush()
            run()

        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            step()
            with _no_host_reads():
                rehearsal = _enqueue(step)
            torch.cuda.synchronize()
            calls = max(1, min(_MAX_CALLS, int(_REPLAY_US / rehearsal())))
            if calls not in self._flush_graphs:
                self._flush_graphs[calls] = self._capture(self._flush, calls)
            both, flushes = self._capture(step, calls), self._flush_graphs[calls]
            # Nothing waits in between, so the host stays ahead after the first pair.
            pairs = [(_enqueue(both.replay), _enqueue(flushes.replay)) for _ in range(_SAMPLES + 1)]
            torch.cuda.synchronize()
        return Timing.of([(total() - idle()) / calls for total, idle in pairs[1:]])

    def _capture(self, run: Run, calls: int) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with garbage_collection_paused(), torch.cuda.graph(graph, stream=self._stream):
            for _ in range(calls):
                run()
        return graph


def _enqueue(run: Run) -> Callable[[], float]:
    """Put `run` between two events. The result gives its microseconds once it has finished."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    run()
    end.record()
    return lambda: 1000 * start.elapsed_time(end)


@contextmanager
def _no_host_reads() -> Iterator[None]:
    """Raise on a call that no graph can hold. A failed capture would spoil the ones after it."""
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


def time_on_host(runs: Sequence[Run], drain: Run = lambda: None) -> list[Timing]:
    """Time how long calls keep the host busy. They take turns, so that noise hits all alike.

    `drain` runs between batches, off the clock, so that a GPU's queue never fills.
    """
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(3 * _SAMPLES + 1):
        for run, times in zip(runs, samples, strict=True):
            drain()
            start = time.perf_counter()
            for _ in range(_HOST_CALLS):
                run()
            times.append((time.perf_counter() - start) * 1e6 / _HOST_CALLS)
    return [Timing.of(times[1:]) for times in samples]
