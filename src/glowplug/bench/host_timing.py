"""Time how long calls keep the host busy."""

import time
from collections.abc import Sequence

from glowplug.tuning.timing import US_PER_SECOND, Run, Timing

_HOST_SAMPLES = 45
_HOST_CALLS_PER_SAMPLE = 200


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
