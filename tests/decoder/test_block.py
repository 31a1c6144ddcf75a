"""`DecoderBlock` on the CPU, where it calls its layers one by one."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug.decoder import Batch, BlockFeatures, DecoderBlock, Residual, Rotation
from tests.decoder.support import (
    DESIGNS,
    Stack,
    make_block,
    modules_of,
    oracle,
    random_norm,
    random_sequences,
    run_in_steps,
)
from tests.support import assert_rows_close, weight

LLAMA, QWEN3_MOE = DESIGNS["llama"], DESIGNS["qwen3-moe"]


@pytest.mark.parametrize("name", DESIGNS)
def test_it_matches_the_oracle(name):
    design, steps = DESIGNS[name], [(17, 3), (1, 1), (1, 5)]
    blocks = [make_block(design) for _ in range(2)]
    norm = random_norm(design.hidden, design)
    sequences = random_sequences(design, steps)
    results = run_in_steps(design, blocks, norm, sequences, steps)
    for x, result in zip(sequences, results, strict=True):
        assert_rows_close(result, oracle(design, blocks, norm, x), 3e-2)
    assert "torch: this back end has no kernels" in blocks[0].why_unfused()


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"norm": "layer"}, ValueError, "norm"),
        ({"norm_eps": 0}, ValueError, "norm_eps"),
        ({"rope": "full"}, ValueError, "rope"),
        ({"rotary_dim": 31}, ValueError, "even"),
        ({"act_fn": "swigluoai"}, ValueError, "act_fn"),
        ({"qk_norm": "yes"}, TypeError, "qk_norm"),
        ({"residual_scale": float("nan")}, ValueError, "residual_scale"),
    ],
)
def test_bad_features_are_refused(fields, error, message):
    with pytest.raises(error, match=message):
        BlockFeatures(**fields)


def test_features_have_one_normal_form():
    assert BlockFeatures(act_fn="gelu_pytorch_tanh") == BlockFeatures(act_fn="gelu_tanh")


def test_modules_that_do_not_fit_are_refused():
    dense, sparse = modules_of(LLAMA), modules_of(QWEN3_MOE)
    half = gp.Linear(weight("nvfp4", 256, 256), dtype=torch.float16)
    for features, modules, error, message in [
        (LLAMA.features, dense | {"qkv": dense["qkv"][:2]}, ValueError, "qkv must be"),
        (LLAMA.features, dense | {"qkv": dense["qkv"][0]}, TypeError, "list of layers"),
        (LLAMA.features, dense | {"output": nn.Linear(256, 256)}, TypeError, "output must be"),
        (LLAMA.features, dense | {"output": half}, ValueError, "one dtype"),
        (LLAMA.features, dense | {"down": None}, ValueError, "either gate_up and down"),
        (LLAMA.features, dense | {"moe": sparse["moe"]}, ValueError, "either gate_up and down"),
        (LLAMA.features, dense | {"mlp_norm": nn.RMSNorm(8)}, ValueError, r"must be \[256\]"),
        (LLAMA.features, dense | {"mlp_norm": nn.Identity()}, TypeError, "with a weight"),
        (LLAMA.features, dense | {"mlp_norm": None}, TypeError, "with a weight"),
        (LLAMA.features, sparse, ValueError, "q_norm applies only with qk_norm"),
        (QWEN3_MOE.features, dense, ValueError, "qk_norm needs q_norm"),
        (QWEN3_MOE.features, sparse | {"router": None}, ValueError, "moe needs router"),
        (QWEN3_MOE.features, sparse | {"router": nn.Linear(256, 5)}, ValueError, r"\[4, 256\]"),
        (BlockFeatures(rotary_dim=128), dense, ValueError, "cannot rotate 128"),
    ]:
        with pytest.raises(error, match=message):
            DecoderBlock(features, **modules)


def test_bad_inputs_are_refused_before_the_cache_is_written():
    block = make_block(LLAMA)
    stack = Stack(LLAMA, [block], None, num_seqs=1, max_len=16)
    batch, rotation = stack.describe([3])
    x = torch.randn(3, 256).bfloat16()
    k_cache, v_cache = stack.caches[0]
    good = {
        "residual": Residual(x),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "batch": batch,
        "rotation": rotation,
    }
    doubled = Rotation(rotation.cos.repeat(1, 2), rotation.sin.repeat(1, 2))
    for changes, error, message in [
        ({"residual": x}, TypeError, "must be a Residual"),
        ({"residual": Residual(x.float())}, TypeError, "residual.hidden must be bfloat16"),
        ({"residual": Residual(x[:2])}, ValueError, r"slots must be \[2\]"),
        ({"batch": batch._replace(seq_lens=batch.seq_lens.long())}, TypeError, "seq_lens"),
        ({"batch": batch._replace(max_query_len=0)}, ValueError, "max_query_len"),
        ({"rotation": None}, TypeError, "needs a Rotation"),
        ({"rotation": doubled}, ValueError, r"cos must be \[3, 32\]"),
        ({"v_cache": v_cache[:, :8]}, ValueError, "v_cache"),
    ]:
        with pytest.raises(error, match=message):
            block(**good | changes)
    assert stack.caches.isnan().all()


@pytest.mark.parametrize("design", [LLAMA, pytest.param(QWEN3_MOE, marks=pytest.mark.full)])
def test_it_compiles_to_one_graph(design):
    block = make_block(design)
    stack = Stack(design, [block], random_norm(design.hidden, design), num_seqs=1, max_len=16)
    inputs = torch.randn(3, design.hidden).to(design.dtype), *stack.describe([3])
    result = torch.compile(stack.run, backend="aot_eager", fullgraph=True)(*inputs)
    assert_rows_close(result, oracle(design, [block], stack.norm, inputs[0]), 3e-2)


def test_no_tokens_give_no_rows():
    stack = Stack(LLAMA, [make_block(LLAMA)], random_norm(256, LLAMA), num_seqs=1, max_len=16)
    (result,) = stack.step([torch.empty(0, 256, dtype=torch.bfloat16)])
    assert result.shape == (0, 256)


def test_a_copy_and_a_reloaded_block_compute_the_same():
    design, steps = replace(LLAMA, bias=True), [(5,)]
    block, other = make_block(design), make_block(design)
    sequences = random_sequences(design, steps)
    (expected,) = run_in_steps(design, [block], None, sequences, steps)
    gp.WeightManager(other).reload(block.state_dict())
    for same in copy.deepcopy(block), other:
        assert torch.equal(run_in_steps(design, [same], None, sequences, steps)[0], expected)


def test_a_batch_has_five_items_with_or_without_a_lookahead():
    tensors, lookahead = torch.arange(4).split(1), torch.tensor([0])
    causal = Batch(*tensors, 1)
    both_ways = causal.with_lookahead(lookahead)
    for batch in causal, both_ways:
        assert tuple(batch) == (*tensors, 1)
        assert isinstance(batch, Batch)
    assert causal.lookahead is None
    assert both_ways.with_lookahead(None).lookahead is None
    changed = both_ways._replace(max_query_len=2)
    assert changed.max_query_len == 2
    assert changed.lookahead is lookahead
    assert copy.copy(both_ways).lookahead is lookahead
