"""A fused block's attention, from the parts of q, k and v to the output product's operand."""

import random
from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug.backends.triton.activations import Activations, quantizer
from glowplug.backends.triton.block import attention as block_attention
from glowplug.backends.triton.block.attention import BlockAttention
from glowplug.backends.triton.block.base import LateNorm, Reader
from glowplug.backends.triton.block.joined import MAX_PARTS
from glowplug.jit.runtime import runtime_for
from glowplug.ops import block
from glowplug.ops.block import BlockFeatures
from glowplug.ops.limits import Limits
from tests import support
from tests.backends.triton.cases import VALUE_TARGETS, marked, on_default_target
from tests.backends.triton.heads import (
    expected_heads,
    moved,
    random_norm,
    random_parts,
    random_rotation,
    same_bits,
)
from tests.backends.triton.test_attention import FEATURES, attention
from tests.backends.triton.test_metadata import spoil
from tests.support import BF16, FP16, assert_rows_close, pairwise

pytestmark = pytest.mark.kernel


class OneForm(Reader):
    """An output product that takes its operand in the same form at every token count."""

    def __init__(self, attention, runtime, form="bf16"):
        width = attention.num_heads * attention.head_dim
        self.input_spec = gp.GemmSpec(128, width, format=form, dtype=attention.dtype)
        make = Activations if form == "bf16" else quantizer
        self.activations = make(self.input_spec, runtime)

    def activations_at(self, tokens):
        return self.activations

    def activations_within(self, limits):
        return [self.activations]

    def input_scales(self, buffers, tokens):
        return []

    def binaries(self, limits):
        return []

    def scratch_bytes(self, limits):
        return 0


class Step:
    """Random inputs for `sequences` of (new tokens, length). The new tokens' slots hold NaN."""

    def __init__(self, layer, sequences, features=None, form="bf16", **options):
        spec = layer.spec
        self.layer = layer
        self.features = features = features or BlockFeatures(qk_norm=True)
        runtime = runtime_for(layer.device)
        self.reader = OneForm(spec, runtime, form)
        self.launcher = BlockAttention(layer.selection.plan, features, self.reader, runtime)
        self.longest = max(new for new, _ in sequences)
        self.paged = paged = support.Batch.make(spec, sequences, **options)
        tokens = len(paged.q)
        self.slots = torch.full((tokens,), -1)
        for seq, (new, length) in enumerate(sequences):
            end = paged.cu_seqlens_q[seq + 1].item()
            for back in range(1, min(new, length) + 1):
                index, offset = divmod(length - back, spec.page_size)
                page = paged.page_table[seq, index].item()
                self.slots[end - back] = page * spec.page_size + offset
                paged.k_cache[page, offset] = paged.v_cache[page, offset] = torch.nan

        kv_width = spec.num_kv_heads * spec.head_dim
        self.parts = (
            random_parts(2, tokens, spec.num_heads * spec.head_dim, torch.float32),
            random_parts(5, tokens, kv_width, torch.float32),
            random_parts(1, tokens, kv_width, spec.dtype),
        )
        kind = features.norm if features.qk_norm else None
        self.norms = [random_norm(kind, spec.head_dim, spec.dtype) for _ in "qk"]
        self.rotation = random_rotation(tokens, features.rotated_dim(spec.head_dim), spec.dtype)

    def device_inputs(self, max_query_len=None):
        """Return the arguments of `BlockAttention.run`, with fresh copies of the caches."""
        device = self.layer.device
        _, k_cache, v_cache, *layout = self.paged.on(device)
        batch = block.Batch(self.slots.to(device), *layout, max_query_len or self.longest)
        heads = [moved(each, device) for each in (*self.parts, *self.norms)]
        buffers = dict(self.layer.named_buffers())
        caches = k_cache.clone(), v_cache.clone()
        return buffers, *heads, *caches, batch, moved(self.rotation, device), []

    def run(self, max_query_len=None):
        """Return the operand and the two caches."""
        inputs = self.device_inputs(max_query_len)
        return self.launcher.run(*inputs), *(cache.cpu() for cache in inputs[6:8])

    def check(self, max_query_len=None):
        spec = self.layer.spec
        (rows, _, _), k_cache, v_cache = self.run(max_query_len)
        rope = self.rotation, self.features.rope
        q = expected_heads(self.parts[0], spec.head_dim, self.norms[0], *rope)
        k = expected_heads(self.parts[1], spec.head_dim, self.norms[1], *rope)
        v = expected_heads(self.parts[2], spec.head_dim)
        self._check_cache(k_cache, self.paged.k_cache, k, "k_scale")
        self._check_cache(v_cache, self.paged.v_cache, v, "v_scale")
        expected = replace(self.paged, q=q, k_cache=k_cache, v_cache=v_cache).expected(self.layer)
        # The oracle's queries are not rounded, and the softmax magnifies that difference.
        assert_rows_close(rows.unflatten(1, (-1, spec.head_dim)), expected, 0.02)
        return rows.cpu(), k_cache, v_cache

    def _check_cache(self, cache, before, new, scale_name):
        scale = dict(self.layer.named_buffers()).get(scale_name, torch.ones(())).cpu()
        has_slot = self.slots >= 0
        slots = self.slots[has_slot]
        after, before = cache.flatten(0, 1).float(), before.flatten(0, 1).float()
        tolerance = 2**-4 if self.layer.spec.fp8_cache else 1e-2
        assert_rows_close(after[slots] * scale, new[has_slot], tolerance)
        before[slots] = after[slots]
        torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)

    def check_both_paths(self):
        """A decode batch also runs as a speculative one if its bound on new tokens is loose."""
        for fused, separate in zip(self.check(1), self.check(2), strict=True):
            differs = fused.float().nan_to_num() != separate.float().nan_to_num()
            # The kernels add a norm's squares in different orders, which may move a last bit.
            assert differs.float().mean() <= (0.05 if self.features.qk_norm else 0)


def names(launched):
    return [binary.kernel.name for binary in launched]


# Query heads, KV heads, the head size, and what the block does to them.
BLOCKS = {
    "qwen3": (8, 1, 128, BlockFeatures(qk_norm=True)),
    "llama": (6, 2, 64, BlockFeatures()),
    "phi3": (2, 2, 96, BlockFeatures()),
    "gemma3": (2, 1, 256, BlockFeatures(qk_norm=True, norm="rms_plus_one")),
    "partial": (7, 1, 80, BlockFeatures(rope="interleaved", rotary_dim=40)),
    "no-rope": (24, 1, 64, BlockFeatures(rope="none", qk_norm=True, norm="rms_float32")),
}
QUICK_BLOCKS = {("qwen3", BF16), ("partial", FP16)}


@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("target", "name", "dtype"),
    marked(
        pairwise(
            VALUE_TARGETS,
            BLOCKS,
            (BF16, FP16),
            quick=lambda target, *case: on_default_target(target) and case in QUICK_BLOCKS,
        ),
        simulated=[("sm120", "qwen3", BF16)],
    ),
)
def test_decode_matches_the_oracle_and_the_separate_kernels(device, name, dtype):
    *heads, features = BLOCKS[name]
    layer = attention(device, *heads, dtype=dtype)
    Step(layer, [(1, 200), (1, 1), (1, 0)], features, padding=1, width=9).check_both_paths()


@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("target", "feature", "page_size"),
    marked(
        pairwise(
            VALUE_TARGETS,
            FEATURES,
            (16, 64),
            quick=lambda *case: on_default_target(*case) and case[1:] == ("all", 16),
        ),
        variants=lambda _, feature, page_size: (feature, page_size) == ("all", 16),
    ),
)
def test_windows_softcaps_sinks_and_fp8_caches(device, feature, page_size):
    options = dict(FEATURES[feature])
    if "window" in options:
        # Long enough to be split.
        options["window"] = 520
    layer = attention(device, page_size=page_size, **options)
    Step(layer, [(1, 700), (1, 17), (1, 0)], BlockFeatures()).check_both_paths()


@pytest.mark.parametrize(
    "length",
    [1, 15, 17, 64, 65]
    + [pytest.param(each, marks=pytest.mark.full) for each in (16, 63, 128, 129, 512, 513, 2305)],
)
def test_the_new_key_is_seen_at_the_edges_of_pages_tiles_and_splits(device, length):
    Step(attention(device, 2, 1, page_size=16), [(1, length)], width=150).check()


@pytest.mark.simulated
@pytest.mark.parametrize("count", [pytest.param(3, marks=pytest.mark.full), MAX_PARTS])
def test_decode_applies_the_factor_of_a_late_norm(device, count):
    *heads, _ = BLOCKS["qwen3"]
    # A norm of q and k would hide their factor.
    step = Step(attention(device, *heads), [(1, 20), (1, 1)], BlockFeatures(), padding=1)
    squares = torch.rand(3, count) * torch.tensor([[900.0], [0.01], [50.0]])
    late_norm = LateNorm(squares.to(device), width=40, eps=0.003)
    step.parts = [parts.float() for parts in step.parts]
    (expected, _, _), *expected_caches = step.run()

    rms = (squares.sum(1, keepdim=True) / late_norm.width + late_norm.eps).sqrt()
    step.parts = [parts * rms for parts in step.parts]
    inputs = step.device_inputs()
    rows, _, _ = step.launcher.run(*inputs, late_norm)
    assert_rows_close(rows, expected.float())
    for cache, expected_cache in zip(inputs[6:8], expected_caches, strict=True):
        torch.testing.assert_close(cache.cpu(), expected_cache, atol=0.03, rtol=0, equal_nan=True)


def test_mixed_and_speculative_batches(device, launched):
    layer = attention(device, 2, 1)
    Step(layer, [(10, 30), (1, 130), (0, 0)], padding=1, width=9).check()
    assert names(launched) == ["norm_rope", "attention", "attention", "merge_splits"]
    Step(layer, [(3, 130), (2, 2)], width=9).check()


def test_a_decode_step_takes_two_launches_or_one(device, launched):
    layer = attention(device, 2, 1)
    step = Step(layer, [(1, 5)], width=9)
    # One token is a decode batch whatever the bound says.
    step.check(max_query_len=100)
    Step(layer, [(1, 5)]).check()
    assert names(launched) == ["rope_attention", "merge_splits", "rope_attention"]
    limits = Limits(max_tokens=1)
    assert set(launched) <= {
        *step.launcher.binaries(limits),
        *layer.selection.plan.binaries(limits),
    }


def test_tokens_of_no_sequence_give_zeros_but_are_written(device):
    step = Step(attention(device), [(1, 5), (0, 0), (1, 70), (0, 0)], padding=3)
    unused = set(range(len(step.paged.k_cache))) - set(step.paged.page_table.flatten().tolist())
    spare_slot = unused.pop() * 64
    step.paged.cu_seqlens_q += 1
    step.paged.cu_seqlens_q[-1] = -1
    step.slots = torch.tensor([spare_slot, *step.slots[:2], -1, spare_slot + 1], dtype=torch.int32)
    rows, _, _ = step.check()
    assert not rows[[0, 3, 4]].any()


@pytest.mark.may_race
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(i, marks=pytest.mark.full) for i in range(1, 6))]
)
def test_garbage_metadata_leads_to_safe_addresses(device, seed):
    """The interpreter and the simulator refuse every access outside a launch's tensors."""
    step = Step(attention(device, 2, 1), [(1, 70)] * 3, form="fp8_block", padding=1, width=9)
    (expected, _, _), *_ = step.run()
    generator, paged = random.Random(seed), step.paged
    spoil(paged.page_table[1:], generator, len(paged.k_cache))
    spoil(paged.seq_lens[1:], generator, 9 * 64)
    (values, _, _), *_ = step.run()
    assert same_bits(values[0], expected[0])
    spoil(paged.cu_seqlens_q, generator, 4)
    spoil(step.slots, generator, len(paged.k_cache) * 64)
    step.run(1)
    step.run(2)


def test_the_merge_quantizes_for_the_output_product(device, launched):
    sequences = [(1, 130), (1, 3)]
    layer = attention(device, 2, 1)
    torch.manual_seed(1)
    rows, _, _ = Step(layer, sequences, width=9).check()
    torch.manual_seed(1)
    step = Step(layer, sequences, form="fp8_block", width=9)
    launched.clear()
    (values, scales, _), *_ = step.run()
    assert names(launched)[-1] == "merge_quantize"
    assert "merge_splits" not in names(launched)
    assert launched[-1] in step.launcher.binaries(Limits(32))
    expected_values, expected_scales, _ = step.reader.activations.prepare(rows.to(device), None)
    assert same_bits(values, expected_values)
    assert same_bits(scales, expected_scales)


def test_with_nothing_to_merge_the_ordinary_quantizer_runs(device, launched):
    step = Step(attention(device, 2, 1), [(1, 5)], form="fp8_block")
    step.run()
    assert names(launched) == ["rope_attention", "quantize_fp8"]
    assert set(launched) <= set(step.launcher.binaries(Limits(1)))


def test_another_back_end_writes_and_attends_by_itself(device, launched):
    layer = gp.PagedAttention(2, 1, 64, kv_dtype=FP16, device=device, backend="torch")
    step = Step(layer, [(1, 70), (1, 2)])
    step.check()
    assert launched == step.launcher.binaries(Limits(1))
    assert "RoPE takes a launch of its own" in step.launcher.notes[0]


@pytest.mark.full
def test_a_group_too_large_for_the_decode_tile_says_so(device, launched):
    step = Step(attention(device, 33, 1), [(1, 20)])
    step.check()
    assert names(launched) == ["norm_rope", "attention"]
    assert "up to 32 query heads for each KV head; there are 33" in step.launcher.notes[0]


def test_a_long_batch_is_merged_and_then_quantized(device, launched, monkeypatch):
    monkeypatch.setattr(block_attention.MergeQuantize, "most_tokens", 1)
    step = Step(attention(device, 2, 1), [(2, 70)], form="fp8_block", width=9)
    step.run()
    assert names(launched)[-2:] == ["merge_splits", "quantize_fp8"]


@pytest.mark.gpu
@pytest.mark.gpu_values
def test_a_captured_step_follows_the_lengths_on_the_device(device):
    layer = attention(device, 32, 8, 128)
    step = Step(layer, [(1, 5000)], width=512)
    inputs = step.device_inputs()
    batch = inputs[8]
    step.launcher.run(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows, _, _ = step.launcher.run(*inputs)
    for length in 5000, 4097, 300, 65, 1:
        index, offset = divmod(length - 1, 64)
        step.slots[0] = step.paged.page_table[0, index] * 64 + offset
        step.paged.seq_lens[0] = length
        batch.slots.copy_(step.slots)
        batch.seq_lens.copy_(step.paged.seq_lens)
        graph.replay()
        assert same_bits(rows.cpu(), step.check()[0])
