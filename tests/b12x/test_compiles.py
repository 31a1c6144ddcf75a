"""Every adapter through b12x's real host code and compiler, for SM120. Nothing is launched."""

import itertools
import json
from contextlib import contextmanager

import pytest
import torch

import glowplug as gp
from glowplug.errors import LateCompileWarning
from tests.b12x import layers
from tests.support import Batch, routing, triton_compiles

MAX_TOKENS = 300


@contextmanager
def nothing_compiles():
    """By the counters of b12x and Triton, as well as by `freeze`."""
    from b12x._lib.compiler import compile_cache_info

    def misses():
        return [compile_cache_info()[name] for name in ("compile_misses", "disk_cache_hits")]

    before = misses()
    with triton_compiles() as events, gp.freeze():
        yield
    assert (misses(), events) == (before, [])


def assert_built_for_sm120(record):
    files = {path for _, path in record.launches if path}
    assert files
    for path in files:
        assert b"sm_120a" in path.read_bytes()
        assert json.loads(path.with_suffix(".json").read_bytes())
    record.launches.clear()


@pytest.mark.parametrize("name", layers.LINEARS)
def test_no_gemm_compiles_after_warmup(record, name):
    layer, w, _ = layers.linear(name)
    gp.warm_up(layer, max_tokens=MAX_TOKENS)
    x = torch.zeros(MAX_TOKENS + 1, w.shape[1] + 8, dtype=layer.dtype)
    record.launches.clear()
    with nothing_compiles():
        for tokens in range(MAX_TOKENS + 1):
            for rows in x[:tokens, 8:].contiguous(), x[1 : tokens + 1, 1:-7]:
                y = layer(rows)
                assert (y.shape, y.dtype, y.is_contiguous()) == (
                    (tokens, w.shape[0]),
                    x.dtype,
                    True,
                )
    assert_built_for_sm120(record)


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("nvfp4", MAX_TOKENS),
        ("nvfp4-a16", 40),
        ("mxfp4", 1),
        ("relu2", 1),
        *(pytest.param(name, 2100, marks=pytest.mark.full) for name in layers.MOES),
    ],
)
def test_no_moe_compiles_after_warmup(record, name, most):
    gp.warm_up(layers.moe(name)[0].spec, backend="b12x", max_tokens=most)
    layer, _ = layers.moe(name)
    record.launches.clear()
    with nothing_compiles():
        for tokens, dtype in itertools.product(range(most + 1), (torch.int32, torch.int64)):
            x = torch.zeros(tokens, layers.HIDDEN, dtype=layer.dtype)
            ids, scores = routing(tokens + 1, layers.EXPERTS, layers.TOP_K, dtype)
            assert layer(x, ids[1:], scores[1:]).shape == x.shape
    assert_built_for_sm120(record)


@pytest.mark.parametrize(("name", "max_seqs"), [("plain", 70), ("features", 4)])
def test_no_attention_compiles_after_warmup(record, name, max_seqs):
    layer = layers.attention(**layers.ATTENTIONS[name])
    gp.warm_up(layer, max_tokens=MAX_TOKENS, max_seqs=max_seqs, max_seq_len=2000)
    record.launches.clear()
    with nothing_compiles():
        for seqs in range(1, max_seqs + 1):
            width = (1, 16, 17, 32)[seqs % 4]
            for new in {1, 2, MAX_TOKENS // seqs}:
                lengths = [(new, min(width * 64, 2000)), *[(min(new, 2), 5)] * (seqs - 1)]
                q, k, v, *tables = Batch.make(layer.spec, lengths, width=width).on("cpu")
                if seqs % 3 == 0:
                    q, (k, v) = torch.cat([q, q], 1)[:, 8:], torch.stack([k, v], 1).unbind(1)
                layer.write(q[:, :2], q[:, 2:4], k, v, torch.arange(len(q)))
                assert layer(q, k, v, *tables, max_query_len=new).shape == q.shape
    assert_built_for_sm120(record)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size"),
    [
        (4, 4, 256, 128),
        *(
            pytest.param(*sizes, marks=pytest.mark.full)
            for sizes in [(6, 2, 192, 64), (7, 1, 128, 128), (32, 1, 128, 64), (16, 1, 256, 64)]
        ),
    ],
)
def test_other_attention_sizes_compile(record, heads, kv_heads, head_dim, page_size):
    layer = layers.attention("b12x", heads, kv_heads, head_dim, page_size=page_size)
    record.launches.clear()
    gp.warm_up(layer, max_tokens=9, max_seqs=1, max_seq_len=2000)
    assert_built_for_sm120(record)


def test_auto_leaves_to_triton_what_b12x_would_compile_for(record):
    layer = layers.attention("auto")
    assert layer.backend == "b12x"
    gp.warm_up(layer, max_tokens=9, max_seqs=1, max_seq_len=2000)
    q, k, v, *tables = Batch.make(layer.spec, [(1, 70)]).on("cpu")
    head_major = [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in (k, v)]
    too_wide = Batch.make(layer.spec, [(1, 70)], width=40).on("cpu")
    verify = Batch.make(layer.spec, [(4, 70)]).on("cpu")
    for inputs in (q, *head_major, *tables), too_wide, verify:
        record.launches.clear()
        with nothing_compiles():
            layer(*inputs, max_query_len=len(inputs[0]))
        assert ("attention", None) in record.launches
        assert not any(path for _, path in record.launches)
    with pytest.raises(ValueError, match="b12x needs k_cache and v_cache"):
        layers.attention()(q, *head_major, *tables, max_query_len=1)
    with gp.freeze(), pytest.raises(gp.LateCompileError, match="b12x attention"):
        layers.attention()(*too_wide, max_query_len=1)


def test_freeze_names_a_bucket_that_was_not_warmed(record):
    layer, w, _ = layers.linear("fp8")
    gp.warm_up(layer, max_tokens=4)
    x = torch.zeros(5, w.shape[1], dtype=layer.dtype)
    with gp.freeze(), pytest.raises(gp.LateCompileError, match=r"b12x gemm.*tokens=5.*compiles.py"):
        layer(x)
    with gp.freeze(on_miss="warn") as state, pytest.warns(LateCompileWarning):
        layer(x)
    assert state.misses
    with nothing_compiles():
        layer(x)


def test_freeze_covers_direct_users_of_b12x(record):
    from b12x._lib import runtime_control
    from b12x.gemm import blockscaled

    values, scales = torch.zeros(128, 640).to(torch.float8_e4m3fn), torch.ones(128, 5)
    before = dict(vars(runtime_control))
    with gp.freeze(), pytest.raises(gp.LateCompileError, match="b12x's"):
        blockscaled.mm_block_fp8(values, scales, values, scales[:1])
    assert vars(runtime_control) == before
    blockscaled.mm_block_fp8(values, scales, values, scales[:1])


def test_warmup_is_quiet_and_layers_share_a_unit(record, caplog):
    model = torch.nn.ModuleList(layers.linear("nvfp4-a16", "auto")[0] for _ in range(8))
    report = gp.warm_up(model, max_tokens=2, cudagraph_capture_sizes=range(1, 4))
    assert [(unit.name, unit.count) for unit in report.units] == [("b12x gemm 200x160 nvfp4", 8)]
    assert report.scratch_bytes == gp.warm_up(model[0], max_tokens=3).scratch_bytes > 0
    assert not caplog.records
