"""The launches and collectives of a split block's decode step, counted on the meta device."""

from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug.backends.compiled import CompiledBackend
from glowplug.backends.triton.block.plan import TritonBlock
from glowplug.decoder import Batch, Residual, Rotation
from glowplug.jit.dependent import dependent_launches, launch_mode
from glowplug.jit.runtime import standing_in
from glowplug.models import meta_modules, read_model
from glowplug.models.launches import _counting_runtime, count_launches
from glowplug.models.meta_modules import MetaExchange, empty

CARD = gp.Target.parse("rtx5090")


def block_of(model, **settings):
    return meta_modules.make_block(read_model(model, **settings).blocks[0].spec, "auto")


def decode(block, runtime, num_seqs):
    """Return the launches of a block that follows another, torch's included."""
    spec = block.spec
    k_cache, v_cache, _ = meta_modules.decode_batch(spec.attention, context=4000)
    shapes = (num_seqs,), (num_seqs, len(k_cache)), (num_seqs,), (num_seqs + 1,)
    batch = Batch(*(empty(*shape, dtype=torch.int32) for shape in shapes), 1)
    angles = empty(num_seqs, spec.attention.head_dim // 2, dtype=spec.dtype)
    inputs = k_cache, v_cache, batch, Rotation(angles, angles)
    residual = block(Residual(empty(num_seqs, spec.hidden_size, dtype=spec.dtype)), *inputs)
    with runtime.recording() as launches:
        block(residual, *inputs)
    return launches


@pytest.mark.parametrize(
    "card", ["rtx5090", *(pytest.param(card, marks=pytest.mark.full) for card in ("h100", "sm121"))]
)
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("llama-3.1-70b-fp8", {}),
        ("llama-3.1-8b", {"quantize": "nvfp4"}),
        pytest.param("llama-3.1-8b", {}, marks=pytest.mark.full),
        pytest.param("gemma-2-9b", {"quantize": "fp8_channel"}, marks=pytest.mark.full),
        ("qwen3-32b-fp8", {"batch_invariant": True}),
    ],
)
def test_a_dense_block_adds_two_collectives_and_at_most_two_launches(model, settings, card):
    runtime = _counting_runtime(gp.Target.parse(card))
    with standing_in(runtime, "meta"):
        whole = block_of(model, **settings)
        for tp in 2, 4, 8:
            block = block_of(model, tp=tp, **settings)
            for num_seqs in 1, 2, 8, 16, 32, 64, 128, 256:
                block.output.sum_over.collectives = 0
                launches = decode(block, runtime, num_seqs)
                assert len(launches) <= len(decode(whole, runtime, num_seqs)) + 2, launches
                # `decode` runs the block twice.
                assert block.output.sum_over.collectives == 2 * 2


@pytest.mark.parametrize("model", ["llama-3.1-70b-fp8", "qwen3-30b-a3b-nvfp4"])
def test_explain_counts_a_split_block(model):
    (whole,), (split,) = (
        count_launches(read_model(model, tp=tp), CARD, "auto", 4000).blocks for tp in (1, 2)
    )
    assert (whole.collectives, split.collectives) == (0, 2)
    assert "sum_splits" in set(split.kernels) - set(whole.kernels)
    assert any("all_reduce_norm" in note for note in split.notes)


def test_the_kinds_follow_the_default_thresholds():
    with standing_in(_counting_runtime(CARD), "meta"):
        block = block_of("llama-3.1-70b-fp8", tp=4)
        assert block.collective_kinds(511) == ("all_reduce_norm",)
        assert block.collective_kinds(512) == block.collective_kinds(2047) == ("sequence_parallel",)
        assert block.collective_kinds(2048) == ("sequence_parallel", "async_tp")
        block.down.sum_over = None
        assert block.collective_kinds(2048) == ("all_reduce_norm",)
        block.output.sum_over = None
        assert block.collective_kinds(2048) == ()


def test_chunks_that_would_not_be_quantized_are_not_overlapped(monkeypatch):
    monkeypatch.setenv("GLOWPLUG_SEQUENCE_PARALLEL_TOKENS", "1")
    monkeypatch.setenv("GLOWPLUG_ASYNC_TP_TOKENS", "1")
    with standing_in(_counting_runtime(CARD), "meta"):
        block = block_of("llama-3.1-70b-fp8", tp=4)
        routes = block.output.selection.routes
        first = next(route.min_tokens for route in routes if route.activations == "quantized")
        assert block.collective_kinds(first) == ("sequence_parallel",)
        assert block.collective_kinds(4 * first) == ("sequence_parallel", "async_tp")


def test_sums_that_the_kernels_would_skip_or_reorder_are_refused():
    runtime = _counting_runtime(CARD)
    with standing_in(runtime, "meta"):
        block = block_of("qwen3-32b-fp8", tp=4, batch_invariant=True)
        block.down.sum_over = MetaExchange(4, in_rank_order=False)
        with pytest.raises(ValueError, match="must be summed over the same ranks"):
            decode(block, runtime, 1)
        block.output.sum_over = block.down.sum_over
        with pytest.raises(ValueError, match="needs a sum_over that adds in rank order"):
            decode(block, runtime, 1)

        block = block_of("qwen3-32b-fp8")
        block.qkv[0].sum_over = MetaExchange(4, in_rank_order=False)
        with pytest.raises(ValueError, match="only output and down or moe may have a sum_over"):
            decode(block, runtime, 1)


def test_a_plan_that_knows_nothing_of_ranks_is_not_used(monkeypatch):
    monkeypatch.setattr(CompiledBackend, "plan_block", lambda _, *rest: TritonBlock(*rest))
    # Plans are kept for each runtime, so this takes a card of its own.
    with standing_in(_counting_runtime(replace(CARD, name="plugin", sm_count=31)), "meta"):
        assert "split over ranks" in block_of("llama-3.1-70b-fp8", tp=2).why_unfused()


def test_the_launch_after_a_collective_is_not_dependent(monkeypatch):
    runtime, ordinary = _counting_runtime(CARD), []

    def launch(binary, grid, *arguments):
        if launch_mode.follows_collective:
            ordinary.append(binary.kernel.name)
        launch_mode.follows_collective = False

    monkeypatch.setattr(runtime, "launch", launch)
    with standing_in(runtime, "meta"), dependent_launches(True):
        decode(block_of("llama-3.1-8b", quantize="nvfp4", tp=2), runtime, num_seqs=1)
    # The first norm of the second block is inside its qkv product.
    assert ordinary == ["add_norm", "joined_gemm", "add_norm"]
    assert not launch_mode.follows_collective
