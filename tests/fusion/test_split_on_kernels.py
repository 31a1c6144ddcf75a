"""The kinds for a split model through the Triton kernels, in the interpreter, on real ranks."""

from collections import Counter
from unittest.mock import patch

import pytest

import glowplug as gp
from glowplug.jit.runtime import Runtime
from glowplug.parallel.exchange import Exchange
from tests.fusion.split_engine import (
    HIDDEN,
    THRESHOLDS,
    Experts,
    Llama,
    Mlp,
    check_call,
    compile_on_rank,
    llama_inputs,
    split_counts,
)
from tests.parallel.support import interpret, needs_interpreter, on_ranks

pytestmark = [pytest.mark.kernel, pytest.mark.not_simulated, needs_interpreter]


def run_llama(group, target, recipe, mlp, token_counts):
    """Return the counts, and for each token count the collectives and the kernels of a call."""
    interpret(target)
    # A sum in another order would move some values by a whole step of the activations' format.
    exchange = Exchange.of(group, in_rank_order=True)
    model = Llama(exchange, 1, recipe, mlp, "triton")
    fusion, compiled = compile_on_rank(group, model)
    launch, calls, launched = Runtime.launch, {}, []

    def record(self, binary, *arguments):
        launched.append(binary.kernel.name)
        launch(self, binary, *arguments)

    def run(*inputs):
        with patch.object(Runtime, "launch", record):
            return compiled(*inputs)

    for tokens in token_counts:
        inputs = llama_inputs(tokens)
        launched.clear()
        collectives = check_call(exchange, run, model(*inputs), inputs, 2e-2)
        calls[tokens] = collectives, dict(Counter(launched))
    assert fusion.report.graphs == 1
    return dict(fusion.report.triton_counts), calls


def gathered_bytes(collectives):
    return [size for name, size in collectives if name == "all_gather"]


def quantizers(kernels):
    return sum(count for name, count in kernels.items() if name.startswith("quantize"))


@pytest.mark.slow
def test_quantized_values_travel():
    (counts, calls), _ = on_ranks(2, run_llama, "sm120", "fp8_block/quantized", Mlp, (3, 7, 9))
    assert counts == {
        "rms_norm": 2,
        "silu_mul": 1,
        "norm_rope": 1,
        "attention_quant": 1,
        "all_reduce_norm": 3,
        "sequence_parallel": 3,
        "async_tp": 3,
    }
    collectives, kernels = calls[3]
    assert collectives == [("all_reduce", 3 * HIDDEN * 2)] * 3
    # One launch follows each all-reduce. Only attention's result, in one split, has a quantizer.
    assert (kernels["rms_norm_quantize"], quantizers(kernels), kernels["gemm"]) == (3, 1, 7)

    collectives, kernels = calls[7]
    # Of 4 rows: a byte for each value and a float32 scale, and after the final norm 16 bits.
    assert gathered_bytes(collectives) == [4 * (HIDDEN + 4)] * 2 + [4 * HIDDEN * 2]
    assert (kernels["rms_norm_quantize"], quantizers(kernels), kernels["gemm"]) == (3, 1, 7)

    collectives, kernels = calls[9]
    # Five scales are padded to 32 bytes.
    operand, term = ("all_to_all", 5 * HIDDEN + 32), ("all_to_all", 5 * HIDDEN * 2)
    assert collectives[1:-1] == [operand, term] * 2
    assert (kernels["rms_norm_quantize"], kernels["silu_mul_quantize"]) == (3, 2)
    assert kernels["gemm"] == 14


# An operand of one chunk of 7 tokens: values, block scales and row scales, each padded to 16 bytes.
# Block scales of one byte come in tiles of 128 rows.
NVFP4_3_ROWS, NVFP4_4_ROWS = (rows * HIDDEN // 2 + 128 * 8 + 16 for rows in (3, 4))


@pytest.mark.full
@pytest.mark.parametrize(
    ("ranks", "target", "recipe", "for_attention", "for_mlp"),
    [
        (3, "sm120", "nvfp4/quantized", NVFP4_3_ROWS, NVFP4_3_ROWS),
        (2, "sm120", "nvfp4/static", 3 * NVFP4_4_ROWS, 2 * NVFP4_4_ROWS),
        (4, "sm90", "fp8_channel/quantized", 2 * HIDDEN + 16, 2 * HIDDEN + 16),
        # q, k and v each have a scale, and three operands are larger than the 16-bit rows.
        (2, "sm90", "fp8_channel/static", 4 * HIDDEN * 2, 2 * (4 * HIDDEN + 16)),
        (2, "sm120", "mxfp8/quantized", 4 * HIDDEN + 128 * 4, 4 * HIDDEN + 128 * 4),
        (3, "sm120", "fp8_block/a16", 3 * HIDDEN * 2, 3 * HIDDEN * 2),
    ],
)
def test_forms(ranks, target, recipe, for_attention, for_mlp):
    (counts, calls), *_ = on_ranks(ranks, run_llama, target, recipe, Mlp, (3, 4, 7, 8, 12))
    assert split_counts(counts) == (3, 3, 3)
    collectives, _ = calls[7]
    assert gathered_bytes(collectives)[:2] == [for_attention, for_mlp]


@pytest.mark.full
def test_chunks_that_would_not_be_quantized_are_not_used():
    plan = gp.select(gp.GemmSpec(HIDDEN, HIDDEN, format="fp8_block"), "sm120").plan
    first = min(route.min_tokens for route in plan.routes if route.activations == "quantized")
    (_, calls), _ = on_ranks(2, run_llama, "sm120", "fp8_block/auto", Mlp, (first, 2 * first))
    names = {tokens: {name for name, _ in calls[tokens][0]} for tokens in calls}
    assert first >= THRESHOLDS.async_tp
    assert names[first] == {"reduce_scatter", "all_gather"}
    assert "all_to_all" in names[2 * first]


@pytest.mark.full
def test_experts():
    (counts, calls), _ = on_ranks(2, run_llama, "sm120", "fp8_block/quantized", Experts, (3, 5, 9))
    assert split_counts(counts) == (3, 3, 2)
    assert [kernels["rms_norm_quantize"] for _, kernels in calls.values()] == [3, 3, 3]
