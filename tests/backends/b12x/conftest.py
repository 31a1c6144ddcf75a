from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

import glowplug as gp
from glowplug import selection
from glowplug.backends import b12x
from glowplug.backends.b12x import dry_run
from glowplug.backends.b12x.trials import graphs
from glowplug.jit import runtime
from tests.backends.b12x import references
from tests.support import INTERPRETING

TARGET = gp.Target.parse("rtx5090")
needs_b12x = pytest.mark.skipif(find_spec("b12x") is None, reason="`make test-b12x` installs b12x")


@pytest.fixture(autouse=True)
def _b12x_turned_on(monkeypatch):
    """Each test also starts with nothing warm and nothing withdrawn."""
    monkeypatch.delenv("GLOWPLUG_B12X")
    selection._selections.clear()
    yield
    b12x.adapter.cache_clear()
    selection._selections.clear()
    selection._withdrawn.clear()


@contextmanager
def capturing():
    """Make b12x and our plans take the paths that they take while a CUDA graph is captured."""
    with patch("torch.cuda.is_current_stream_capturing", lambda: True):
        yield


def _replay_without_a_gpu(call, change_inputs):
    """A sound graph gives what its captured call would give on the changed inputs."""
    change_inputs()
    with capturing():
        return call()


@cache
def _enter():
    record = dry_run.enter(TARGET)
    if INTERPRETING:
        from glowplug.testing.interpreter import InterpreterRuntime, interpreter_runtime

        class GivesValues(InterpreterRuntime):
            executes = True

        interpreter_runtime(TARGET)
        references.fill_outputs()
        graphs.capture_and_replay = _replay_without_a_gpu
        stand_in = GivesValues(TARGET, dry_run.GPU)
        runtime._cuda_runtime = lambda index: stand_in
    return record


@pytest.fixture
def record(request, monkeypatch):
    """Be in a dry run. With the interpreter, it gives values, and warmup checks them."""
    if not request.config.getoption("--dry-run"):
        pytest.skip("needs a process of its own, which `make test-b12x` starts")
    # This process compiles as a worker does. `test_offline` covers those.
    monkeypatch.setattr("glowplug.backends.b12x.pool.build", lambda *_: ())

    def poisoned(tensor, *size, **options):
        result = new_empty(tensor, *size, **options)
        result.view(-1).view(torch.uint8).fill_(255 if result.is_floating_point() else 0)
        return result

    record = _enter()
    new_empty = torch.Tensor.new_empty
    if INTERPRETING:
        monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    return record


@pytest.fixture
def inject_fault(monkeypatch):
    """Make b12x call `fault` on each output of `op` that has at least `min_tokens` rows."""

    def inject(op, fault, min_tokens=1):
        from b12x.attention import paged
        from b12x.gemm import blockscaled
        from b12x.moe import fused_moe

        functions = {
            "gemm": (blockscaled, "mm_nvfp4"),
            "moe": (fused_moe, "run"),
            "attention": (paged, "run"),
        }
        module, name = functions[op]
        real = getattr(module, name)

        def faulty(*arguments, **options):
            result = real(*arguments, **options)
            out = options["binding"].output if "binding" in options else result
            if len(out) >= min_tokens:
                fault(out)
            return result

        monkeypatch.setattr(module, name, faulty)

    return inject
