"""A block launches only what warmup lists, and within the memory that warmup promises."""

from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug.decoder import Batch, Residual, Rotation
from glowplug.jit.runtime import Runtime
from glowplug.models import meta_modules, read_model
from glowplug.models.meta_modules import empty
from glowplug.ops.limits import Limits
from tests.warmup.test_offline import PeakMemory

# On both sides of the counts at which a tile, a form of input or a fold changes.
MAX_TOKENS = 1, 2, 3, 16, 17, 33, 65, 513, 8192


@pytest.fixture
def launched(monkeypatch):
    """The names of the binaries launched so far. Nothing is compiled."""
    names = set()

    def record(self, binary, grid, *arguments):
        binary.check_arguments(grid, arguments)
        names.add(binary.name)

    monkeypatch.setattr(Runtime, "compiles", False)
    monkeypatch.setattr(Runtime, "launch", record)
    return names


def run_twice(block, tokens, num_seqs):
    """The second call also adds up the parts that the first has left."""
    spec = block.spec
    k_cache, v_cache, _ = meta_modules.decode_batch(spec.attention, context=32768)
    shapes = (tokens,), (num_seqs, len(k_cache)), (num_seqs,), (num_seqs + 1,)
    batch = Batch(*(empty(*shape, dtype=torch.int32) for shape in shapes), tokens - num_seqs + 1)
    angles = empty(tokens, spec.attention.head_dim // 2, dtype=spec.dtype)
    residual = Residual(empty(tokens, spec.hidden_size, dtype=spec.dtype))
    for _ in range(2):
        residual = block(residual, k_cache, v_cache, batch, Rotation(angles, angles))
    block.finish(residual, block.mlp_norm)


@pytest.mark.parametrize(
    ("model", "quantize", "target", "sm_count"),
    [
        ("llama-3.1-8b", "nvfp4", "sm120", 20),
        ("qwen3-30b-a3b-fp8", None, "sm90", 132),
        pytest.param("llama-3.1-8b", "fp8_channel", "sm89", 128, marks=pytest.mark.full),
        pytest.param("llama-3.1-8b", "mxfp4", "sm80", 108, marks=pytest.mark.full),
        pytest.param("qwen3-30b-a3b-nvfp4", None, "sm100", 148, marks=pytest.mark.full),
        pytest.param("qwen3-30b-a3b-nvfp4", None, "sm121", 48, marks=pytest.mark.full),
    ],
)
def test_at_small_and_large_limits(model, quantize, target, sm_count, launched):
    spec = read_model(model, quantize=quantize).blocks[0].spec
    check_limits(spec, target, sm_count, launched)


@pytest.mark.parametrize(
    "thresholds", [{}, {"SEQUENCE_PARALLEL": "1"}, {"SEQUENCE_PARALLEL": "1", "ASYNC_TP": "1"}]
)
@pytest.mark.parametrize(
    ("model", "settings", "target"),
    [
        pytest.param("llama-3.1-70b-fp8", {"tp": 4}, "sm120", marks=pytest.mark.slow),
        pytest.param("qwen3-30b-a3b-fp8", {"tp": 4}, "sm90", marks=pytest.mark.full),
        pytest.param("qwen3-32b-fp8", {"tp": 8}, "sm90", marks=pytest.mark.full),
        pytest.param("qwen3-30b-a3b-nvfp4", {"tp": 2}, "sm100", marks=pytest.mark.full),
        pytest.param(
            "qwen3-30b-a3b-nvfp4",
            {"tp": 2, "expert_parallel": True},
            "sm120",
            marks=pytest.mark.full,
        ),
        pytest.param("gemma-2-9b", {"tp": 2, "quantize": "nvfp4"}, "sm121", marks=pytest.mark.full),
        pytest.param(
            "llama-3.1-8b",
            {"tp": 4, "quantize": "mxfp8", "batch_invariant": True},
            "sm120",
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_split_block_at_any_thresholds(
    model, settings, target, thresholds, launched, monkeypatch
):
    for kind, tokens in thresholds.items():
        monkeypatch.setenv(f"GLOWPLUG_{kind}_TOKENS", tokens)
    spec = read_model(model, **settings).blocks[0].spec
    assert spec.attention_ranks == spec.mlp_ranks == settings["tp"]
    check_limits(spec, target, 84, launched)


def check_limits(spec, target, sm_count, launched):
    for tokens in MAX_TOKENS:
        report = gp.warm_up(spec, target=target, max_tokens=tokens, dry_run=True)
        with gp.offline(replace(gp.Target.parse(target), sm_count=sm_count)):
            block = meta_modules.make_block(spec, "triton")
            with PeakMemory() as memory:
                for num_seqs in {1, min(tokens, 256)}:
                    run_twice(block, tokens, num_seqs)
            assert 0 < memory.peak <= block.selection.plan.scratch_bytes(Limits(tokens))
        assert launched <= {name for unit in report.units for name in unit.binaries}
