"""The check chooses dependent launch only for a step that is equal and no slower with it."""

import pytest
import torch

from glowplug.decoder import LaunchChoice, check_dependent_launch, dependent_launches
from glowplug.jit.dependent import launch_mode
from tests.decoder.fake_gpu import FakeGpu


@pytest.fixture
def gpu(monkeypatch):
    return FakeGpu().install(monkeypatch)


def check(step=lambda x: x * 2):
    """The step's input is a tensor that holds the number of the trial."""
    x = torch.zeros(2, 3, dtype=torch.bfloat16)
    choice = check_dependent_launch(lambda: step(x), x.fill_, "cpu")
    assert not launch_mode.dependent
    return choice


def assert_off(choice, reason):
    assert not choice.enabled
    assert reason in choice.reason


@pytest.mark.parametrize(("time_us", "enabled"), [(90.0, True), (100.0, True), (100.5, False)])
def test_equal_bits_leave_it_to_the_times(gpu, time_us, enabled):
    gpu.times_us[True] = time_us
    choice = check()
    assert (choice.enabled, choice.dependent_us, choice.ordinary_us) == (enabled, time_us, 100)
    assert gpu.replays == [True, False] * (len(gpu.replays) // 2)


def test_one_outlier_does_not_decide(gpu):
    gpu.times_us[True] = [90.0] * 9 + [5000.0]
    assert check().enabled
    gpu.times_us[True] = [110.0] * 9 + [1.0]
    assert_off(check(), "slower")


def test_the_sentence_has_the_outcome_the_reason_and_the_times(gpu):
    assert str(check()) == (
        "on: the step gives the same bits and is no slower (90.0 us with it, 100.0 us without)"
    )
    assert str(LaunchChoice(False, "a reason")) == "off: a reason"


@pytest.mark.parametrize("bad_trial", [1, 8])
def test_one_other_bit_in_one_trial_turns_it_off(gpu, bad_trial):
    def step(x):
        result = x * torch.tensor([1, 1, 0])
        if launch_mode.dependent and x[0, 0] == bad_trial:
            # This equals 0.0, and has another sign bit.
            result[1, 2] = -0.0
        return result

    choice = check(step)
    assert_off(choice, "other bits")
    assert choice.dependent_us is None


def test_a_read_of_what_the_last_replay_left_turns_it_off(gpu):
    between_kernels = torch.zeros(2, 3)

    def step(x):
        too_early = between_kernels.clone()
        between_kernels.copy_(x)
        return too_early if launch_mode.dependent else between_kernels.clone()

    assert_off(check(step), "other bits")


def test_a_step_may_overwrite_its_inputs(gpu):
    assert check(lambda x: x.add_(1).clone()).enabled


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda x: x * torch.nan, "NaN"),
        (torch.zeros_like, "every trial gives the same result"),
        (torch.rand_like, "varies even without it"),
    ],
)
def test_a_step_that_can_prove_nothing_turns_it_off(gpu, step, reason):
    assert_off(check(step), reason)


def test_a_step_with_no_dependent_kernel_turns_it_off(gpu):
    gpu.has_dependent_kernels = False
    assert_off(check(), "no kernel of the step supports it")


def test_a_capture_that_fails_only_with_it_turns_it_off(gpu):
    def step(x):
        if launch_mode.dependent:
            raise RuntimeError("operation not supported\nand a page of advice")
        return x * 2

    assert str(check(step)) == "off: its capture failed: RuntimeError: operation not supported"


def test_a_broken_step_raises(gpu):
    with pytest.raises(ZeroDivisionError):
        check(lambda x: 1 / 0)
    with pytest.raises(TypeError, match="step must return a tensor, got tuple"):
        check(lambda x: (x,))


def test_a_device_without_it_runs_nothing(monkeypatch):
    assert_off(check(lambda x: 1 / 0), "needs an NVIDIA GPU")
    FakeGpu().install(monkeypatch, "sm89")
    assert_off(check(lambda x: 1 / 0), "needs SM90 or later, and cpu is SM89")


def test_the_switch_takes_only_a_boolean():
    with pytest.raises(TypeError, match="enabled"), dependent_launches("off"):
        pass
