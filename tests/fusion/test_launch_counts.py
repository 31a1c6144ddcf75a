"""Compiled blocks through the kernels: exact counts of matches and launches, and the results."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import glowplug as gp
from glowplug.blocks import Fusion
from tests.backends.triton.cases import parse
from tests.backends.triton.test_fused import RECIPES
from tests.fusion.engine import LONG_PAGES, ROPES, Attention, make_inputs
from tests.fusion.test_attention_patterns import FAMILIES, converted
from tests.fusion.test_patterns import Block, K
from tests.support import BF16, INTERPRETING, assert_rows_close, pairwise, uneven

pytestmark = [pytest.mark.kernel, pytest.mark.not_simulated]

SWITCHES = {"both": (1, 1), "norm": (1, 0), "silu": (0, 1), "off": (0, 0)}
COMPILERS = {
    "eager": ("eager", None),
    "inductor": ("inductor", {"graph_partition": False}),
    "partitioned": ("inductor", {"graph_partition": True}),
}
# Inductor builds C++ on a CPU, which takes too long for every run. The rest cover all pairs.
QUICK = [
    (2, "fp8_block/quantized", "triton", "both", "eager"),
    (1, "nvfp4/static", "sdpa", "norm", "eager"),
    (1, "mxfp8/quantized", "torch", "silu", "eager"),
]
PAIRS = pairwise((1, 2, 3), RECIPES, ("sdpa", "torch", "triton"), SWITCHES, COMPILERS)
REST = [case.values for case in PAIRS if not case.marks and case.values not in QUICK]
TABLE = QUICK + [pytest.param(*case, marks=pytest.mark.full) for case in REST]


@pytest.fixture
def device():
    """Without the poisoned memory of the other tests: Dynamo compiles under no dispatch mode."""
    if INTERPRETING:
        from glowplug.testing import use_interpreter

        use_interpreter("sm120")
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU or TRITON_INTERPRET=1, which `make test` sets for a second run")
    torch.compiler.reset()
    return torch.device("cpu" if INTERPRETING else "cuda")


@pytest.mark.parametrize(("layers", "recipe", "attention", "switches", "compiler"), TABLE)
def test_counts(device, launched, layers, recipe, attention, switches, compiler):
    form, activations, calibrated = parse(recipe)
    options = {"form": form, "calibrated": calibrated, "activations": activations}
    blocks = (Block(attention, backend="triton", **options) for _ in range(layers))
    model = nn.Sequential(*blocks).to(device)
    (norm, silu), (backend, settings) = SWITCHES[switches], COMPILERS[compiler]
    fusion = Fusion(model, rms_norm=bool(norm), silu_mul=bool(silu), backend=backend)
    if settings:
        # Else Inductor rounds what is left unfused in other places than eager mode does.
        settings = settings | {"emulate_precision_casts": True}
    compiled = torch.compile(model, backend=fusion, fullgraph=True, options=settings)
    x = uneven(3, K, dtype=BF16).to(device)
    y = compiled(x)

    report, counts = fusion.report, {"rms_norm": 2 * layers * norm, "silu_mul": layers * silu}
    assert (report.counts, report.triton_counts, report.skipped) == (counts, counts, ())
    assert sum(match.residual for match in report.matches) == (2 * layers - 1) * norm
    kernels = Counter(binary.kernel.name for binary in launched)
    assert {kind: kernels[f"{kind}_quantize"] for kind in counts} == counts
    plain = sum(count for name, count in kernels.items() if name.startswith("quantize"))
    assert plain == layers * (7 - 5 * norm - silu)
    # On a GPU, a value that rounds the other way moves its row by a step of the format.
    assert_rows_close(y, model(x).float(), 1e-2 if INTERPRETING else 0.15)


class TorchLaunches(TorchDispatchMode):
    """A back end that runs a graph eagerly, and lists its own operations that are not views."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "aten" and not function.is_view:
            self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))

    def compile(self, graph, _):
        def run(*inputs):
            with self:
                return graph(*inputs)

        return run


def run_attention(model, inputs, device, launched, **switches):
    """Return the result, the caches, the kernels that ran, torch's operations and the report."""
    torch.compiler.reset()
    operations, inputs = TorchLaunches(), inputs.copy_to(device)
    fusion = Fusion(model, backend=operations.compile, **switches)
    launched.clear()
    y = torch.compile(model, backend=fusion, fullgraph=True)(*inputs)
    names = [binary.kernel.name for binary in launched]
    # The output layer's own launches come last.
    kernels = ["quantize" if name.startswith("quantize") else name for name in names]
    caches = [cache.float() for cache in (inputs.k_cache, inputs.v_cache)]
    return y, caches, kernels[: kernels.index("gemm")], operations.names, fusion.report


def attention_model(rope, norm, recipe, device, **attention):
    form, activations, calibrated = parse(recipe)
    output = {"form": form, "calibrated": calibrated, "activations": activations}
    backend = {"backend": "triton"}
    return Attention(ROPES[rope][0], norm, attention | backend, output | backend).to(device)


FP8_CACHE = {"kv_dtype": torch.float8_e4m3fn, "k_scale": 0.5, "v_scale": 2.0}
ATTENTION_CASES = [
    ("rotate_half", "qwen3", "fp8_block/quantized", {}),
    pytest.param("halves", "none", "nvfp4/static", FP8_CACHE, marks=pytest.mark.full),
    pytest.param("partly", "gemma3", "fp8_channel/quantized", {}, marks=pytest.mark.full),
    pytest.param("partly by halves", "functional", "mxfp8/quantized", {}, marks=pytest.mark.full),
]


@pytest.mark.parametrize(("rope", "norm", "recipe", "cache"), ATTENTION_CASES)
def test_launches_around_attention(device, launched, rope, norm, recipe, cache):
    model = attention_model(rope, norm, recipe, device, **cache)
    _, table_width, rotary_dim = ROPES[rope]
    inputs = make_inputs(model, 2, table_width, LONG_PAGES)
    off = {"norm_rope": False, "attention_quant": False}
    expected, expected_caches, kernels, operations, _ = run_attention(
        model, inputs, device, launched, **off
    )
    assert kernels == ["write_kv", "attention", "merge_splits", "quantize"]
    assert "cat.default" in operations

    y, caches, kernels, operations, report = run_attention(
        model, inputs, device, launched, rotary_dim=rotary_dim
    )
    assert (kernels, operations) == (["norm_rope", "attention", "merge_quantize"], [])
    assert (report.triton_counts["norm_rope"], report.triton_counts["attention_quant"]) == (1, 1)
    for found, wanted in zip(caches, expected_caches, strict=True):
        assert_rows_close(found, wanted)
    assert_rows_close(y, expected.float(), 1e-2 if INTERPRETING else 0.15)


@pytest.mark.full
@pytest.mark.parametrize(
    ("recipe", "pages", "last"),
    [("fp8_block/quantized", 2, "quantize"), ("fp8_block/auto", LONG_PAGES, "merge_splits")],
    ids=["no split", "16 bits"],
)
def test_a_merge_or_a_quantizer_alone_keeps_its_own_kernel(device, launched, recipe, pages, last):
    model = attention_model("rotate_half", "none", recipe, device)
    inputs = make_inputs(model, 1, pages=pages)
    y, _, kernels, _, report = run_attention(model, inputs, device, launched)
    assert (kernels, report.counts["attention_quant"]) == (["norm_rope", "attention", last], 1)
    assert_rows_close(y, model(*inputs.copy_to(device)).float(), 1e-2 if INTERPRETING else 0.15)


def test_rope_that_warmup_does_not_know_is_skipped(device, launched):
    model = attention_model("partly", "none", "fp8_block/quantized", device)
    *_, kernels, _, report = run_attention(model, make_inputs(model, 1, 24), device, launched)
    (skipped,) = report.skipped
    assert (kernels[0], skipped.kind) == ("write_kv", "norm_rope")
    assert "give Fusion rotary_dim=24" in skipped.reason


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_blocks_on_the_kernels(device, launched, family):
    model = converted(family, backend="triton", device=device)
    ids = torch.randint(2, 96, (2, 3), device=device)
    logits = []
    for is_on in False, True:
        torch.compiler.reset()
        fusion = Fusion(model, norm_rope=is_on, attention_quant=is_on, backend="eager")
        gp.blocks.regionally_compile(model, backend=fusion)
        launched.clear()
        logits.append(model(ids).logits.float())
    kernels = Counter(binary.kernel.name for binary in launched)
    assert (kernels["norm_rope"], kernels["write_kv"]) == (model.config.num_hidden_layers, 0)
    assert_rows_close(*logits, 1e-2 if INTERPRETING else 0.15)
