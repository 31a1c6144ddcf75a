"""These tests run the shipped kernels: on a GPU if there is one, or else in the interpreter."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import glowplug as gp
from glowplug.jit.runtime import Runtime
from tests.conftest import INTERPRETING


@pytest.fixture
def target():
    """Tests that should see several architectures parametrize this."""
    return "sm120"


@pytest.fixture
def device(target):
    if INTERPRETING:
        from glowplug.testing import use_interpreter

        # With few SMs, shapes that are small enough to interpret reach every variant.
        use_interpreter(replace(gp.Target.parse(target), sm_count=8))
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU or TRITON_INTERPRET=1, which `make test` sets for a second run")
    with _PoisonedMemory():
        yield torch.device("cpu" if INTERPRETING else "cuda")


class _PoisonedMemory(TorchDispatchMode):
    """Fill all scratch and outputs with bits that read as NaN, or as -1."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.aten.new_empty.default:
            result.view(-1).view(torch.uint8).fill_(255)
        return result


@pytest.fixture
def launched(monkeypatch):
    """The binaries launched so far, in order."""
    binaries, launch = [], Runtime.launch

    def record(self, binary, *arguments):
        binaries.append(binary)
        launch(self, binary, *arguments)

    monkeypatch.setattr(Runtime, "launch", record)
    return binaries
