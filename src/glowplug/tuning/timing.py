"""The GPU's timer, the test for a gain beyond its noise, and the time budget."""

import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from glowplug._util.checks import check_positive
from glowplug._util.graph_capture import garbage_collection_paused
from glowplug.ops.samples import RandomTensors

# The work to time. Its result is ignored.
Run = Callable[[], object]

US_PER_MS = 1000
US_PER_SECOND = 1_000_000
OUT_OF_TIME = "the time budget ran out"
# A change must be this many times faster than what it replaces, however steady the timings are.
LEAST_GAIN = 1.02

_DEVICE_SAMPLES = 15
# A graph repeats its call until a replay takes about this long, far above the events' resolution.
_REPLAY_US = 2000
_MAX_CALLS_PER_GRAPH = 20
# A flush reads this many times the size of the L2 cache, and at least this many bytes.
_FLUSH_L2_MULTIPLE = 3
_MIN_FLUSH_BYTES = 2**28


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

    @classmethod
    def geometric_mean(cls, timings: Sequence["Timing"]) -> "Timing":
        """Combine the timings of several calls. A short call counts as much as a long one."""
        time_us = statistics.geometric_mean(timing.time_us for timing in timings)
        # Noise can make a percentile negative, so the spreads are averaged as shares of the median.
        low = statistics.fmean(timing.low_us / timing.time_us for timing in timings)
        high = statistics.fmean(timing.high_us / timing.time_us for timing in timings)
        return cls(time_us, low * time_us, high * time_us)

    def beats(self, other: "Timing") -> bool:
        """Whether this is faster by `LEAST_GAIN`, and by more than the spread of both timings."""
        return self.time_us * LEAST_GAIN < other.time_us and self.high_us < other.low_us


Timer = Callable[[Run], Timing]


class Budget:
    """A time limit that starts now. With `seconds` of None, it is never spent."""

    def __init__(self, seconds: float | None, clock: Callable[[], float] | None = None) -> None:
        self.clock = clock or time.monotonic
        allowed = math.inf if seconds is None else check_positive("the budget", seconds)
        self._end = self.clock() + allowed

    @property
    def left(self) -> float:
        """The seconds that remain."""
        return self._end - self.clock()

    @property
    def spent(self) -> bool:
        return self.left <= 0


class GraphTimer:
    """Times a call on the current GPU by replaying it in a CUDA graph, with a cold L2 cache.

    One graph alternates a flush of the cache and the call, and another holds only the flushes.
    Their difference is free of launch and event overhead, which for a decode kernel is as large as
    the kernel. A timing takes about `2 * samples * replay_us`, or longer for a slow call.
    """

    def __init__(
        self, device: torch.device, samples: int = _DEVICE_SAMPLES, replay_us: int = _REPLAY_US
    ) -> None:
        self._device = device
        self._samples = samples
        self._replay_us = replay_us
        # By the number of flushes in each.
        self._flush_graphs: dict[int, torch.cuda.CUDAGraph] = {}

    # These two wait for their first use, so that a process that times nothing holds no GPU memory.
    @cached_property
    def _filler(self) -> torch.Tensor:
        l2_bytes = torch.cuda.get_device_properties(self._device).L2_cache_size
        flush_bytes = max(_MIN_FLUSH_BYTES, _FLUSH_L2_MULTIPLE * l2_bytes)
        # Not from torch's global generator, which the program's own sampling may rely on.
        return RandomTensors(self._device).normal(flush_bytes // torch.float32.itemsize)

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
            calls = _calls_per_graph(flush_and_run, self._replay_us)
            if calls not in self._flush_graphs:
                self._flush_graphs[calls] = self._capture(self._flush, calls)
            flush_graph = self._flush_graphs[calls]
            full_graph = self._capture(flush_and_run, calls)
            # The host never waits in this loop, so after the first pair it is ahead of the GPU.
            pairs = []
            for _ in range(1 + self._samples):
                pairs.append((_Interval(full_graph.replay), _Interval(flush_graph.replay)))
            torch.cuda.synchronize()
        samples_us = [(full.time_us() - flushes.time_us()) / calls for full, flushes in pairs[1:]]
        return Timing.of(samples_us)

    def _capture(self, run: Run, calls: int) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # In the default mode, the CUDA calls of other threads, such as NCCL's watchdog, would fail.
        capture = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        with garbage_collection_paused(), capture:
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


def _calls_per_graph(run: Run, replay_us: int) -> int:
    """Run eagerly, once to warm up and once to see how many calls fill a replay."""
    run()
    with _host_reads_forbidden():
        interval = _Interval(run)
    torch.cuda.synchronize()
    calls = int(replay_us / interval.time_us())
    return max(1, min(calls, _MAX_CALLS_PER_GRAPH))


@contextmanager
def _host_reads_forbidden() -> Iterator[None]:
    """Raise on a call that no graph can hold. A failed capture would spoil the ones after it."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        # Where warnings are errors, this one would be raised with the mode left on.
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)
