"""`DecoderBlock` on its fused kernels."""

from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug.decoder import DecoderBlock
from tests.decoder.support import (
    DESIGNS,
    make_block,
    modules_of,
    oracle,
    quantized,
    random_norm,
    random_sequences,
    run_in_steps,
)
from tests.support import FORMATS, assert_rows_close, weight

pytestmark = pytest.mark.kernel

LLAMA = DESIGNS["llama"]
# Prefill, decode, and a mix of decode and a few speculative tokens.
STEPS = [(19, 3), (1, 1), (1, 3)]
# Kernels that only add up another's parts, or only copy to the cache.
UNFUSED_KERNELS = {"sum_splits", "sum_routes", "write_kv"}


def quick_or_full(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in names]


def assert_matches_oracle(design, blocks, device, steps=STEPS):
    norm = random_norm(design.hidden, design).to(device)
    sequences = random_sequences(design, steps)
    results = run_in_steps(design, blocks, norm, sequences, steps)
    for x, result in zip(sequences, results, strict=True):
        assert_rows_close(result, oracle(design, blocks, norm, x), 3e-2)


@pytest.mark.parametrize("name", quick_or_full(DESIGNS, quick=("llama", "qwen3-moe")))
def test_two_blocks_match_the_oracle(name, device, launched):
    design = DESIGNS[name]
    blocks = [make_block(design, "triton", device) for _ in range(2)]
    assert blocks[0].why_unfused() is None
    assert_matches_oracle(design, blocks, device)
    assert launched
    assert not {binary.kernel.name for binary in launched} & UNFUSED_KERNELS


# Each design, and how many of two blocks' attention norms and MLP norms take a launch in decode.
# K is long enough to split.
WIDE = replace(LLAMA, hidden=512)
NORM_LAUNCHES = {
    "dense": (WIDE, 2),
    "experts": (DESIGNS["qwen3-moe"], 0),
    "scaled branches": (replace(WIDE, features=DESIGNS["granite"].features), 2),
    "biases": (replace(LLAMA, bias=True), 4),
    "float16": (replace(LLAMA, dtype=torch.float16), 4),
    "one qkv layer": (replace(LLAMA, joined=True), 4),
    # The first block has no branch to normalize yet.
    "post-norms": (replace(DESIGNS["gemma3"], dtype=torch.bfloat16), 3),
}


@pytest.mark.parametrize("name", quick_or_full(NORM_LAUNCHES, quick=("dense",)))
def test_in_decode_other_kernels_do_the_norms_that_they_can(name, device, launched):
    design, count = NORM_LAUNCHES[name]
    blocks = [make_block(design, "triton", device) for _ in range(2)]
    steps = [(1, 1), (0, 1)]
    # Rows whose norms are far from 1, and from each other's, show a factor that is missing.
    sequences = [
        x * size for x, size in zip(random_sequences(design, steps), (4, 0.3), strict=True)
    ]
    results = run_in_steps(design, blocks, None, sequences, steps)
    for x, result in zip(sequences, results, strict=True):
        assert_rows_close(result - x, oracle(design, blocks, None, x) - x, 3e-2)
    # `finish` takes one more.
    assert sum(binary.kernel.name == "add_norm" for binary in launched) == len(steps) * (count + 1)


@pytest.mark.full
@pytest.mark.parametrize(
    ("design", "tokens"), [(quantized(DESIGNS["qwen3-moe"]), 1), (DESIGNS["qwen3-moe"], 17)]
)
def test_quantized_rows_and_longer_batches_keep_both_norms(design, tokens, device, launched):
    steps = [(tokens,)]
    block = make_block(design, "triton", device)
    run_in_steps(design, [block], None, random_sequences(design, steps), steps)
    assert sum(binary.kernel.name == "add_norm" for binary in launched) == 3


@pytest.mark.parametrize("name", ["llama", pytest.param("qwen3-moe", marks=pytest.mark.full)])
@pytest.mark.parametrize("format", quick_or_full(FORMATS[1:], quick=("nvfp4",)))
def test_quantized_activations_match_the_unfused_block(name, format, device):
    """Each calibrated layer has an input scale of its own."""
    design, steps = quantized(replace(DESIGNS[name], format=format)), [(5, 2), (1, 1)]
    block = make_block(design, "triton", device)
    sequences = random_sequences(design, steps)
    fused = torch.cat(run_in_steps(design, [block], None, sequences, steps)).float()
    block.output.register_forward_hook(lambda *_: None)
    unfused = torch.cat(run_in_steps(design, [block], None, sequences, steps)).float()
    exact = torch.cat([oracle(design, [block], None, x) for x in sequences])
    # A last bit may move a value to the next code. That must stay well below quantizing's error.
    assert (fused - unfused).norm() < 0.5 * (unfused - exact).norm()


def test_layers_of_several_formats_and_back_ends_share_a_block(device, launched):
    modules = modules_of(LLAMA, "triton", device)
    modules["qkv"][1] = gp.Linear(weight("fp8_channel", 128, 256).to(device), backend="triton")
    modules["gate_up"][0] = gp.Linear(weight("bf16", 256, 256).to(device), backend="torch")
    modules["down"] = gp.Linear(weight("bf16", 256, 256).to(device), backend="torch")
    block = DecoderBlock(LLAMA.features, **modules)
    assert_matches_oracle(LLAMA, [block], device, steps=[(3,), (1,)])
    assert block.why_unfused() is None
    assert block.selection.plan.notes
    assert "write_kv" not in {binary.kernel.name for binary in launched}


def test_a_block_with_a_hook_runs_unfused_between_fused_ones(device):
    blocks = [make_block(LLAMA, "triton", device) for _ in range(3)]
    rows_seen = []
    hook = blocks[1].down.register_forward_hook(lambda _, x, y: rows_seen.append(len(y)))
    assert "has a hook" in blocks[1].why_unfused()
    assert_matches_oracle(LLAMA, blocks, device, steps=[(2,)])
    assert rows_seen == [2]
    hook.remove()
    assert blocks[1].why_unfused() is None


def test_float32_norms_run_unfused(device):
    block = make_block(LLAMA, "triton", device)
    block.mlp_norm.float()
    assert "one is float32" in block.why_unfused()
    assert_matches_oracle(LLAMA, [block], device, steps=[(2,)])


def test_weights_at_odd_addresses_are_read_whole(device):
    """Tensors that are views of one flat buffer, as sharded trainers keep them."""
    design = DESIGNS["qwen3-moe"]
    block = make_block(design, "triton", device)
    for parameter in block.parameters():
        shifted = parameter.new_zeros(parameter.numel() + 1)[1:].view_as(parameter)
        parameter.data = shifted.copy_(parameter)
    assert block.why_unfused() is None
    assert_matches_oracle(design, [block], device, steps=[(2,), (1,)])


def test_a_reload_reaches_the_fused_kernels(device):
    block, other = (make_block(LLAMA, "triton", device) for _ in range(2))
    steps = [(1,)]
    sequences = random_sequences(LLAMA, steps)
    before, expected = (run_in_steps(LLAMA, [b], None, sequences, steps)[0] for b in (block, other))
    gp.WeightManager(block).reload(other.state_dict())
    (after,) = run_in_steps(LLAMA, [block], None, sequences, steps)
    assert torch.equal(after, expected)
    assert not torch.equal(after, before)


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
def test_a_row_of_nan_leaves_the_other_sequences_alone(name, device):
    design = DESIGNS[name]
    blocks = [make_block(design, "triton", device) for _ in range(2)]
    sequences = random_sequences(design, STEPS)
    _, expected = run_in_steps(design, blocks, None, sequences, STEPS)
    sequences[0].fill_(torch.nan)
    _, result = run_in_steps(design, blocks, None, sequences, STEPS)
    assert torch.equal(result, expected)
