"""A `DecoderBlock` whose layers run on b12x, with our own kernels between them."""

from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug.decoder import DecoderBlock
from glowplug.errors import FallbackWarning
from glowplug.jit.runtime import runtime_for
from tests.backends.b12x.checks import SMALL_LIMITS
from tests.backends.b12x.conftest import capturing
from tests.decoder.support import (
    DESIGNS,
    make_block,
    modules_of,
    oracle,
    random_sequences,
    run_in_steps,
)
from tests.decoder.twins import as_twin, check_every_way_on_twins

pytestmark = [pytest.mark.dry_run_values, pytest.mark.usefixtures("record")]

GPU = torch.device("cuda", 0)
# Sizes and a format that b12x takes for every layer.
FOR_B12X = {"heads": 2, "kv_heads": 1, "head_dim": 128, "page_size": 64}
FOR_B12X |= {"format": "nvfp4", "activations": "auto", "calibrated": True}
DENSE = replace(DESIGNS["llama"], **FOR_B12X)
SPARSE = replace(DESIGNS["qwen3-moe"], **FOR_B12X)
# Within SMALL_LIMITS: prefill with quantized activations, decode, and a few speculative tokens.
STEPS = [(9, 0), (1, 1), (1, 2)]


@pytest.fixture
def late(monkeypatch):
    """The binaries that were launched with no warmup having loaded them."""
    runtime, binaries = runtime_for(GPU), []
    launch = runtime.launch

    def note_if_late(binary, *arguments):
        if binary not in runtime._launchers:
            binaries.append(binary)
        launch(binary, *arguments)

    monkeypatch.setattr(runtime, "_launchers", {})
    monkeypatch.setattr(runtime, "launch", note_if_late)
    return binaries


def check_block(design, block):
    sequences = random_sequences(design, STEPS)
    assert block.why_unfused() is None
    with gp.freeze():
        fused = torch.cat(run_in_steps(design, [block], None, sequences, STEPS)).float()
        block.output.register_forward_hook(lambda *_: None)
        unfused = torch.cat(run_in_steps(design, [block], None, sequences, STEPS)).float()
    exact = torch.cat([oracle(design, [block], None, x) for x in sequences])
    assert (unfused - exact).norm() < 0.2 * exact.norm()
    assert (fused - unfused).norm() < 0.02 * exact.norm()


def block_on_b12x(design):
    modules = modules_of(design, "auto", GPU)
    if design.experts:
        # b12x needs gate and up under one global scale.
        gate, _, down = modules["moe"].unpack().values()
        dense = gate.dequantize()
        gate, up = gp.quantize([dense, dense.flip(1)], design.format)
        modules["moe"] = gp.MoE(gate, up, replace(down, input_scale=None), top_k=2)
    return DecoderBlock(design.features, **modules)


@pytest.mark.parametrize("design", [DENSE, SPARSE], ids=["dense", "experts"])
def test_a_warm_block_computes_what_its_layers_do(design, late):
    block = block_on_b12x(design)
    gp.warm_up(block, **SMALL_LIMITS)
    assert [layer.backend for layer in block.layers()] == ["b12x"] * len(block.layers())
    check_block(design, block)
    assert not late


@pytest.mark.full
@pytest.mark.parametrize("design", [DENSE, SPARSE], ids=["dense", "experts"])
def test_a_split_block_computes_the_same_in_every_way(design, late):
    block = as_twin(block_on_b12x(design))
    gp.warm_up(block, **SMALL_LIMITS | {"max_tokens": 18})
    assert {layer.backend for layer in block.layers()} == {"b12x"}
    # From 9 tokens on, b12x quantizes.
    with gp.freeze():
        check_every_way_on_twins(design, block, chunk=9)
    assert not late


def test_attention_is_fused_with_rope_wherever_triton_takes_it(record, late, monkeypatch):
    block = make_block(DENSE, "auto", GPU)
    gp.warm_up(block, **SMALL_LIMITS)
    assert block.attention.backend == "b12x"
    sequences = random_sequences(DENSE, STEPS)
    runtime, launched = runtime_for(GPU), []
    launch = runtime.launch

    def note(binary, *arguments):
        launched.append(binary.name)
        launch(binary, *arguments)

    def run_and_list_kernels():
        launched.clear()
        with gp.freeze():
            result = torch.cat(run_in_steps(DENSE, [block], None, sequences, STEPS)).float()
        return result, " ".join(launched)

    monkeypatch.setattr(runtime, "launch", note)
    eager, eager_kernels = run_and_list_kernels()
    with capturing():
        captured, captured_kernels = run_and_list_kernels()
    assert "rope_attention" in eager_kernels
    assert "enter_bucket" not in eager_kernels
    assert "rope_attention" not in captured_kernels
    assert "enter_bucket" in captured_kernels
    assert (eager - captured).norm() < 0.02 * eager.norm()
    assert not late


def spoil(out):
    out.mul_(1.5)


@pytest.mark.parametrize("op", ["gemm", "attention"])
def test_after_a_failed_trial_the_successors_kernels_are_warm(op, inject_fault, late):
    block = make_block(DENSE, "auto", GPU)
    inject_fault(op, spoil)
    with pytest.warns(FallbackWarning):
        gp.warm_up(block, **SMALL_LIMITS)
    assert (block.down if op == "gemm" else block.attention).backend == "triton"
    check_block(DENSE, block)
    assert not late


def test_they_are_also_warm_if_another_scheduler_takes_the_block_first(inject_fault, late):
    # This entry point has no limits for attention, so b12x would compile all of its buckets.
    attention = modules_of(DENSE, "triton", GPU)["attention"]
    block = DecoderBlock(
        DENSE.features, **modules_of(DENSE, "auto", GPU) | {"attention": attention}
    )
    units = [
        module.b12x_warmup_provider.get_b12x_warmup_unit(module, (1, 9), None)
        for module in (block, *block.layers())
    ]
    inject_fault("gemm", spoil)
    with pytest.warns(FallbackWarning):  # noqa: PT031
        for unit in units:
            unit.compile()
    assert block.down.backend == "triton"
    check_block(DENSE, block)
    assert not late
