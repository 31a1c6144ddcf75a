"""The real vendor route as a challenger, on a stand-in for `scaled_mm` and with made-up times."""

import pytest
import torch

import glowplug as gp
from glowplug.backends.compiled import CompiledBackend
from glowplug.jit.runtime import runtime_for
from glowplug.tuning.instruments import Instruments, using_instruments
from glowplug.tuning.timing import Timing
from tests.backends.vendor.conftest import _no_verdicts, double, scaled_mm  # noqa: F401
from tests.support import weight
from tests.tuning.test_gpu import slow_calls

pytestmark = [pytest.mark.kernel, pytest.mark.full, pytest.mark.not_simulated]


def test_the_vendor_wins_where_it_is_faster(device, request, tmp_path, monkeypatch):
    monkeypatch.setattr("glowplug.backends.choices._in_force", {})
    # Only layers that are not pinned get the vendor route, and "auto" passes over the interpreter.
    monkeypatch.setattr(CompiledBackend, "why_not_by_default", lambda *arguments: None)
    calls = request.getfixturevalue("double").calls
    now = [0]

    def timer(run):
        before = len(calls)
        run()
        now[0] += 1
        time_us = 1 if len(calls) > before else 2
        return Timing(time_us, time_us, time_us)

    layer = gp.Linear(weight("fp8_channel", 128, 128).to(device), activations="quantized")
    runtime = runtime_for(device)
    # This is the GPU test's check of its target, which must be able to fail.
    assert len(list(slow_calls(layer.spec, runtime, timer, [1, 8]))) == 2

    with using_instruments(Instruments(timer, lambda: now[0])):
        tuning = gp.warm_up(layer, max_tokens=8, tune=10, cache_dir=tmp_path).tuning
    assert [str(each) for each in tuning.dropped] == []
    (choice,) = tuning.choices
    assert (choice.choice.kernel, choice.changed) == ("vendor", True)
    calls.clear()
    with gp.freeze():
        layer(torch.randn(5, 128).to(device, layer.dtype))
    assert len(calls) == 1
    assert list(slow_calls(layer.spec, runtime, timer, [1, 8])) == []
