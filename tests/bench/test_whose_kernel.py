"""`bench` names the kernel that it has timed, and no goal counts the vendor's time."""

import pytest

import glowplug as gp
from glowplug.backends.choices import VENDOR, Choice
from glowplug.backends.compiled import CompiledBackend
from glowplug.bench.cases import Case
from glowplug.bench.goals import Goal
from glowplug.bench.kernels import KernelBench
from glowplug.bench.machine import BenchGpu, Ceilings
from glowplug.bench.results import OWN_KERNEL, Result
from glowplug.jit.runtime import runtime_for
from glowplug.selection import use_choices
from glowplug.tuning.timing import Budget, Timing
from tests.backends.vendor.conftest import _no_verdicts, double, scaled_mm  # noqa: F401
from tests.support import weight

SPEC = gp.GemmSpec(128, 128, format="fp8_channel", activations="quantized")


def exactly(time_us):
    return Timing(time_us, time_us, time_us)


def measure(device, timer, case, backend="auto"):
    bench_gpu = BenchGpu(device, runtime_for(device), timer)
    bench = KernelBench(bench_gpu, Ceilings(1e9, {}), [], backend, Budget(None))
    *_, result = bench.measure(case)
    return result


@pytest.mark.parametrize(("own", "measured"), [(exactly(20), 0.5), ("it was not reached", None)])
def test_a_goal_takes_the_time_of_our_own_kernel(own, measured):
    peers = {"torch._scaled_mm": exactly(10), OWN_KERNEL: own}
    result = Result("device", "gemm", "1", timing=exactly(10), peers=peers)
    result.facts = {"kernel": "vendor", "bandwidth_share": 1.0}
    for against in "torch._scaled_mm", "bandwidth":
        verdict = Goal("goal", against, at_least=0.9).judge([result])
        assert (verdict["measured"], bool(verdict["met"])) == (measured, False)


@pytest.mark.kernel
@pytest.mark.full
@pytest.mark.not_simulated
def test_the_result_names_the_kernel_that_ran(device, request, monkeypatch):
    # "auto" passes over the interpreter.
    monkeypatch.setattr(CompiledBackend, "why_not_by_default", lambda *arguments: None)
    monkeypatch.setattr("glowplug.backends.choices._in_force", {})
    calls = request.getfixturevalue("double").calls
    layer = gp.Linear(weight(SPEC.format, SPEC.n, SPEC.k).to(device), activations="quantized")
    use_choices(runtime_for(device), {layer.selection.subject: (Choice(1, 8, VENDOR),)})

    def timer(run):
        before = len(calls)
        run()
        return exactly(10 if len(calls) > before else 30)

    # A size that no warmup has checked stays on Triton.
    unwarmed = measure(device, timer, Case(SPEC, 2))
    assert (unwarmed.facts["kernel"], unwarmed.peers) == ("triton", {})
    gp.warm_up(layer, max_tokens=2)
    warmed = measure(device, timer, Case(SPEC, 2))
    assert [warmed.facts[key] for key in ("backend", "kernel", "tuned")] == ["triton", VENDOR, True]
    assert (warmed.timing, warmed.peers) == (exactly(10), {OWN_KERNEL: exactly(30)})


@pytest.mark.kernel
@pytest.mark.full
@pytest.mark.not_simulated
def test_a_call_that_is_wrong_only_as_it_is_timed_gets_no_time(device):
    def timer(run):
        run().zero_()
        return exactly(10)

    result = measure(device, timer, Case(SPEC, 1), backend="triton")
    assert result.timing is None
    assert result.failure.startswith("wrong answer in a CUDA graph")
