"""A rank dies or fails while a split model loads, warms, generates or reloads. No other hangs."""

import pytest
import torch

import glowplug as gp
from glowplug.weights.targets import TargetStager
from tests.hf.parallel.support import IDS, PROMPTS, load, saved
from tests.hf.test_generation import stand_in_for_cuda
from tests.parallel.support import DIED, die, on_ranks, outcome_of

pytestmark = pytest.mark.slow

# The harness gives up long before this, so a rank that waits for the timeout fails its test.
NEVER = 3600
VICTIM = 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"), "llama")


def run_out_of_memory():
    raise torch.OutOfMemoryError("no room")


def strike_at_call(group, owner, name, number, fault):
    """On the victim, call `fault` before that call of a method."""
    if group.rank() != VICTIM:
        return
    method, calls = getattr(owner, name), []

    def counted(*arguments, **options):
        calls.append(None)
        if len(calls) == number:
            fault()
        return method(*arguments, **options)

    setattr(owner, name, counted)


def loading(group, folder, fault):
    strike_at_call(group, TargetStager, "commit", 4, fault)
    load(folder, group)


def warming(group, folder, fault):
    unit = gp.WarmupUnit("faulty", 0, fault if group.rank() == VICTIM else lambda: None)
    gp.warm_up([load(folder, group), unit])


def capturing(group, folder, fault):
    stand_in_for_cuda(pytest.MonkeyPatch())
    model = load(folder, group)
    strike_at_call(group, gp.Linear, "forward", 9, fault)
    gp.warm_up(model, max_seq_len=16, cudagraph_capture_sizes=[2])


def generating(group, folder, fault):
    model = load(folder, group)
    strike_at_call(group, gp.Linear, "forward", 40, fault)
    model.generate(**PROMPTS, max_new_tokens=8, min_new_tokens=8)


def calling(group, folder, fault):
    model = load(folder, group)
    strike_at_call(group, gp.Linear, "forward", 9, fault)
    model(IDS)


def reloading(group, folder, fault):
    model = load(folder, group)
    strike_at_call(group, TargetStager, "commit", 4, fault)
    gp.WeightManager(model).reload(folder)


PHASES = [loading, warming, capturing, generating, calling, reloading]


def outcome_on_rank(group, phase, folder, fault):
    return outcome_of(phase, group, folder, fault)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.full)])
@pytest.mark.parametrize("phase", PHASES)
def test_a_killed_rank_is_named_on_all_others(folder, phase, size):
    outcomes = on_ranks(size, outcome_on_rank, phase, folder, die, timeout=NEVER, may_die=[VICTIM])
    assert outcomes.pop(VICTIM) == DIED
    for outcome in outcomes:
        assert f"rank {VICTIM} died" in outcome


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.full)])
@pytest.mark.parametrize("phase", PHASES)
def test_an_error_on_one_rank_is_raised_on_all(folder, phase, size):
    outcomes = on_ranks(size, outcome_on_rank, phase, folder, run_out_of_memory, timeout=NEVER)
    assert "no room" in outcomes.pop(VICTIM)
    for outcome in outcomes:
        assert f"rank {VICTIM}" in outcome
        assert "no room" in outcome


def warm_while_one_rank_is_frozen(group):
    spec = gp.GemmSpec(128, 1024)
    options = {"target": "sm120", "backend": "triton", "max_tokens": 1, "group": group}
    if group.rank() != VICTIM:
        return outcome_of(gp.warm_up, spec, **options)
    with gp.freeze():
        return outcome_of(gp.warm_up, spec, **options)


def test_a_late_compile_in_one_ranks_warmup_is_raised_on_all():
    other, frozen = on_ranks(2, warm_while_one_rank_is_frozen, timeout=NEVER)
    assert frozen.startswith("LateCompileError: ")
    assert other == frozen.replace(": ", f": rank {VICTIM}: ", 1)


def warm_differently(group, folder):
    stand_in_for_cuda(pytest.MonkeyPatch())
    model = load(folder, group)
    return (
        outcome_of(gp.warm_up, model, max_seq_len=16 + group.rank()),
        outcome_of(gp.start_warm_up(model).wait),
        len(model.generate(**PROMPTS, max_new_tokens=2)),
    )


def test_ranks_that_could_capture_different_graphs_are_refused(folder):
    for different, background, rows in on_ranks(2, warm_differently, folder):
        assert different.endswith("the same max_seq_len: rank 0 has 16, and rank 1 has 17")
        assert "decode steps cannot be warmed in the background" in background
        assert rows == 2
