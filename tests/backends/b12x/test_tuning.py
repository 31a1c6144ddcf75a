"""The real tuner on b12x's plans. Their values are computed, and their times are made up."""

from functools import partial

import pytest
import torch

import glowplug as gp
from glowplug.backends.b12x import dry_run
from glowplug.backends.b12x.pool import build as build_in_workers
from glowplug.backends.choices import choices_in_force
from glowplug.cache.base import BuildResult
from glowplug.jit.runtime import runtime_for
from glowplug.selection import use_choices
from glowplug.tuning.instruments import Instruments, using_instruments
from glowplug.tuning.timing import Timing
from tests.backends.b12x import layers
from tests.backends.b12x.checks import check_attention, check_linear
from tests.backends.b12x.conftest import capturing

pytestmark = [pytest.mark.dry_run_values, pytest.mark.full]

# The made-up clock counts timings, so a budget is how many there may be. That of attention must
# also cover the tuner's guess at how long b12x takes to compile.
GEMM_BUDGET, ATTENTION_BUDGET = 24, 80


class MadeUpCard:
    """Times calls as in a CUDA graph. b12x is twice as fast as all else, or half as fast."""

    def __init__(self, record):
        self._record = record
        self.b12x_wins = False
        self.timings = 0

    def runs_on_b12x(self, call):
        self._record.launches.clear()
        with capturing():
            call()
        return any(object_file for _, object_file in self._record.launches)

    def timer(self, call):
        self.timings += 1
        time_us = 1 if self.runs_on_b12x(call) == self.b12x_wins else 2
        return Timing(time_us, time_us, time_us)


@pytest.fixture
def card(record, monkeypatch):
    # The tuner draws its tensors on the GPU, which a dry run does not provide for.
    host_generator = torch.Generator
    monkeypatch.setattr(torch, "Generator", lambda device=None: host_generator())
    for name in "rand", "randn", "randint", "randperm":
        monkeypatch.setattr(torch, name, partial(on_the_host, getattr(torch, name)))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)

    made_up = MadeUpCard(record)
    with using_instruments(Instruments(made_up.timer, clock=lambda: made_up.timings)):
        yield made_up
    # Other tests share the runtime.
    runtime = runtime_for(dry_run.GPU)
    use_choices(runtime, dict.fromkeys(choices_in_force(runtime), ()))


def on_the_host(draw, *arguments, device=None, **options):
    return draw(*arguments, **options)


def build_nothing(jobs, context):
    """b12x then compiles in this process, at each bucket's trial."""
    return [(job, BuildResult()) for job in jobs]


@pytest.mark.parametrize("b12x_wins", [False, True])
@pytest.mark.parametrize("name", layers.LINEARS)
def test_a_linear_layer_runs_on_the_faster_kernel(card, name, b12x_wins, monkeypatch, tmp_path):
    monkeypatch.setattr("glowplug.backends.b12x.pool.build", build_nothing)
    # A dry run has no cuBLASLt.
    monkeypatch.setenv("GLOWPLUG_VENDOR", "0")
    card.b12x_wins = b12x_wins
    layer, w, bias = layers.linear(name, "auto")
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    routes = [layer.selection.route_for(tokens).activations for tokens in range(1, 10)]

    tuning = gp.warm_up(layer, max_tokens=9, tune=GEMM_BUDGET, cache_dir=tmp_path).tuning
    assert tuning.dropped == []
    assert addresses == [buffer.data_ptr() for buffer in layer.buffers()]
    assert routes == [layer.selection.route_for(tokens).activations for tokens in range(1, 10)]
    # With any other K, Triton cannot read b12x's buffers.
    has_rival = layer.spec.k % 128 == 0
    with gp.freeze():
        for tokens in 1, 8, 9:
            on_b12x = card.runs_on_b12x(partial(check_linear, layer, w, bias, tokens))
            assert on_b12x == (b12x_wins or not has_rival)


def test_a_short_prefill_moves_to_b12x_and_its_binaries_are_kept(card, monkeypatch, tmp_path):
    monkeypatch.setattr("glowplug.backends.b12x.pool.build", build_in_workers)
    # The tests' shared folder would hide whether a winner's files are copied to the cache.
    monkeypatch.delenv("B12X_COMPILE_CACHE_DIR")
    card.b12x_wins = True
    layer = layers.attention("auto")
    options = {"max_tokens": 40, "max_seqs": 1, "max_seq_len": 128, "cache_dir": tmp_path}
    prefill = partial(check_attention, layer, [(40, 70)], max_query_len=40)
    gp.warm_up(layer, **options)
    assert not card.runs_on_b12x(prefill)
    receipts = set(tmp_path.glob("b12x/receipts-*/*"))

    tuning = gp.warm_up(layer, tune=ATTENTION_BUDGET, **options).tuning
    assert tuning.dropped == []
    assert [each.choice.phase for each in tuning.choices if each.changed] == ["prefill"]
    assert len(set(tmp_path.glob("b12x/receipts-*/*")) - receipts) == 1
    with gp.freeze():
        assert card.runs_on_b12x(prefill)
