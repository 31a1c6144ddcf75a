"""What our plans hand to b12x, fed to b12x's own references, gives our reference's result.

Our Triton kernels run in the interpreter, and b12x's host code runs in full.
"""

import pytest
import torch

import glowplug as gp
from glowplug.ops import attention, gemm
from glowplug.ops.limits import Limits
from glowplug.selection import use_choices
from tests.backends.b12x import layers
from tests.backends.b12x.checks import (
    SMALL_LIMITS,
    check_attention,
    check_linear,
    check_moe,
    expected_moe,
)
from tests.support import Batch, assert_rows_close, is_quantized, uneven

pytestmark = [pytest.mark.dry_run_values, pytest.mark.usefixtures("record")]


@pytest.mark.parametrize("name", layers.LINEARS)
def test_gemm(name):
    layer, w, bias = layers.linear(name)
    for tokens in 1, 8, 9, 127, 130:
        check_linear(layer, w, bias, tokens)
    assert is_quantized(layer, 8) == (name not in ("nvfp4", "mxfp8", "nvfp4-a16"))
    assert is_quantized(layer, 9) == (name != "nvfp4-a16")


@pytest.mark.parametrize("name", layers.MOE_PARAMS)
def test_moe(name):
    layer, weights = layers.moe(name)
    check_moe(layer, weights, tokens=1, id_dtype=torch.int32)
    check_moe(layer, weights, tokens=5, id_dtype=torch.int64)
    check_moe(layer, weights, tokens=33, id_dtype=torch.int64)


def test_moe_with_mxfp8_activations():
    layer, weights = layers.moe("mxfp4-a8-clamped")
    # b12x's own choice for so few tokens would be a kernel that does not clamp.
    x, *routes = check_moe(layer, weights, tokens=2)
    # With a float32 input, our reference does not round the activation before quantizing it. Nor
    # does b12x's, so this tolerance is tight enough to tell MXFP8 from 16 bits.
    assert_rows_close(layer(x, *routes), expected_moe(layer, weights, x.float(), *routes), 1e-2)


@pytest.mark.full
@pytest.mark.parametrize("name", layers.MORE_MOES)
def test_warmup_passes_each_mode_of_moe(name):
    layer, weights = layers.moe(name)
    gp.warm_up(layer, max_tokens=17)
    check_moe(layer, weights, tokens=200)


def with_awkward_strides(q, k_cache, v_cache, *tables):
    """Return equal inputs: unaligned queries, pages three apart, and tables with a stride of 2."""
    unaligned_q = torch.cat([q[..., :1], q], -1)[..., 1:]
    _, k_cache, v_cache = torch.stack([k_cache, k_cache, v_cache], 1).unbind(1)
    strided_tables = [table.repeat_interleave(2, -1)[..., ::2] for table in tables]
    return unaligned_q, k_cache, v_cache, *strided_tables


def check_out_and_lse(layer, batch, max_query_len):
    expected, expected_lse = batch.expected_with_lse(layer)
    inputs = batch.on("cpu")
    out = torch.full_like(batch.q, torch.nan)
    layer(*inputs, max_query_len=max_query_len, out=out)
    assert_rows_close(out, expected)

    out.fill_(torch.nan)
    _, lse = layer(*inputs, max_query_len=max_query_len, out=out, return_lse=True)
    assert_rows_close(out, expected)
    torch.testing.assert_close(lse, expected_lse, atol=0.02, rtol=0)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("name", layers.ATTENTIONS)
def test_attention(name, queries):
    layer = layers.attention(**layers.ATTENTIONS[name])
    gp.warm_up(layer, max_tokens=128, max_seqs=8, max_seq_len=2000)

    around_a_page_end = [(1, 1), (1, 15), (queries, 64), (queries, 65), (1, 700)]
    check_attention(layer, around_a_page_end, max_query_len=queries)

    without_keys_or_queries = [(1, 5), (1, 0), (0, 0), (queries, 9), (0, 7)]
    batch = Batch.make(layer.spec, without_keys_or_queries, padding=3, width=17)
    check_out_and_lse(layer, batch, max_query_len=queries)

    sequences = [(queries, 130), (1, 64), (1, 3)]
    check_attention(layer, sequences, max_query_len=queries, rearrange=with_awkward_strides)


def test_a_batch_of_many_sequences_is_extended_in_groups():
    layer = layers.attention()
    gp.warm_up(layer, max_tokens=1, max_seqs=1, max_seq_len=2000)
    sequences = [(seq % 3, 4 + seq) for seq in range(70)]
    check_out_and_lse(layer, Batch.make(layer.spec, sequences, width=32), max_query_len=2)


def test_only_unused_slots_that_are_not_finite_change():
    layer = layers.attention()
    gp.warm_up(layer, **SMALL_LIMITS)
    batch = Batch.make(layer.spec, [(1, 10), (1, 20)])
    # The shorter sequence is a prefix of the longer.
    page = batch.page_table[1, 0]
    batch.page_table[0, 0] = page
    batch.v_cache[page, 30] = 7
    batch.v_cache[page, 31] = torch.inf
    expected_cache = batch.v_cache.clone()
    expected_cache[page] = expected_cache[page].nan_to_num(nan=0, posinf=0, neginf=0)

    inputs = batch.on("cpu")
    assert_rows_close(layer(*inputs, max_query_len=1), attention.reference(*inputs))
    # Compared as integers, because other pages hold NaN.
    assert torch.equal(batch.v_cache.view(torch.int16), expected_cache.view(torch.int16))


def test_layers_compile_to_one_op():
    layer, w, bias = layers.linear("nvfp4")
    x = uneven(9, w.shape[1], dtype=layer.dtype)
    y = torch.ops.glowplug.linear(x, list(layer.buffers()), layer.op_key)
    assert_rows_close(y, gemm.reference(x, w, bias, quantized=True))


def test_a_warmup_in_inference_mode_serves_calls_outside_it():
    moe_layer, weights = layers.moe("nvfp4-a16")
    attention_layer = layers.attention()
    with torch.inference_mode():
        check_moe(moe_layer, weights, tokens=1)
        check_attention(attention_layer, [(1, 70)], max_query_len=1, width=32)
        gp.warm_up([moe_layer, attention_layer], **SMALL_LIMITS)
    check_moe(moe_layer, weights, tokens=1)
    check_attention(attention_layer, [(1, 70)], max_query_len=1)


def test_a_very_large_moe_call_is_run_in_pieces(monkeypatch):
    monkeypatch.setattr("glowplug.backends.b12x.moe_details.buckets.MAX_TOKENS_PER_CALL", 16)
    layer, weights = layers.moe("nvfp4")
    check_moe(layer, weights, tokens=33)


@pytest.mark.parametrize(
    "name",
    [
        "nvfp4",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("fp8", "fp8_tensor", "mxfp8", "mxfp4")
        ),
    ],
)
def test_tuning_can_hand_any_range_of_a_gemm_to_triton(name, launched, monkeypatch):
    monkeypatch.setattr("glowplug.backends.choices._in_force", {})
    layer, w, bias = layers.linear(name, backend="auto")
    before = {name: buffer.data_ptr() for name, buffer in layer.named_buffers()}
    plan = layer.get_plan()
    contests = plan.contests(Limits(max_tokens=32))
    assert {contest.default.kernel for contest in contests} == {"b12x"}
    choices = tuple(
        next(each for each in plan.challengers(contest.default) if each.kernel == "triton")
        for contest in contests[:2]
    )
    use_choices(plan.runtime, {layer.selection.subject: choices})

    assert layer.backend == "b12x"
    assert {name: buffer.data_ptr() for name, buffer in layer.named_buffers()} == before
    for tokens in 1, 8, 9, 17:
        launched.clear()
        check_linear(layer, w, bias, tokens)
        on_triton = any(binary.kernel.name == "gemm" for binary in launched)
        assert on_triton == (tokens <= choices[-1].last)
