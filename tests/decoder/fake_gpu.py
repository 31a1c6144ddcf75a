"""Stands in for CUDA graphs and events, so that the check of dependent launch runs on a CPU."""

from dataclasses import dataclass, field

import torch

import glowplug as gp
from glowplug.decoder import dependent_launch
from glowplug.jit.dependent import launch_mode
from glowplug.jit.runtime import CudaRuntime


@dataclass
class FakeGpu:
    """A replay runs the captured call again, in the launch mode of its capture.

    times_us: what a replay takes, by whether it is dependent. A list is used up in order.
    captures, replays: whether each was dependent.
    """

    times_us: dict = field(default_factory=lambda: {True: 90.0, False: 100.0})
    has_dependent_kernels: bool = True
    captures: list = field(default_factory=list)
    replays: list = field(default_factory=list)

    def install(self, monkeypatch, target="sm90"):
        runtime = CudaRuntime(gp.Target.parse(target), torch.device("cpu"))
        monkeypatch.setattr(dependent_launch, "runtime_for", lambda device: runtime)
        monkeypatch.setattr(dependent_launch, "CudaRecorder", lambda device: self.capture)
        monkeypatch.setattr(dependent_launch, "_time_each_us", self._time_each_us)
        return self

    def capture(self, run):
        dependent = launch_mode.dependent
        self.captures.append(dependent)
        output = run()
        if dependent and self.has_dependent_kernels:
            launch_mode.dependent_count += 1

        def replay():
            self.replays.append(dependent)
            with gp.decoder.dependent_launches(dependent):
                output.copy_(run())

        return replay, output

    def _time_each_us(self, replays, device):
        times = []
        for replay in replays:
            replay()
            time = self.times_us[self.replays[-1]]
            times.append(time.pop() if isinstance(time, list) else time)
        return times
