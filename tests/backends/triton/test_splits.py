"""Split-KV: how many splits a sequence uses, and the merge with and without a quantizer."""

from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug.backends.base import Refusal
from glowplug.backends.triton.activations import quantizer
from glowplug.backends.triton.splits import KeySplitter, MergeQuantize, Splits
from glowplug.jit.runtime import offline_runtime, runtime_for
from tests.backends.triton.cases import marked, parse
from tests.backends.triton.test_attention import attention
from tests.backends.triton.test_fused import LAYOUTS, RECIPES, assert_same_operand, quantizer_for
from tests.support import BF16, FP16, Batch, assert_rows_close, pairwise, uneven


@pytest.mark.parametrize(
    ("seqs", "window", "splits"),
    [
        # No merge is worth its launch.
        (1, 511, 1),
        # Short splits, for as long as each gets an SM: 132 // 8.
        (1, 512, 8),
        (1, 4096, 16),
        # Long splits, up to the most.
        (1, 8192, 32),
        (1, 2**31 - 1, 64),
        # Four programs for each SM.
        (8, 32768, 8),
        (64, 32768, 1),
    ],
)
def test_the_grid_has_room_for_the_longest_sequence(seqs, window, splits):
    runtime = offline_runtime(replace(gp.Target.parse("sm90"), sm_count=132))
    splitter = KeySplitter(gp.AttentionSpec(32, 8, 128), runtime, programs_per_sm=4)
    lengths = torch.empty(seqs, dtype=torch.int32, device="meta")
    pending = splitter.allocate(lengths, lengths, 4, window)
    assert pending.splits == splits
    assert pending.partial.nbytes + pending.lse.nbytes <= splitter.scratch_bytes(4)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("window", "lengths", "used"),
    [
        (None, [64, 65, 0, 800], [1, 2, 1, 3]),
        pytest.param(600, [1300, 64, 65, 1], [2, 1, 2, 1], marks=pytest.mark.full),
    ],
)
def test_a_sequence_uses_only_the_splits_that_its_keys_warrant(device, window, lengths, used):
    layer = attention(device, 2, 1, window=window)
    plan = layer.selection.plan
    if plan.runtime.target.sm_count != 8:
        pytest.skip("these counts are for the 8 SMs of the interpreter and the simulator")
    batch = Batch.make(layer.spec, [(1, length) for length in lengths], width=40)
    out, pending = plan.run_unmerged({}, *batch.on(device), 1)
    # Scratch starts as NaN. A single split writes the result itself.
    written = pending.lse.view(4, 2, -1).isfinite().sum(-1)
    assert written.tolist() == [[0, 0] if count == 1 else [count, count] for count in used]
    assert out.isfinite().all(-1).all(-1).tolist() == [count == 1 for count in used]
    plan.splitter.merge(out, pending)
    assert_rows_close(out, batch.expected(layer))


def random_splits(spec, device):
    """Return what attention might leave, and the merged rows in float32.

    The batch has a token of no sequence, two tokens in 17 splits, an empty sequence, a token in one
    split, three prefill tokens, a token in two splits, and another token of no sequence.
    """
    group, kv_heads, head_dim = spec.group_size, spec.num_kv_heads, spec.head_dim
    starts = torch.tensor([1, 3, 3, 4, 7, 8], dtype=torch.int32)
    lengths = torch.tensor([17 * 256, 900, 30, 900, 100], dtype=torch.int32)
    out = uneven(9, spec.num_heads * head_dim, dtype=spec.dtype)
    out[[0, 8]] = 0
    expected = out.float()
    partial = torch.full((5, kv_heads, 2, group, 20, head_dim), torch.nan)
    lse = torch.full(partial.shape[:-1], torch.nan)
    for token, seq, query, used in (1, 0, 0, 17), (2, 0, 1, 17), (7, 4, 0, 2):
        values = partial[seq, :, query, :, :used].copy_(uneven(kv_heads, group, used, head_dim))
        logs = lse[seq, :, query, :, :used].normal_(200, 2)
        weights = (logs.double() * torch.tensor(2.0).double().log()).softmax(-1).float()
        expected[token] = (values * weights[..., None]).sum(-2).flatten()
        out[token] = torch.nan
    tensors = (tensor.to(device) for tensor in (partial, lse, lengths, starts))
    pending = Splits(*tensors, decode_rows=2 * group, window=8192, splits=20, short_splits=2)
    return out.to(device), pending, expected


QUICK = {("fp8_channel/quantized", "wgmma", FP16), ("nvfp4/static", "tiled", BF16)}


@pytest.mark.kernel
@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("recipe", "layout", "dtype"),
    marked(
        pairwise(RECIPES, LAYOUTS, (BF16, FP16), quick=lambda *case: case in QUICK),
        variants=lambda _, layout, dtype: (layout, dtype) == ("tiled", BF16),
    ),
)
def test_merging_and_quantizing_at_once_gives_the_same_codes(device, recipe, layout, dtype):
    # A row ends inside a tile, and heads straddle the tiles.
    check_merge(device, gp.AttentionSpec(4, 2, 80, dtype=dtype), recipe, layout)


@pytest.mark.kernel
@pytest.mark.full
@pytest.mark.parametrize("recipe", ["fp8_channel/quantized", "nvfp4/quantized"])
def test_a_whole_row_of_several_chunks(device, recipe):
    check_merge(device, gp.AttentionSpec(9, 3, 256), recipe, "tiled")


def check_merge(device, spec, recipe, layout):
    form, _, static = parse(recipe)
    width = spec.num_heads * spec.head_dim
    product = gp.GemmSpec(8, width, format=form, dtype=spec.dtype, calibrated=static)
    activations = quantizer_for(product, device, layout)
    scale = torch.tensor(0.02, device=device) if static else None
    out, pending, expected = random_splits(spec, device)
    fused = MergeQuantize(spec, product, activations)
    (operand,) = fused.run(out, pending, [scale] if static else [])

    KeySplitter(spec, runtime_for(device), programs_per_sm=4).merge(out, pending)
    assert_rows_close(out, expected)
    assert_same_operand(operand, activations.prepare(out, scale), layout)


def test_rows_that_one_program_cannot_hold_are_refused():
    runtime = offline_runtime(gp.Target.parse("sm120"))
    product = gp.GemmSpec(8, 32768, format="fp8_channel")
    with pytest.raises(Refusal, match="rows of up to 16384 values; these have 32768"):
        MergeQuantize(gp.AttentionSpec(128, 8, 256), product, quantizer(product, runtime))
    with pytest.raises(ValueError, match="must take attention's 128 values; it takes 32768"):
        MergeQuantize(gp.AttentionSpec(2, 1, 64), product, quantizer(product, runtime))
