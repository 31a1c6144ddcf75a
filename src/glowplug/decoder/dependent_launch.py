"""Check on the GPU whether a decode step should use programmatic dependent launch."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from glowplug._util.graph_capture import CudaRecorder
from glowplug._util.launch_mode import launch_mode
from glowplug.jit.dependent import dependent_launches, has_dependent_launch
from glowplug.jit.runtime import runtime_for

# Each is a number of replays of both graphs. They are kept low, since they add to start-up.
_COMPARED_TRIALS = 8
_TIMED_ROUNDS = 10


@dataclass(frozen=True)
class LaunchChoice:
    """Whether to use dependent launch. As a string, it is a sentence with all of its fields.

    Attributes:
        enabled: The argument for `dependent_launches`.
        reason: Why it is on or off.
        dependent_us: The median time of a step with dependent launch, or None if none was timed.
        ordinary_us: The same without.
    """

    enabled: bool
    reason: str
    dependent_us: float | None = None
    ordinary_us: float | None = None

    def __str__(self) -> str:
        sentence = f"{'on' if self.enabled else 'off'}: {self.reason}"
        if self.dependent_us is None or self.ordinary_us is None:
            return sentence
        return f"{sentence} ({self.dependent_us:.1f} us with it, {self.ordinary_us:.1f} us without)"


@dataclass(frozen=True)
class _Graph:
    replay: Callable[[], None]
    output: Tensor

    def result(self) -> Tensor:
        self.replay()
        return self.output.clone()


def why_unavailable(device: torch.device) -> str | None:
    """Return why kernels on `device` cannot be launched as dependents, or None if they can."""
    runtime = runtime_for(device)
    if runtime is None or not runtime.on_gpu:
        return f"it needs an NVIDIA GPU, and the step runs on {device}"
    if not has_dependent_launch(runtime):
        return f"it needs SM90 or later, and {device} is SM{runtime.target.arch}"
    return None


def check_dependent_launch(
    step: Callable[[], Tensor], set_inputs: Callable[[int], None], device: torch.device | str
) -> LaunchChoice:
    """Capture a step with and without dependent launch, and compare the results and the times.

    Dependent launch is chosen only if it gives the same bits and is no slower. Call this after
    warmup, and then capture your own graphs inside `dependent_launches(choice.enabled)`.

    Args:
        step: Runs one decode step and returns its result. It must do real work, not only padding,
            must suit a CUDA graph, and must not wait for other ranks.
        set_inputs: Takes the number of a trial, and writes that trial's inputs in place. Trials
            must differ: with equal inputs, a read that comes too early would find the right values
            left over from the replay before.
        device: Where the step runs.

    Returns:
        The choice. It is off if the device has no dependent launch, or if only the capture with
        dependent launch fails. An error that the step raises without it is passed on.

    Raises:
        TypeError: `step` does not return a tensor.
    """
    device = torch.device(device)
    if reason := why_unavailable(device):
        return LaunchChoice(False, reason)

    set_inputs(0)
    launches_before = launch_mode.dependent_count
    try:
        dependent = _capture(step, device, dependent=True)
    except Exception as error:
        # This raises if the step itself is at fault. A capture that succeeds also takes torch's
        # random generator out of the capturing state, in which a failed one can leave it.
        _capture(step, device, dependent=False)
        first_line = str(error).strip().partition("\n")[0]
        return LaunchChoice(False, f"its capture failed: {type(error).__name__}: {first_line}")
    if launch_mode.dependent_count == launches_before:
        return LaunchChoice(False, "no kernel of the step supports it")
    ordinary = _capture(step, device, dependent=False)

    if reason := _why_results_fail(dependent, ordinary, set_inputs):
        return LaunchChoice(False, reason)
    times = _median_times_us(dependent.replay, ordinary.replay, device)
    dependent_us, ordinary_us = times
    if dependent_us > ordinary_us:
        return LaunchChoice(False, "the step is slower with it", *times)
    return LaunchChoice(True, "the step gives the same bits and is no slower", *times)


def _capture(step: Callable[[], Tensor], device: torch.device, *, dependent: bool) -> _Graph:
    # Each graph has its own recorder, so that a failed capture cannot spoil the other's memory.
    with dependent_launches(dependent):
        replay, output = CudaRecorder(device)(step)
    if not isinstance(output, Tensor):
        raise TypeError(f"step must return a tensor, got {type(output).__name__}")
    return _Graph(replay, output)


def _why_results_fail(
    dependent: _Graph, ordinary: _Graph, set_inputs: Callable[[int], None]
) -> str | None:
    """Return why the two graphs cannot be said to give the same bits, or None if they can."""

    def result_of(graph: _Graph, trial: int) -> Tensor:
        # Each replay needs this, since a step may overwrite its inputs.
        set_inputs(trial)
        return graph.result()

    previous, results_vary = None, False
    for trial in range(1, _COMPARED_TRIALS + 1):
        # The dependent graph goes first, so that what it finds in memory is from another trial.
        actual = result_of(dependent, trial)
        expected = result_of(ordinary, trial)
        if expected.isnan().any():
            return "the step's result holds NaN, so equal bits would prove nothing"
        if not _same_bits(actual, expected):
            if not _same_bits(result_of(ordinary, trial), expected):
                return "the step's result varies even without it, so it cannot be checked"
            return "the step gives other bits with it"
        if previous is not None and not _same_bits(previous, expected):
            results_vary = True
        previous = expected
    if not results_vary:
        return "every trial gives the same result, so equal bits would prove nothing"
    return None


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.flatten().view(torch.uint8), second.flatten().view(torch.uint8))


def _median_times_us(
    first: Callable[[], None], second: Callable[[], None], device: torch.device
) -> tuple[float, float]:
    """Time two replays in turn, so that a drift of the GPU's clock affects both alike."""
    times_us = _time_each_us([first, second] * _TIMED_ROUNDS, device)
    return statistics.median(times_us[0::2]), statistics.median(times_us[1::2])


def _time_each_us(replays: Sequence[Callable[[], None]], device: torch.device) -> list[float]:
    """The host queues all replays before it waits, so that its own speed stays out of the times."""
    with torch.cuda.device(device):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(replays) + 1)]
        # This keeps the GPU busy while the first timed replay is queued.
        replays[-1]()
        events[0].record()
        for replay, end in zip(replays, events[1:], strict=True):
            replay()
            end.record()
        events[-1].synchronize()
    return [1000 * start.elapsed_time(end) for start, end in pairwise(events)]
