"""The timers, on a simulated GPU whose true times are known."""

import gc
import inspect
import random
import time
import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from glowplug.bench.host_timing import time_on_host
from glowplug.tuning import timing
from glowplug.tuning.timing import Budget, GraphTimer, Timing

FLUSH_US, LAUNCH_US = 90, 7


class SimulatedGpu:
    """A kernel takes a third of its time unless L2 was flushed just before it."""

    def __init__(self):
        self.now, self.finished, self.cold, self.capturing, self.sync_mode = 0, 0, False, None, 0
        self.noise = random.Random(0)

    def submit(self, work):
        if self.capturing is None:
            self.replay([work])
        else:
            self.capturing.append(work)

    def replay(self, works):
        self.now += LAUNCH_US + self.noise.random()
        for time_us, flushes in works:
            self.now += time_us if self.cold or flushes else time_us / 3
            self.cold = flushes

    def synchronize(self):
        assert self.capturing is None
        if self.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self.finished = self.now

    def event(self, enable_timing):
        def elapsed_time(end):
            assert enable_timing
            assert end.at <= self.finished, "the event has not happened yet"
            return (end.at - event.at) / 1000

        event = SimpleNamespace(elapsed_time=elapsed_time)
        event.record = lambda: setattr(event, "at", self.now)
        return event

    def new_graph(self):
        works = []
        return SimpleNamespace(works=works, replay=lambda: self.replay(works))

    @contextmanager
    def capture(self, graph, stream, capture_error_mode):
        assert not gc.isenabled(), "collecting another graph would end the capture"
        self.capturing = graph.works
        yield
        self.capturing = None


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimulatedGpu()
    fakes = {
        "get_device_properties": lambda device: SimpleNamespace(L2_cache_size=1024),
        "Stream": lambda device: object(),
        "stream": nullcontext,
        "synchronize": gpu.synchronize,
        "Event": gpu.event,
        "CUDAGraph": gpu.new_graph,
        "graph": gpu.capture,
        "get_sync_debug_mode": lambda: gpu.sync_mode,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "sync_mode", mode),
    }
    for name, fake in fakes.items():
        real = inspect.signature(getattr(torch.cuda, name))

        def checked(*arguments, real=real, fake=fake, **options):
            real.bind(*arguments, **options)
            return fake(*arguments, **options)

        monkeypatch.setattr(torch.cuda, name, checked)
    monkeypatch.setattr(timing, "_MIN_FLUSH_BYTES", 0)
    gpu.timer = GraphTimer(torch.device("cpu"))
    assert gpu.timer._filler.nbytes > 2 * 1024
    gpu.timer._filler = SimpleNamespace(sum=lambda: gpu.submit((FLUSH_US, True)))
    return gpu


@pytest.mark.parametrize("time_us", [3, 250, 40_000])
def test_the_graph_timer_finds_the_cold_time_without_overhead(gpu, time_us):
    measured = gpu.timer(lambda: gpu.submit((time_us, False)))
    assert measured.time_us == pytest.approx(time_us, rel=0.01)
    assert measured.low_us < measured.time_us < measured.high_us


def test_a_call_that_reads_on_the_host_is_refused_before_any_capture(gpu):
    with pytest.raises(RuntimeError, match="synchronizing"):
        gpu.timer(gpu.synchronize)
    assert gpu.timer(lambda: gpu.submit((30, False))).time_us == pytest.approx(30, rel=0.01)


@pytest.mark.filterwarnings("error")
def test_torchs_warning_about_its_debug_mode_does_not_leave_that_on(gpu, monkeypatch):
    def set_mode(mode):
        gpu.sync_mode = mode
        if mode == "error":
            warnings.warn("Synchronization debug mode is a prototype feature", stacklevel=1)

    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", set_mode)
    gpu.timer(lambda: gpu.submit((30, False)))
    assert gpu.sync_mode == 0


def test_median_and_spread_ignore_an_outlier():
    assert Timing.of([*range(1, 11), 10**6]) == Timing(6, 2, 10)
    with pytest.raises(RuntimeError, match="too short"):
        Timing.of([-0.2, 0, 0.1])


def test_host_timing_leaves_out_the_drain_and_the_first_batch(monkeypatch):
    clock, first = [0.0], iter([5.0])
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def costs(seconds):
        return lambda: clock.append(clock.pop() + seconds + next(first, 0))

    fast, slow = time_on_host([costs(2e-6), costs(9e-6)], drain=costs(1.0))
    assert (fast, slow) == (Timing(2, 2, 2), Timing(9, 9, 9))


def test_budget(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    limited, endless = Budget(5), Budget(None)
    assert not limited.spent
    now[0] += 6
    assert limited.spent
    assert not endless.spent
