"""The kinds for a model that is split over ranks, on real processes. Layers are on `torch`."""

from collections import Counter

import pytest
import torch

import glowplug as gp
from glowplug.blocks import Fusion
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.thresholds import Thresholds, set_thresholds
from tests.fusion.split_engine import (
    HIDDEN,
    THRESHOLDS,
    Experts,
    Llama,
    check_call,
    compile_on_rank,
    linear,
    llama_inputs,
    reasons,
    split_counts,
)
from tests.parallel.support import on_ranks, recorded_collectives
from tests.support import BF16

ROW_BYTES = 2 * HIDDEN


def names(collectives):
    return Counter(name for name, _ in collectives)


def whole_llama(group, layers, recipe, token_counts, backend="eager", options=None):
    model, ranks, sums = Llama(Exchange.of(group), layers, recipe), group.size(), 2 * layers + 1
    fusion, compiled = compile_on_rank(group, model, backend, options)
    for tokens in token_counts:
        inputs = llama_inputs(tokens)
        collectives = check_call(Exchange.of(group), compiled, model(*inputs), inputs)
        chunk_bytes = -(-tokens // ranks) * ROW_BYTES
        scatter, gather = ("reduce_scatter", ranks * chunk_bytes), ("all_gather", chunk_bytes)
        if tokens < THRESHOLDS.sequence_parallel:
            assert collectives == [("all_reduce", tokens * ROW_BYTES)] * sums, collectives
        elif tokens < THRESHOLDS.async_tp:
            assert collectives == [scatter, gather] * sums, collectives
        else:
            # No product comes before the embedding's sum, and none after the final norm.
            steps = [("all_to_all", chunk_bytes)] * (ranks - 1)
            assert collectives == [scatter, *steps * (4 * layers), gather], collectives

    report = fusion.report
    assert report.graphs == 1 + (1 in token_counts)
    assert split_counts(report.counts) == (sums,) * 3
    assert split_counts(report.triton_counts) == (0, 0, 0)
    assert report.counts["norm_rope"] == layers
    if recipe.endswith("quantized"):
        others = [report.counts[kind] for kind in ("rms_norm", "silu_mul", "attention_quant")]
        assert (others, report.skipped) == ([2 * layers, layers, layers], ())
    return [(match.kind, match.layers, match.residual) for match in report.matches]


def test_a_whole_llama_on_two_ranks():
    first, second = on_ranks(2, whole_llama, 1, "fp8_block/quantized", (3, 4, 7, 8, 11))
    assert first == second
    assert [match[1:] for match in first if match[0] == "all_reduce_norm"] == [
        (("embedding", "layers.0.q", "layers.0.k", "layers.0.v"), False),
        (("layers.0.o", "layers.0.mlp.gate", "layers.0.mlp.up"), True),
        (("layers.0.mlp.down",), True),
    ]


@pytest.mark.slow
def test_layers_that_take_16_bit_rows_on_three_ranks():
    # Of 4 tokens the last rank has none.
    on_ranks(3, whole_llama, 2, "fp8_block/a16", (3, 4, 6, 9, 10))


@pytest.mark.full
def test_four_ranks_and_a_single_token():
    on_ranks(4, whole_llama, 2, "bf16/a16", (3, 4, 5, 8, 9, 1))


@pytest.mark.full
def test_through_inductor():
    options = {"emulate_precision_casts": True}
    # The ranks share one cache, in which 3 ranks must not find the code for 2.
    for ranks, recipe in (2, "fp8_block/quantized"), (2, "fp8_block/a16"), (3, "fp8_block/a16"):
        on_ranks(ranks, whole_llama, 2, recipe, (3, 4, 7, 8, 11), "inductor", options)


def experts_and_hidden_states(group):
    model = Llama(Exchange.of(group), 2, mlp=Experts)
    fusion, compiled = compile_on_rank(group, model)
    for tokens in 3, 5, 9:
        inputs = llama_inputs(tokens)
        collectives = check_call(Exchange.of(group), compiled, model(*inputs), inputs)
    assert names(collectives) == {"reduce_scatter": 3, "all_gather": 3, "all_to_all": 4}
    assert split_counts(fusion.report.counts) == (5, 5, 4)
    (reason,) = reasons(fusion.report, "async_tp")
    assert reason.startswith("an MoE would read its experts' weights again")

    model = Llama(Exchange.of(group), 2, hidden_states=True)
    fusion, compiled = compile_on_rank(group, model)
    for tokens in 3, 9, 5:
        inputs = llama_inputs(tokens)
        collectives = check_call(Exchange.of(group), compiled, model(*inputs), inputs)
    # The hidden states take no collective of their own.
    assert names(collectives) == {"all_reduce": 1, "reduce_scatter": 4, "all_gather": 4}
    assert split_counts(fusion.report.counts) == (5, 2, 4)
    expected = ["the graph's output needs the sum for all tokens"] * 3
    assert reasons(fusion.report, "sequence_parallel") == expected


@pytest.mark.slow
def test_experts_and_hidden_states():
    on_ranks(2, experts_and_hidden_states)


def block_by_block(group):
    set_thresholds(group, THRESHOLDS)
    model = Llama(Exchange.of(group), 2)
    cases = [llama_inputs(tokens) for tokens in (3, 9, 5)]
    results = [model(*inputs) for inputs in cases]
    fusion = Fusion(model, backend="aot_eager")
    gp.blocks.regionally_compile(model, block_attrs="layers", backend=fusion, dynamic=True)
    for inputs, expected in zip(cases, results, strict=True):
        collectives = check_call(Exchange.of(group), model, expected, inputs)
    assert names(collectives) == {"all_reduce": 1, "reduce_scatter": 4, "all_gather": 4}
    report = fusion.report
    assert (report.graphs, split_counts(report.counts)) == (1, (1, 1, 2))
    assert report.counts["rms_norm"] == 2
    assert [match.reason for match in report.skipped] == ["no RMS norm in this graph reads the sum"]


@pytest.mark.full
def test_block_by_block():
    on_ranks(2, block_by_block)


def fewer_tokens_than_ranks(group):
    exchange = Exchange.of(group)
    model = Llama(exchange, 1, "fp8_block/a16")
    _, compiled = compile_on_rank(group, model)
    inputs = llama_inputs(2)
    for async_tp, expected in (None, "reduce_scatter"), (1, "all_to_all"):
        set_thresholds(group, Thresholds(sequence_parallel=1, async_tp=async_tp))
        collectives = names(check_call(exchange, compiled, model(*inputs), inputs))
        assert expected in collectives
        assert "all_reduce" not in collectives


@pytest.mark.full
def test_fewer_tokens_than_ranks():
    on_ranks(3, fewer_tokens_than_ranks)


def order_under_inductor(group):
    """On its own, Inductor starts with the second sum only if `x @ x.T` is large."""
    exchange = Exchange.of(group)
    up = linear(exchange, 256, HIDDEN, "bf16/a16")
    first = linear(exchange, 32, 256, "bf16/a16", sums=True)
    second = linear(exchange, 16, HIDDEN, "bf16/a16", sums=True)

    def independent_sums(x):
        return first(up(x)), second(x @ x.T @ x)

    orders = []
    for tokens in 5, 1000:
        torch.compiler.reset()
        fusion = Fusion(torch.nn.ModuleList([up, first, second]))
        # A cache would answer with the code for the other token count.
        options = {"fx_graph_cache": False}
        compiled = torch.compile(independent_sums, backend=fusion, dynamic=True, options=options)
        with recorded_collectives(exchange) as started:
            compiled(torch.randn(tokens, HIDDEN, dtype=BF16))
        orders.append([term.shape[1] for name, term in started if name == "all_reduce"])
    return orders


@pytest.mark.full
def test_the_order_of_sums_does_not_depend_on_the_token_count_of_the_compile():
    assert on_ranks(2, order_under_inductor) == [[[32, 16]] * 2] * 2
