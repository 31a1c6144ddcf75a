"""Fixtures for `kernel` tests, which run in the interpreter, in the PTX simulator, or on a GPU."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug.jit.runtime import Runtime
from tests.simulator.runtime import simulating, simulator_for
from tests.support import INTERPRETING, PoisonedMemory


@pytest.fixture
def target():
    """Tests that should see several architectures parametrize this."""
    return "sm120"


@pytest.fixture
def device(request, target):
    def small_gpu():
        """With few SMs, shapes that are small enough for a CPU reach every variant."""
        return replace(gp.Target.parse(target), sm_count=8)

    with ExitStack() as stack:
        name = "cpu"
        if request.config.getoption("--simulate"):
            stack.enter_context(simulating(simulator_for(small_gpu())))
        elif INTERPRETING:
            from glowplug.testing import use_interpreter

            use_interpreter(small_gpu())
        elif torch.cuda.is_available():
            name = "cuda"
        else:
            pytest.skip("needs a GPU, --simulate or TRITON_INTERPRET=1")
        stack.enter_context(PoisonedMemory())
        yield torch.device(name)


@pytest.fixture
def launched(monkeypatch):
    """The binaries launched so far, in order."""
    binaries, launch = [], Runtime.launch

    def record(self, binary, *arguments):
        binaries.append(binary)
        launch(self, binary, *arguments)

    monkeypatch.setattr(Runtime, "launch", record)
    return binaries
