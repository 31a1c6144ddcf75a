"""`DecoderBlock` on its fused kernels, split over real ranks."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug.decoder import Residual
from glowplug.jit.runtime import runtime_for
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.thresholds import Thresholds, set_thresholds
from tests.decoder.split_support import split_block
from tests.decoder.support import (
    DESIGNS,
    Stack,
    make_block,
    oracle,
    quantized,
    random_norm,
    random_sequences,
    run_in_steps,
)
from tests.parallel.support import interpret, needs_interpreter, on_ranks, recorded_collectives
from tests.support import assert_rows_close

pytestmark = [pytest.mark.kernel, needs_interpreter]

LLAMA = DESIGNS["llama"]
MOE = replace(DESIGNS["qwen3-moe"], width=256)
ALL_REDUCE = Thresholds(sequence_parallel=None)
SEQUENCE_PARALLEL = Thresholds(sequence_parallel=1, async_tp=None)
ASYNC_TP = Thresholds(sequence_parallel=1, async_tp=1)
WAYS = ALL_REDUCE, SEQUENCE_PARALLEL, ASYNC_TP


def run_split(design, blocks, norm, sequences, steps, exchange, thresholds):
    """Return the results, and how many collectives of each kind there were."""
    set_thresholds(exchange.group, thresholds)
    own = replace(design, kv_heads=blocks[0].attention.spec.num_kv_heads)
    with recorded_collectives(exchange) as started:
        results = torch.cat(run_in_steps(own, blocks, norm, sequences, steps))
    assert all(torch.equal(results, other) for other in exchange.all_gather(results))
    return results, Counter(name for name, sent in started if not is_json(sent))


def is_json(sent):
    """Whether this is a text, or its length. Ranks compare their layouts in that way, once."""
    return sent.dtype == torch.int64 or bytes(sent.flatten()[:2].view(torch.uint8)) == b'"['


def expected_collectives(design, num_blocks, size, thresholds):
    """Those of one step. `finish` gathers the tokens once more."""
    if thresholds is ALL_REDUCE:
        return Counter(all_reduce=2 * num_blocks)
    in_chunks = 0 if thresholds is SEQUENCE_PARALLEL else 1 if design.experts else 2
    whole = (2 - in_chunks) * num_blocks
    steps = 2 * in_chunks * num_blocks * (size - 1)
    return Counter(all_gather=whole + 1, reduce_scatter=whole, all_to_all=steps)


def record_launches():
    """Return a list that gets the name of each kernel that this rank launches from now on."""
    names, runtime = [], runtime_for(torch.device("cpu"))
    launch = runtime.launch

    def record(binary, *arguments):
        names.append(binary.kernel.name)
        launch(binary, *arguments)

    runtime.launch = record
    return names


def match_the_oracle(group, design, num_blocks, steps, options):
    interpret(sm_count=32)
    exchange = Exchange.of(group)
    wholes = [make_block(design, "triton") for _ in range(num_blocks)]
    blocks = [split_block(block, exchange, **options) for block in wholes]
    norm, sequences = random_norm(design.hidden, design), random_sequences(design, steps)
    expected = torch.cat([oracle(design, wholes, norm, x) for x in sequences])
    launched = record_launches()
    for thresholds in WAYS:
        launched.clear()
        results, counts = run_split(design, blocks, norm, sequences, steps, exchange, thresholds)
        if design.width > 1024 or (design.hidden > 1024 and thresholds is ASYNC_TP):
            assert "sum_splits" in launched
        assert_rows_close(results, expected, 3e-2)
        per_step = expected_collectives(design, num_blocks, exchange.size, thresholds)
        assert counts == sum([per_step] * len(steps), Counter())


FOUR_HEADS = {"heads": 4, "kv_heads": 4}
# Token counts that do and do not divide, and fewer than the ranks.
STEPS = [(4, 1), (3, 1), (1, 0)]
CASES = {
    "llama": (2, LLAMA, 1, [(3,), (1,)], {}),
    "split-K": (2, replace(LLAMA, format="bf16", hidden=64, width=1536), 1, [(3,)], {}),
    "split-K of qkv": (2, replace(LLAMA, hidden=2048), 1, [(3,)], {}),
    "experts by width": (2, MOE, 1, [(3,)], {}),
    "experts by expert": (2, MOE, 2, STEPS, {"by_expert": True}),
    "experts on 4": (4, replace(MOE, format="mxfp4", **FOUR_HEADS), 1, STEPS, {}),
    "post-norms": (2, DESIGNS["gemma3"], 2, STEPS, {}),
    "joined layers": (2, DESIGNS["phi3"], 2, STEPS, {}),
    "biases and a scale": (2, replace(DESIGNS["granite"], width=208), 2, STEPS, {}),
    "3 ranks": (3, replace(LLAMA, heads=6, kv_heads=3, width=384), 1, STEPS, {}),
    "4 ranks": (4, replace(LLAMA, **FOUR_HEADS), 2, STEPS, {}),
}


def slow_or_full(names, slow):
    marks = {True: pytest.mark.slow, False: pytest.mark.full}
    return [pytest.param(name, marks=marks[name in slow]) for name in names]


@pytest.mark.parametrize("name", slow_or_full(CASES, slow=("llama", "split-K", "experts by width")))
def test_every_way_to_communicate_matches_the_oracle(name):
    size, *case = CASES[name]
    on_ranks(size, match_the_oracle, *case)


def match_when_quantized(group, design, steps, values_travel):
    interpret()
    exchange = Exchange.of(group)
    whole = make_block(design, "triton")
    blocks, sequences = [split_block(whole, exchange)], random_sequences(design, steps)
    arguments = design, blocks, None, sequences, steps, exchange
    results = [run_split(*arguments, thresholds)[0].float() for thresholds in WAYS]
    blocks[0].output.register_forward_hook(lambda *_: None)
    unfused = run_split(*arguments, ASYNC_TP)[0].float()
    exact = torch.cat([oracle(design, [whole], None, x) for x in sequences])
    for result in results:
        # A last bit may move a value to the next code. That must stay below quantizing's error.
        assert (result - unfused).norm() < 0.5 * (unfused - exact).norm()

    blocks[0].output._forward_hooks.clear()
    set_thresholds(group, SEQUENCE_PARALLEL)
    own = replace(design, kv_heads=design.kv_heads // exchange.size)
    with recorded_collectives(exchange) as started:
        run_in_steps(own, blocks, None, random_sequences(design, [(4,)]), [(4,)])
    (_, before_qkv), *_ = started
    assert before_qkv.nbytes == values_travel


def calibrated(design):
    return replace(quantized(design), calibrated=True)


# With each design, the bytes that a rank sends to qkv for its 2 tokens of 256 values. Swizzled
# scales come in tiles of 128 rows, and each tensor is padded to 16 bytes.
QUANTIZED = {
    "fp8_block": (quantized(replace(LLAMA, format="fp8_block")), 512 + 16),
    "fp8_channel": (quantized(replace(LLAMA, format="fp8_channel")), 512 + 16),
    "three stored scales": (calibrated(replace(LLAMA, format="fp8_tensor")), 1024),
    "nvfp4": (quantized(LLAMA), 3 * (256 + 128 * 16 + 16)),
    "mxfp8 joined": (quantized(DESIGNS["phi3"]), 512 + 128 * 8),
    "experts": (quantized(MOE), 512 + 16),
    "nvfp4 experts": (quantized(replace(MOE, format="nvfp4")), 3 * (256 + 128 * 16 + 16)),
}


@pytest.mark.parametrize("name", slow_or_full(QUANTIZED, slow=("fp8_block",)))
def test_quantized_values_travel_and_match_the_unfused_block(name):
    design, values_travel = QUANTIZED[name]
    on_ranks(2, match_when_quantized, design, [(3, 2)], values_travel)


def quantize_for_own_experts(group):
    interpret()
    exchange = Exchange.of(group)
    design, steps = quantized(replace(MOE, format="nvfp4", hidden=128, width=128)), [(3,)]
    whole = make_block(design, "triton")
    # All tokens go to rank 1's experts. The scales of rank 0's would clip them.
    whole.router.bias.copy_(torch.tensor([0, 0, 2.5, 2.5]))
    factors = torch.tensor([0.01, 0.01, 1, 1])
    weights = [replace(w, input_scale=w.input_scale * factors) for w in whole.moe.unpack().values()]
    whole.moe = gp.MoE(*weights, top_k=2, backend="triton", activations="quantized")
    blocks = [split_block(whole, exchange, by_expert=True)]
    arguments = design, blocks, None, random_sequences(design, steps), steps, exchange
    expected, result = (run_split(*arguments, way)[0] for way in (ALL_REDUCE, SEQUENCE_PARALLEL))
    assert torch.equal(result, expected)


@pytest.mark.slow
def test_each_rank_quantizes_with_the_stored_scale_of_its_own_experts():
    on_ranks(2, quantize_for_own_experts)


def mix_blocks(group):
    interpret()
    exchange = Exchange.of(group)
    design = replace(DESIGNS["gemma3"], kv_heads=2)
    wholes = [make_block(design, "triton") for _ in range(7)]
    halves = [{}, {"mlp": False}, {}, {}, {}, {"attention": False}, {}]
    blocks = [split_block(b, exchange, **own) for b, own in zip(wholes, halves, strict=True)]
    blocks[3].down.register_forward_hook(lambda *_: None)
    blocks.append(wholes[0])
    set_thresholds(group, ASYNC_TP)
    both, one = ("sequence_parallel", "async_tp"), ("all_reduce_norm",)
    assert [b.collective_kinds(3) for b in blocks] == [both, one, both, (), both, one, both, ()]

    (x,) = random_sequences(design, [(3,)])
    stacks = [
        Stack(replace(design, kv_heads=b.attention.spec.num_kv_heads), [b], None, 1, 3)
        for b in blocks
    ]
    residual = Residual(x)
    for block, stack in zip(blocks, stacks, strict=True):
        residual = block(residual, *stack.caches[0], *stack.describe([3]))
    expected = oracle(design, [*wholes, wholes[0]], None, x)
    assert_rows_close(blocks[-1].finish(residual), expected, 3e-2)


@pytest.mark.slow
def test_the_stream_passes_between_blocks_that_are_split_in_any_way():
    on_ranks(2, mix_blocks)


def keep_the_bits(group, design):
    interpret()
    exchange = Exchange.of(group, in_rank_order=True)
    block = split_block(make_block(design, "triton"), exchange)
    assert block.spec.batch_invariant
    steps = [(4, 3)]
    sequences = random_sequences(design, steps)
    alone, _ = run_split(design, [block], None, sequences[:1], [(3,), (1,)], exchange, ALL_REDUCE)
    for thresholds in WAYS:
        batched, _ = run_split(
            design, [block], None, sequences[::-1], [(3, 4)], exchange, thresholds
        )
        assert torch.equal(batched[3:], alone)


@pytest.mark.full
@pytest.mark.parametrize(("size", "design"), [(2, LLAMA), (3, LLAMA), (3, MOE)])
def test_a_batch_invariant_block_gives_the_same_bits_in_every_way(size, design):
    design = replace(design, hidden=1024, heads=2 * size, kv_heads=size, width=512 * size)
    on_ranks(size, keep_the_bits, replace(design, batch_invariant=True))


def differ_in_cards(group):
    exchange = Exchange.of(group)
    interpret("sm90" if exchange.rank else "sm120")
    design, steps = quantized(replace(LLAMA, format="mxfp8")), [(3,)]
    whole = make_block(design, "triton")
    blocks, sequences = [split_block(whole, exchange)], random_sequences(design, steps)
    with pytest.warns(gp.FallbackWarning, match="ranks 0 and 1 quantize activations differently"):
        result, counts = run_split(design, blocks, None, sequences, steps, exchange, ASYNC_TP)
    assert counts == {"all_reduce": 2}
    assert blocks[0].collective_kinds(3) == ("all_reduce_norm",)
    assert_rows_close(result, oracle(design, [whole], None, sequences[0]), 0.1)


@pytest.mark.full
def test_ranks_that_quantize_differently_gather_no_operands():
    on_ranks(2, differ_in_cards)
