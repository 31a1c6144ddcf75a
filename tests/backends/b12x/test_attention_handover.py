"""Under `auto`, attention's calls are shared between b12x and Triton. Nothing is launched."""

from contextlib import nullcontext
from itertools import product

import pytest
import torch

import glowplug as gp
from glowplug import selection
from glowplug.backends import choices
from glowplug.backends.b12x.attention_details.routing import most_split_seqs
from glowplug.backends.choices import Choice
from tests.backends.b12x import layers
from tests.backends.b12x.conftest import TARGET, capturing
from tests.backends.b12x.test_compiles import MAX_SEQ_LEN, launched_object_files, nothing_compiles
from tests.support import Batch

pytestmark = pytest.mark.dry_run_compiles


def who_runs(record, layer, inputs, *, captured):
    """Call the layer in all three ways, with nothing compiling. Return whose kernels ran."""
    q, *_, cu_seqlens_q = inputs
    max_query_len = cu_seqlens_q.diff().max().item()
    kernels = set()
    for options in {}, {"out": torch.empty_like(q)}, {"return_lse": True}:
        record.launches.clear()
        with nothing_compiles(), capturing() if captured else nullcontext():
            layer(*inputs, max_query_len=max_query_len, **options)
        if launched_object_files(record):
            kernels.add("b12x")
        if ("attention", None) in record.launches:
            kernels.add("triton")
    (kernel,) = kernels
    return kernel


def eager_and_captured(record, layer, sequences, **options):
    inputs = Batch.make(layer.spec, sequences, **options).on("cpu")
    return [who_runs(record, layer, inputs, captured=captured) for captured in (False, True)]


def test_auto_gives_b12x_captured_decode_and_long_prefill(record):
    layer = layers.attention("auto")
    assert layer.backend == "b12x"
    gp.warm_up(layer, max_tokens=600, max_seqs=1, max_seq_len=MAX_SEQ_LEN)
    assert eager_and_captured(record, layer, [(1, 70)]) == ["triton", "b12x"]
    assert eager_and_captured(record, layer, [(4, 70)]) == ["triton", "triton"]
    assert eager_and_captured(record, layer, [(512, 600)]) == ["triton", "triton"]
    assert eager_and_captured(record, layer, [(513, 600)]) == ["b12x", "b12x"]


def test_auto_leaves_to_triton_what_b12x_would_compile_for(record):
    layer = layers.attention("auto")
    gp.warm_up(layer, max_tokens=9, max_seqs=1, max_seq_len=MAX_SEQ_LEN)
    q, k_cache, v_cache, *tables = Batch.make(layer.spec, [(1, 70)]).on("cpu")
    head_major_k = k_cache.transpose(1, 2).contiguous().transpose(1, 2)
    head_major_v = v_cache.transpose(1, 2).contiguous().transpose(1, 2)
    head_major = (q, head_major_k, head_major_v, *tables)
    too_wide = Batch.make(layer.spec, [(1, 70)], width=40).on("cpu")
    too_many = Batch.make(layer.spec, [(1, 70)] * 2).on("cpu")
    too_long = Batch.make(layer.spec, [(600, 600)]).on("cpu")
    for inputs in head_major, too_wide, too_many, too_long:
        assert who_runs(record, layer, inputs, captured=True) == "triton"

    pinned = layers.attention("b12x")
    with pytest.raises(ValueError, match="b12x needs k_cache and v_cache"):
        pinned(*head_major, max_query_len=1)
    with gp.freeze(), pytest.raises(gp.LateCompileError, match="b12x attention"):
        pinned(*too_wide, max_query_len=1)


def test_a_pinned_layer_stays_on_b12x(record):
    layer = layers.attention("b12x")
    gp.warm_up(layer, max_tokens=9, max_seqs=1, max_seq_len=MAX_SEQ_LEN)
    for queries in 1, 4, 9:
        assert eager_and_captured(record, layer, [(queries, 70)]) == ["b12x", "b12x"]


def test_measured_choices_move_captured_calls(record, monkeypatch):
    monkeypatch.setattr(choices, "_in_force", {})
    layer = layers.attention("auto")
    measured = Choice(1, 1, "triton", phase="decode"), Choice(1, 128, "b12x", phase="prefill")
    selection.use_choices(layer.selection.plan.runtime, {layer.selection.subject: measured})
    gp.warm_up(layer, max_tokens=9, max_seqs=2, max_seq_len=MAX_SEQ_LEN)
    # The warm bucket for two sequences would hold the first of these calls too.
    assert eager_and_captured(record, layer, [(1, 70)]) == ["triton", "triton"]
    assert eager_and_captured(record, layer, [(1, 70)] * 2) == ["triton", "b12x"]
    assert eager_and_captured(record, layer, [(40, 70)]) == ["triton", "b12x"]


def test_b12xs_planner_splits_the_buckets_that_we_give_it(record, monkeypatch):
    from b12x.attention import paged

    def splits(spec, seqs):
        capacity = paged.decode_graph_capacity(
            device="cuda:0",
            q_dtype=spec.dtype,
            kv_dtype=spec.kv_dtype,
            num_q_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim_qk=spec.head_dim,
            head_dim_vo=spec.head_dim,
            page_size=spec.page_size,
            batch=seqs,
            max_cache_page_count=8,
        )
        return capacity.max_chunks_per_request > 1

    properties = torch.cuda.get_device_properties()
    heads = (8, 1), (32, 1), (24, 4), (32, 4), (32, 8), (48, 8), (32, 32)
    grid = product((48, TARGET.sm_count, 188), heads, (128, 192, 256), (64, 128), (None, "fp8"))
    for sm_count, (num_heads, kv_heads), head_dim, page_size, kv_dtype in grid:
        monkeypatch.setattr(properties, "multi_processor_count", sm_count)
        spec = gp.AttentionSpec(
            num_heads, kv_heads, head_dim, page_size=page_size, kv_dtype=kv_dtype
        )
        most = most_split_seqs(spec, sm_count)
        assert all(splits(spec, 2**power) for power in range(most.bit_length())), spec
        has_no_special_case = head_dim != 256 and not spec.fp8_cache and spec.group_size != 6
        if has_no_special_case:
            assert not splits(spec, max(1, 2 * most)), spec
