"""Every adapter through b12x's real host code and compiler, for SM120. Nothing is launched."""

import dataclasses
import itertools
import json
from contextlib import contextmanager

import pytest
import torch

import glowplug as gp
from glowplug.errors import LateCompileWarning
from glowplug.weights.storage import reuse_packed_weight_storage
from tests.backends.b12x import layers
from tests.support import Batch, routing, triton_compiles

pytestmark = pytest.mark.dry_run_compiles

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


@pytest.mark.parametrize(
    ("name", "max_seqs"),
    [("plain", 8), ("features", 4), pytest.param("plain", 70, marks=pytest.mark.full)],
)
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


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def e4m3(*shape):
    return random_bytes(*shape, low=32, high=64).view(torch.float8_e4m3fn)


def packed_linear(kind, n=200, k=256):
    from b12x.gemm import block_fp8_linear
    from b12x.gemm.blockscaled import pack_weight

    if kind == "tensor_fp8":
        return pack_weight(e4m3(n, k), torch.rand(1))
    if kind == "mxfp8":
        return pack_weight(e4m3(n, k), random_bytes(n, k // 32, low=120, high=130))
    if kind == "block_fp8":
        return block_fp8_linear.pack_weight(e4m3(256, k), 2.0 ** torch.randint(-4, 4, (2, 2)))
    if kind == "nvfp4":
        values, scales = random_bytes(n, k // 2), e4m3(256, k // 16)
        return pack_weight(values, scales, recipe=kind, global_scale=torch.rand(1))
    blocks = {"iq2_xs": (k // 256, 74), "iq2_xxs": (k // 256, 66), "q8_0": (k // 32, 34)}[kind]
    return pack_weight(random_bytes(n, *blocks, high=64), recipe=kind)


def packed_experts(modes, source, layout=None, experts=2, hidden=256, width=128):
    from b12x.moe import fused_moe

    plan = fused_moe.plan_weights(
        quant_modes=modes,
        source_format=source,
        w4a16_layout=layout,
        activation="silu",
        params_dtype=torch.bfloat16,
        num_experts=experts,
        hidden_size=hidden,
        intermediate_size=width,
    )
    tensors, nvfp4 = {}, source == "modelopt_nvfp4"
    for number, n, k in (1, 2 * width, hidden), (2, hidden, width):
        exponents = random_bytes(experts, n, k // 32, low=120, high=130)
        tensors |= {
            f"w{number}_fp4": random_bytes(experts, n, k * (3 if "fp6" in source else 2) // 4),
            f"w{number}_blockscale": e4m3(experts, n, k // 16) if nvfp4 else exponents,
            f"w{number}_global_scale": torch.rand(experts) if nvfp4 else torch.ones(experts),
            f"a{number}_gscale": torch.rand(experts),
        }
    return fused_moe.prepare_weights(plan=plan, params_dtype=torch.bfloat16, **tensors)


def tensors_in(value):
    if dataclasses.is_dataclass(value):
        return [t for f in dataclasses.fields(value) for t in tensors_in(getattr(value, f.name))]
    return [value] if isinstance(value, torch.Tensor) else []


@pytest.mark.parametrize(
    ("pack", "options"),
    [
        *((packed_linear, [kind]) for kind in ("tensor_fp8", "mxfp8", "block_fp8", "nvfp4")),
        *((packed_linear, [kind]) for kind in ("iq2_xs", "iq2_xxs", "q8_0")),
        (packed_linear, ["tensor_fp8", 200, 160]),
        (packed_linear, ["mxfp8", 200, 160]),
        (packed_experts, ["nvfp4", "modelopt_nvfp4"]),
        (packed_experts, ["w4a8_nvfp4", "modelopt_nvfp4"]),
        (packed_experts, ["w4a16", "modelopt_nvfp4"]),
        (packed_experts, [("nvfp4", "w4a16"), "modelopt_nvfp4", "source_native"]),
        (packed_experts, ["w4a16", "fp4_e8m0_k32"]),
        (packed_experts, ["w4a16", "fp4_e8m0_k32", "source_native"]),
        (packed_experts, ["w4a8_mx", "fp4_e8m0_k32"]),
        (packed_experts, ["w6a8_mx", "mxfp6_e2m3"]),
    ],
    ids=lambda value: getattr(value, "__name__", None) or "-".join(map(str, value)),
)
def test_packed_objects_are_reused(record, pack, options):
    def contents(packed):
        views = (t.view(getattr(torch, f"int{8 * t.itemsize}")) for t in tensors_in(packed))
        return [view.numpy().tobytes() for view in views]

    old, new = pack(*options), pack(*options)
    addresses, wanted = [t.data_ptr() for t in tensors_in(old)], contents(new)
    # Constant fields, and those that a kernel would have filled, must differ too.
    for tensor in tensors_in(old):
        tensor.untyped_storage().fill_(0x55)
    assert contents(old) != wanted
    assert reuse_packed_weight_storage(old, new) is old
    assert [t.data_ptr() for t in tensors_in(old)] == addresses
    assert contents(old) == contents(new) == wanted
