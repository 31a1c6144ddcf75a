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

# The work to time. Its result is ignored.
Run = Callable[[], object]

US_PER_MS = 1000
US_PER_SECOND = 1_000_000
OUT_OF_TIME = "the time budget ran out"

_DEVICE_SAMPLES = 15
# A graph repeats its call until a replay takes about this long, far above the events' resolution.
_REPLAY_US = 2000
_MAX_CALLS_PER_GRAPH = 20
# A flush reads this many times the size of the L2 cache, and at least this many bytes.
_FLUSH_L2_MULTIPLE = 3
_MIN_FLUSH_BYTES = 2**28
_HOST_SAMPLES = 45
_HOST_CALLS_PER_SAMPLE = 200


@dataclass(frozen=True)
class Timing:
    """The median, and the 10th and 90th percentiles."""

    time_us: float
    low_us: float
    high_us: float

    @classmethod
    def of(cls, samples_us: Sequence[float]) -> "Timing":
        def percentile(rank: int) -> float:
            return round(float(np.percentile(samples_us, rank)), 3)

        median = percentile(50)
        if median <= 0:
            raise RuntimeError("the call is too short for the clock")
        return cls(time_us=median, low_us=percentile(10), high_us=percentile(90))


Timer = Callable[[Run], Timing]


class Budget:
    """A time limit that starts now. With `seconds` of None, it is never spent."""

    def __init__(self, seconds: float | None) -> None:
        allowed = math.inf if seconds is None else check_positive("the budget", seconds)
        self._end = time.monotonic() + allowed

    @property
    def left(self) -> float:
        """The seconds that remain."""
        return self._end - time.monotonic()

    @property
    def spent(self) -> bool:
        return self.left <= 0


class GraphTimer:
    """Times a call on the current GPU by replaying it in a CUDA graph, with a cold L2 cache.

    One graph alternates a flush of the cache and the call, and another holds only the flushes.
    Their difference is free of launch and event overhead, which for a decode kernel is as large as
    the kernel.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # By the number of flushes in each.
        self._flush_graphs: dict[int, torch.cuda.CUDAGraph] = {}

    # These two wait for their first use, so that a process that times nothing holds no GPU memory.
    @cached_property
    def _filler(self) -> torch.Tensor:
        l2_bytes = torch.cuda.get_device_properties(self._device).L2_cache_size
        flush_bytes = max(_MIN_FLUSH_BYTES, _FLUSH_L2_MULTIPLE * l2_bytes)
        return torch.rand(flush_bytes // torch.float32.itemsize, device=self._device)

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def _flush(self) -> None:
        # Only read. Written cache lines would be paid for by the timed call, as it evicts them.
        self._filler.sum()

    def __call__(self, run: Run) -> Timing:
        def flush_and_run() -> None:
            self._flush()
            run()

        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            calls = _calls_per_graph(flush_and_run)
            if calls not in self._flush_graphs:
                self._flush_graphs[calls] = self._capture(self._flush, calls)
            flush_graph = self._flush_graphs[calls]
            full_graph = self._capture(flush_and_run, calls)
            # The host never waits in this loop, so after the first pair it is ahead of the GPU.
            pairs = []
            for _ in range(1 + _DEVICE_SAMPLES):
                pairs.append((_Interval(full_graph.replay), _Interval(flush_graph.replay)))
            torch.cuda.synchronize()
        samples_us = [(full.time_us() - flushes.time_us()) / calls for full, flushes in pairs[1:]]
        return Timing.of(samples_us)

    def _capture(self, run: Run, calls: int) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with garbage_collection_paused(), torch.cuda.graph(graph, stream=self._stream):
            for _ in range(calls):
                run()
        return graph


class _Interval:
    """Enqueues `run` on the GPU between two events."""

    def __init__(self, run: Run) -> None:
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        self._start.record()
        run()
        self._end.record()

    def time_us(self) -> float:
        """Return the time between the events. The GPU must have passed both."""
        return US_PER_MS * self._start.elapsed_time(self._end)


def _calls_per_graph(run: Run) -> int:
    """Run eagerly, once to warm up and once to see how many calls fill a replay."""
    run()
    with _host_reads_forbidden():
        interval = _Interval(run)
    torch.cuda.synchronize()
    calls = int(_REPLAY_US / interval.time_us())
    return max(1, min(calls, _MAX_CALLS_PER_GRAPH))


@contextmanager
def _host_reads_forbidden() -> Iterator[None]:
    """Raise on a call that no graph can hold. A failed capture would spoil the ones after it."""
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


def time_on_host(runs: Sequence[Run], drain: Run = lambda: None) -> list[Timing]:
    """Time how long calls keep the host busy. They take turns, so that noise hits all alike.

    `drain` runs before each sample and is not timed, so that a GPU's queue never fills.
    """
    samples_of_each: list[list[float]] = [[] for _ in runs]
    for _ in range(1 + _HOST_SAMPLES):
        for run, samples_us in zip(runs, samples_of_each, strict=True):
            drain()
            start = time.perf_counter()
            for _ in range(_HOST_CALLS_PER_SAMPLE):
                run()
            seconds = time.perf_counter() - start
            samples_us.append(seconds * US_PER_SECOND / _HOST_CALLS_PER_SAMPLE)
    # The first sample only warms up.
    return [Timing.of(samples_us[1:]) for samples_us in samples_of_each]
