"""Every plan through b12x's real host code and compiler, for SM120. Nothing is launched."""

import json
from contextlib import contextmanager

import pytest
import torch

import glowplug as gp
from glowplug.errors import LateCompileWarning
from tests.backends.b12x import layers
from tests.support import Batch, routing, triton_compiles

pytestmark = pytest.mark.dry_run_compiles

MAX_TOKENS = 300
MAX_SEQ_LEN = 2000


def b12x_compiles_and_loads():
    from b12x._lib.compiler import compile_cache_info

    counters = compile_cache_info()
    return counters["compile_misses"], counters["disk_cache_hits"]


@contextmanager
def nothing_compiles():
    """Check this by the counters of b12x and Triton, as well as by `freeze`."""
    before = b12x_compiles_and_loads()
    with triton_compiles() as triton_events, gp.freeze():
        yield
    assert b12x_compiles_and_loads() == before
    assert triton_events == []


def launched_object_files(record):
    return {path for _, path in record.launches if path is not None}


def assert_built_for_sm120(record):
    files = launched_object_files(record)
    assert files
    for path in files:
        assert b"sm_120a" in path.read_bytes()
        manifest = json.loads(path.with_suffix(".json").read_bytes())
        assert manifest
    record.launches.clear()


@pytest.mark.parametrize("name", layers.LINEARS)
def test_no_gemm_compiles_after_warmup(record, name):
    layer, w, _ = layers.linear(name)
    gp.warm_up(layer, max_tokens=MAX_TOKENS)
    n, k = w.shape
    storage = torch.zeros(MAX_TOKENS + 1, k + 8, dtype=layer.dtype)
    record.launches.clear()
    with nothing_compiles():
        for tokens in range(MAX_TOKENS + 1):
            contiguous = storage[:tokens, :k].contiguous()
            strided_and_unaligned = storage[1 : tokens + 1, 1 : k + 1]
            for x in contiguous, strided_and_unaligned:
                y = layer(x)
                assert y.shape == (tokens, n)
                assert y.dtype == x.dtype
                assert y.is_contiguous()
    assert_built_for_sm120(record)


@pytest.mark.parametrize(
    ("name", "max_tokens"),
    [
        ("nvfp4", MAX_TOKENS),
        ("nvfp4-a16", 40),
        ("mxfp4", 1),
        ("relu2", 1),
        *(pytest.param(name, 2100, marks=pytest.mark.full) for name in layers.MOES),
        *(pytest.param(name, 300, marks=pytest.mark.full) for name in layers.MORE_MOES),
    ],
)
def test_no_moe_compiles_after_warmup(record, name, max_tokens):
    # Warming a spec must be enough for a layer that is made later.
    spec = layers.moe(name)[0].spec
    gp.warm_up(spec, backend="b12x", max_tokens=max_tokens)
    layer, _ = layers.moe(name)
    record.launches.clear()
    with nothing_compiles():
        for tokens in range(max_tokens + 1):
            x = torch.zeros(tokens, spec.hidden_size, dtype=layer.dtype)
            for id_dtype in torch.int32, torch.int64:
                # Dropping the first row gives views that start inside their storage.
                topk_ids, topk_weights = routing(tokens + 1, layers.EXPERTS, layers.TOP_K, id_dtype)
                assert layer(x, topk_ids[1:], topk_weights[1:]).shape == x.shape
    assert_built_for_sm120(record)


def write_and_attend(layer, *, seqs, queries, table_width, strided):
    """Run a batch whose first sequence has `queries` new tokens and is as long as it can be."""
    longest = (queries, min(table_width * layer.spec.page_size, MAX_SEQ_LEN))
    short = (min(queries, 2), 5)
    batch = Batch.make(layer.spec, [longest] + [short] * (seqs - 1), width=table_width)
    q, k_cache, v_cache, *tables = batch.on("cpu")
    if strided:
        q = torch.cat([q, q], 1)[:, layer.spec.num_heads :]
        k_cache, v_cache = torch.stack([k_cache, v_cache], 1).unbind(1)
    new_k, new_v = q[:, :2], q[:, 2:4]
    slots = torch.arange(len(q))
    layer.write(new_k, new_v, k_cache, v_cache, slots)
    assert layer(q, k_cache, v_cache, *tables, max_query_len=queries).shape == q.shape


@pytest.mark.parametrize(
    ("name", "max_seqs"),
    [("plain", 8), ("features", 4), pytest.param("plain", 70, marks=pytest.mark.full)],
)
def test_no_attention_compiles_after_warmup(record, name, max_seqs):
    layer = layers.attention(**layers.ATTENTIONS[name])
    gp.warm_up(layer, max_tokens=MAX_TOKENS, max_seqs=max_seqs, max_seq_len=MAX_SEQ_LEN)
    record.launches.clear()
    table_widths = (1, 16, 17, 32)
    with nothing_compiles():
        for seqs in range(1, max_seqs + 1):
            for queries in {1, 2, MAX_TOKENS // seqs}:
                write_and_attend(
                    layer,
                    seqs=seqs,
                    queries=queries,
                    table_width=table_widths[seqs % len(table_widths)],
                    strided=seqs % 3 == 0,
                )
    assert_built_for_sm120(record)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size"),
    [
        (4, 4, 256, 128),
        pytest.param(6, 2, 192, 64, marks=pytest.mark.full),
        pytest.param(7, 1, 128, 128, marks=pytest.mark.full),
        pytest.param(32, 1, 128, 64, marks=pytest.mark.full),
        pytest.param(16, 1, 256, 64, marks=pytest.mark.full),
    ],
)
def test_other_attention_sizes_compile(record, heads, kv_heads, head_dim, page_size):
    layer = layers.attention(heads=heads, kv_heads=kv_heads, head_dim=head_dim, page_size=page_size)
    record.launches.clear()
    gp.warm_up(layer, max_tokens=9, max_seqs=1, max_seq_len=MAX_SEQ_LEN)
    assert_built_for_sm120(record)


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

    # No other test uses this K, so b12x has to compile or load a kernel.
    values = torch.zeros(128, 640).to(torch.float8_e4m3fn)
    x_scales, w_scales = torch.ones(128, 5), torch.ones(1, 5)
    before = dict(vars(runtime_control))
    with gp.freeze(), pytest.raises(gp.LateCompileError, match="b12x's"):
        blockscaled.mm_block_fp8(values, x_scales, values, w_scales)
    assert vars(runtime_control) == before
    blockscaled.mm_block_fp8(values, x_scales, values, w_scales)


def test_warmup_is_quiet_and_layers_share_a_unit(record, caplog):
    model = torch.nn.ModuleList(layers.linear("nvfp4-a16", "auto")[0] for _ in range(8))
    report = gp.warm_up(model, max_tokens=2, cudagraph_capture_sizes=range(1, 4))
    assert [(unit.name, unit.count) for unit in report.units] == [("b12x gemm 200x160 nvfp4", 8)]
    assert report.scratch_bytes == gp.warm_up(model[0], max_tokens=3).scratch_bytes > 0
    assert not caplog.records
