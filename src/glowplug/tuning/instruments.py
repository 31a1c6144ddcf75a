"""All that tuning measures with. Tests replace it, to tune without a GPU."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from glowplug.jit.runtime import Runtime
from glowplug.tuning.timing import GraphTimer, Timer

# Unmeasured defaults. They make a timing take about 15 ms, a quarter of the benchmark's.
_SAMPLES = 7
_REPLAY_US = 1000


@dataclass(frozen=True)
class Instruments:
    """A timer for the device, and a clock for the budget.

    Attributes:
        timer: Times a call. It makes the call at least once, and when it returns, the result of
            the last one holds what the timed work computed.
        clock: Returns seconds since any fixed moment.
        synchronize: Waits for the device. It raises once a fault has made the device unusable.
    """

    timer: Timer
    clock: Callable[[], float] = time.monotonic
    synchronize: Callable[[], None] = lambda: None


_replacements: list[Instruments] = []


@contextmanager
def using_instruments(instruments: Instruments) -> Iterator[None]:
    """Make all tuning in the block use `instruments`, on any runtime whose tensors have values."""
    _replacements.append(instruments)
    try:
        yield
    finally:
        _replacements.pop()


def instruments_for(runtime: Runtime) -> Instruments | None:
    """Return what times calls on `runtime`, if anything can. It holds no memory yet."""
    device = runtime.device
    if _replacements and device.type != "meta":
        return _replacements[-1]
    if not (runtime.executes and device.type == "cuda"):
        return None
    timer = GraphTimer(device, samples=_SAMPLES, replay_us=_REPLAY_US)
    return Instruments(timer, synchronize=partial(torch.cuda.synchronize, device))
