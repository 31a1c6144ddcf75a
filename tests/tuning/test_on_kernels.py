"""Tuning of real Triton plans, whose values are computed and whose times are made up."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug.backends.choices import choices_in_force
from glowplug.jit.runtime import Runtime, runtime_for
from glowplug.selection import use_choices
from glowplug.tuning.instruments import Instruments, using_instruments
from glowplug.tuning.timing import Timing
from tests.cache.starts import Start
from tests.invariance import assert_same_bits, exact_tiles  # noqa: F401
from tests.simulator.runtime import SimulatedRuntime, simulating
from tests.support import BF16, assert_rows_close, weight

# No default for so few tokens has this many.
FASTEST_WARPS = 8
TIMING_SECONDS = 10


class MadeUpCard:
    """A call is fast if a matrix product of it runs with `FASTEST_WARPS`."""

    def __init__(self):
        self.timings = 0

    def timer(self, run):
        with watching() as products:
            run()
        self.timings += 1
        time_us = 1 if any(binary.warps == FASTEST_WARPS for binary in products) else 2
        return Timing(time_us, time_us, time_us)

    def in_use(self):
        return using_instruments(Instruments(self.timer, lambda: TIMING_SECONDS * self.timings))


@contextmanager
def watching():
    """Yield a list that gets each launched binary with a matrix product."""
    products, launch = [], Runtime.launch

    def record(runtime, binary, *arguments):
        if "BLOCK_M" in binary.constants:
            products.append(binary)
        launch(runtime, binary, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runtime, "launch", record)
        yield products


@pytest.fixture
def card(device):
    made_up = MadeUpCard()
    with made_up.in_use():
        yield made_up
    # Other tests share the runtime.
    runtime = runtime_for(device)
    use_choices(runtime, dict.fromkeys(choices_in_force(runtime), ()))


def warps_of_call(layer, x):
    with gp.freeze(), watching() as products:
        y = layer(x)
    assert_rows_close(y, x.float() @ layer.unpack()["weight"].dequantize().T)
    return {binary.warps for binary in products}


@pytest.mark.kernel
@pytest.mark.not_simulated
def test_a_linear_layer_runs_its_winner(device, card, tmp_path):
    layer = gp.Linear(
        weight("fp8_channel", 16, 128).to(device), activations="a16", backend="triton"
    )
    x = torch.randn(1, 128).to(device, BF16)
    options = {"max_tokens": 1, "cache_dir": tmp_path}
    gp.warm_up(layer, **options)
    assert FASTEST_WARPS not in warps_of_call(layer, x)

    (choice,) = gp.warm_up(layer, tune=20 * TIMING_SECONDS, **options).tuning.choices
    assert (choice.time_us, choice.default_us) == (1, 2)
    assert warps_of_call(layer, x) == {FASTEST_WARPS}
    assert card.timings <= 20


@pytest.mark.kernel
@pytest.mark.full
@pytest.mark.not_simulated
@pytest.mark.parametrize("case", ["llama", "qwen3_moe"])
def test_a_transformers_model_is_tuned_with_its_fused_blocks(device, card, tmp_path, case):
    pytest.importorskip("transformers")
    from tests.hf.fused.support import prefill_and_decode, stock_model

    stock = stock_model(case).half()
    model = gp.hf.convert(stock, device=device, backend="triton", page_size=16)
    expected = prefill_and_decode(model, lengths=(1,), steps=1)
    # No graphs, since their launches could not be watched.
    limits = {"max_tokens": 1, "max_seqs": 1, "max_seq_len": 16, "cudagraph_capture_sizes": [0]}
    tuning = gp.warm_up(model, tune=150 * TIMING_SECONDS, cache_dir=tmp_path, **limits).tuning

    tuned = {choice.layer for choice in tuning.choices}
    attention = model.model.layers[0].self_attn
    q, k, v = attention.q_proj.spec, attention.k_proj.spec, attention.v_proj.spec
    assert any(name.startswith(f"gemm {q.n + k.n + v.n}x{q.k} ") for name in tuned)
    ops = {"gemm", "attention", "moe"} if case == "qwen3_moe" else {"gemm", "attention"}
    assert {name.split()[0] for name in tuned} == ops
    assert not [each for each in tuning.dropped if "wrong answer" in each.reason]
    with gp.freeze(), watching() as products:
        found = prefill_and_decode(model, lengths=(1,), steps=1)
    assert_rows_close(found, expected)
    joined = [binary for binary in products if "joined" in binary.kernel.name]
    assert FASTEST_WARPS in {binary.warps for binary in joined}


class CompilingRuntime(SimulatedRuntime):
    """Builds and caches cubins as a GPU's runtime does, and then simulates their PTX."""

    compiles = True


def start_with_compiler(folder):
    card = MadeUpCard()
    runtime = CompilingRuntime(replace(gp.Target.parse("sm120"), sm_count=8))
    with simulating(runtime), card.in_use():
        layer = gp.Linear(weight("bf16", 16, 128), backend="triton")
        report = gp.warm_up(layer, max_tokens=1, tune=12 * TIMING_SECONDS, cache_dir=folder, jobs=1)
        warps = warps_of_call(layer, torch.randn(1, 128).to(BF16))
    return {
        "timings": card.timings,
        "compiled": gp.counters()["binaries_compiled"],
        "for candidates": report.tuning.compiled,
        "warps": sorted(warps),
    }


@pytest.mark.full
@pytest.mark.triton_version
def test_losers_stay_out_of_the_cache_and_a_second_start_compiles_nothing(tmp_path):
    first = Start(start_with_compiler, tmp_path).result()
    assert first["warps"] == [FASTEST_WARPS]
    assert first["for candidates"] > 1
    defaults = first["compiled"] - first["for candidates"]
    assert len(list(tmp_path.rglob("*.cubin"))) == defaults + 1
    second = Start(start_with_compiler, tmp_path).result()
    assert second == {"timings": 0, "compiled": 0, "for candidates": 0, "warps": [FASTEST_WARPS]}


@pytest.mark.kernel
@pytest.mark.full
@pytest.mark.not_simulated
@pytest.mark.usefixtures("exact_tiles")
def test_tuning_changes_no_bit_of_a_batch_invariant_layer(device, card, tmp_path):
    packed = weight("fp8_block", 128, 1024).to(device)
    layer = gp.Linear(packed, backend="triton", batch_invariant=True)
    x = torch.randn(40, 1024).to(device, BF16)
    before = layer(x)
    gp.warm_up(layer, max_tokens=8, tune=100 * TIMING_SECONDS, cache_dir=tmp_path)
    with watching() as products:
        assert_same_bits(layer(x[:3]), before[:3])
    assert {binary.warps for binary in products} == {FASTEST_WARPS}
