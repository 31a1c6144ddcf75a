"""The PTX simulator against the GPU: the same binaries, on the same inputs, agree to rounding.

This is what lets a result from the simulator stand for a GPU that is not at hand.
"""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug.jit import runtime as runtimes
from tests.backends.triton.cases import parse
from tests.backends.triton.test_fused import fused, inputs_of
from tests.decoder.support import DESIGNS, make_block, random_sequences, run_in_steps
from tests.simulator.comparing import comparing
from tests.simulator.runtime import ARCHITECTURES
from tests.support import BF16, FP8, FP16, Batch, PoisonedMemory, experts, routing, uneven, weight

pytestmark = [pytest.mark.gpu, pytest.mark.gpu_values]

# A count of new tokens at which a GEMM on eight SMs takes its tallest tile.
PREFILL_TOKENS = 300


@pytest.fixture
def gpu(monkeypatch):
    """The GPU's runtime, told that it has eight SMs, so that small shapes reach its large tiles."""
    real = runtimes.runtime_for(torch.device("cuda"))
    if real is None or real.target.arch not in ARCHITECTURES:
        pytest.skip(f"the simulator does not run the code of {torch.cuda.get_device_name()}")
    small = runtimes.CudaRuntime(replace(real.target, sm_count=8), real.device)
    small.watcher = real.watcher
    monkeypatch.setattr(runtimes, "_cuda_runtime", lambda index: small)
    return small


@pytest.fixture
def agreeing(gpu, record_property):
    """Return a context in which every launch must agree, and the named kernels must all run."""

    @contextmanager
    def check(*kernels):
        # Poison makes a launch's scratch the same in every run, and makes every store a change.
        with PoisonedMemory(), comparing(gpu) as comparisons:
            yield
        record_property("agreement", figures_by_output(comparisons))
        assert {each.kernel for each in comparisons} >= set(kernels)
        disagreements = [str(each) for each in comparisons if each.too_far]
        assert not disagreements, "\n".join(disagreements)

    return check


def figures_by_output(comparisons):
    groups = {}
    for each in comparisons:
        groups.setdefault(f"{each.kernel} {each.argument}", []).append(each)
    figures = {}
    for name, group in groups.items():
        elements = sum(each.elements for each in group)
        figures[name] = {
            "elements": elements,
            "largest_error": max(each.error for each in group),
            "share_of_equal_bits": sum(each.equal_bits for each in group) / elements,
        }
    return figures


def linear(gpu, recipe, dtype, n, k):
    form, activations, calibrated = parse(recipe)
    w = weight(form, n, k, dtype=dtype, calibrated=calibrated).to(gpu.device)
    bias = torch.randn(n).to(gpu.device, dtype)
    return gp.Linear(w, bias, dtype=dtype, backend="triton", activations=activations)


# Each recipe, with the quantizer that it launches.
GEMM_CASES = [
    ("bf16/auto", BF16, ()),
    ("fp8_block/a16", FP16, ()),
    ("fp8_channel/a16", BF16, ()),
    ("mxfp8/a16", BF16, ()),
    ("mxfp4/a16", BF16, ()),
    ("nvfp4/a16", BF16, ()),
    ("nvfp4/a16", FP16, ()),
    ("fp8_block/quantized", BF16, ("quantize_fp8",)),
    ("fp8_channel/quantized", FP16, ("quantize_rows",)),
    ("fp8_tensor/static", BF16, ("quantize_rows",)),
    ("nvfp4/quantized", BF16, ("quantize_rows",)),
    ("mxfp8/quantized", BF16, ("quantize_mx",)),
    ("mxfp4/quantized", FP16, ("quantize_mx",)),
]
gemm_cases = pytest.mark.parametrize(
    ("recipe", "dtype", "quantizers"),
    GEMM_CASES,
    ids=[f"{recipe}-{str(dtype).removeprefix('torch.')}" for recipe, dtype, _ in GEMM_CASES],
)


@gemm_cases
def test_gemm_decode(gpu, agreeing, recipe, dtype, quantizers):
    # Neither size is a whole number of tiles, and K is long enough to split.
    layer = linear(gpu, recipe, dtype, n=120, k=1312)
    with agreeing("gemm", "sum_splits", *quantizers):
        layer(uneven(3, 1312, dtype=dtype).to(gpu.device))


@gemm_cases
def test_gemm_prefill(gpu, agreeing, recipe, dtype, quantizers):
    # K has more steps than the pipeline has stages.
    layer = linear(gpu, recipe, dtype, n=520, k=640)
    assert layer.selection.route_for(PREFILL_TOKENS) == layer.selection.routes[-1]
    with agreeing("gemm", *quantizers):
        layer(uneven(PREFILL_TOKENS, 640, dtype=dtype).to(gpu.device))


@pytest.mark.parametrize("kind", ["rms_norm", "silu_mul"])
@pytest.mark.parametrize("recipe", ["fp8_block/quantized", "fp8_channel/quantized"])
def test_fused_quantizers(gpu, agreeing, recipe, kind):
    layer = linear(gpu, recipe, BF16, n=120, k=1312)
    with agreeing(f"{kind}_quantize"):
        fused(kind, [layer], inputs_of(kind, 5, 1312, BF16))


ATTENTION_OPTIONS = {
    "plain": {"head_dim": 128, "page_size": 16},
    "every feature": {
        "head_dim": 64,
        "dtype": FP16,
        "kv_dtype": FP8,
        "k_scale": 0.6,
        "v_scale": 3.0,
        "window": 600,
        "softcap": 4.0,
        "sinks": torch.tensor([3.0, -1.0, 0.0, 8.0]),
    },
}
attention_cases = pytest.mark.parametrize("options", ATTENTION_OPTIONS)


def attention(gpu, options):
    return gp.PagedAttention(
        4, 2, device=gpu.device, backend="triton", **ATTENTION_OPTIONS[options]
    )


@attention_cases
def test_attention_decode(gpu, agreeing, options):
    layer = attention(gpu, options)
    batch = Batch.make(layer.spec, [(1, 700), (1, 17)])
    with agreeing("attention", "merge_splits"):
        layer(*batch.on(gpu.device), max_query_len=1)


@attention_cases
def test_attention_prefill(gpu, agreeing, options):
    layer = attention(gpu, options)
    batch = Batch.make(layer.spec, [(100, 330)], padding=3)
    with agreeing("attention"):
        layer(*batch.on(gpu.device), max_query_len=100)


@attention_cases
def test_writing_the_cache(gpu, agreeing, options):
    layer = attention(gpu, options)
    spec = layer.spec
    k, v = torch.randn(2, 4, 2, spec.head_dim).to(gpu.device, spec.dtype)
    caches = torch.zeros(2, 3, spec.page_size, 2, spec.head_dim).to(gpu.device, spec.kv_dtype)
    slots = torch.tensor([0, -1, spec.page_size + 3, 3 * spec.page_size - 1], device=gpu.device)
    with agreeing("write_kv"):
        layer.write(k, v, *caches, slots)


@pytest.mark.parametrize("tokens", [3, 150], ids=["decode", "prefill"])
@pytest.mark.parametrize("recipe", ["bf16/auto", "fp8_block/quantized", "nvfp4/a16", "mxfp4/a16"])
def test_moe(gpu, agreeing, recipe, tokens):
    form, activations, _ = parse(recipe)
    weights = [w.to(gpu.device) for w in experts(form, 2, 256, 160)]
    options = {"top_k": 2, "activations": activations, "expert_map": (1, -1, 0)}
    layer = gp.MoE(*weights, backend="triton", **options)
    inputs = uneven(tokens, 256, dtype=BF16), *routing(tokens, 3, 2)
    kernels = ["map_routes", "expert_gemm", "sum_routes"]
    if tokens > 64:
        kernels.append("sort_routes")
    with agreeing(*kernels):
        layer(*(tensor.to(gpu.device) for tensor in inputs))


@pytest.mark.parametrize(
    ("name", "own_kernels"),
    [("gemma3", ("gated_gemm", "gated_activation")), ("qwen3-moe", ("route_tokens",))],
)
def test_a_fused_block(name, own_kernels, gpu, agreeing):
    design, steps = DESIGNS[name], [(40, 3), (1, 1)]
    block = make_block(design, "triton", gpu.device)
    with agreeing("add_norm", "joined_gemm", "norm_rope", "rope_attention", *own_kernels):
        run_in_steps(design, [block], None, random_sequences(design, steps), steps)
