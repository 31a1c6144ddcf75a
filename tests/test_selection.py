import itertools
import random
import warnings

import pytest
import torch

import glowplug as gp
from glowplug.errors import FallbackWarning
from tests.support import FORMATS, TARGETS, python


def modes(target, **options):
    routes = gp.select(gp.GemmSpec(4096, 4096, **options), target).routes
    return [mode for mode, _ in itertools.groupby(route.activations for route in routes)]


@pytest.mark.parametrize(
    ("target", "options", "expected"),
    [
        ("sm90", {"format": "fp8_block"}, ["a16", "quantized"]),
        ("sm90", {"format": "fp8_block", "weight_only": True}, ["a16"]),
        ("sm90", {"format": "fp8_block", "activations": "a16"}, ["a16"]),
        ("sm90", {"format": "nvfp4", "calibrated": True}, ["a16"]),
        ("sm90", {"format": "nvfp4", "activations": "quantized"}, ["quantized"]),
        ("sm120", {"format": "nvfp4"}, ["a16"]),
        ("sm120", {"format": "nvfp4", "calibrated": True}, ["a16", "quantized"]),
        ("sm120", {"format": "nvfp4", "calibrated": True, "weight_only": True}, ["a16"]),
        ("sm120", {"format": "bf16", "activations": "quantized"}, ["a16"]),
    ],
)
def test_when_activations_are_quantized(target, options, expected):
    assert modes(target, **options) == expected


def test_routes_cover_every_token_count_once():
    generator = random.Random(0)
    for _ in range(200):
        options = {
            "format": generator.choice(FORMATS),
            "activations": generator.choice(["auto", "a16", "quantized"]),
        }
        n, k, count = (32 * generator.randint(1, 250) for _ in range(3))
        moe = gp.MoeSpec(count // 16, k, n, generator.randint(1, 64), **options)
        for spec in (gp.GemmSpec(n, k, **options), moe):
            routes = gp.select(spec, generator.choice(TARGETS), "triton").routes
            assert [r.min_tokens for r in routes] == [1, *(r.max_tokens + 1 for r in routes[:-1])]
            assert routes[-1].max_tokens is None


@pytest.mark.parametrize(
    ("spec", "target", "reason"),
    [
        (gp.GemmSpec(64, 64), "sm90", "cuBLAS"),
        (gp.GemmSpec(64, 64, format="nvfp4", dtype=torch.float32), "sm90", "the dtype is float32"),
        (gp.GemmSpec(64, 64, format="nvfp4"), gp.Target("A100", 80, 108, 166912), "A100 is SM80"),
        (gp.GemmSpec(64, 64, format="nvfp4"), "sm86", "the block scales of nvfp4 in FP8"),
        (gp.MoeSpec(4, 64, 64, 2, format="mxfp8"), "sm87", "the weights of mxfp8 in FP8"),
        (gp.AttentionSpec(4, 4, 64, kv_dtype="fp8"), "sm80", "SM89 or newer to read a KV cache"),
        (gp.AttentionSpec(4, 4, 64), gp.Target("T4", 75, 40, 65536), "T4 is SM75"),
        (gp.AttentionSpec(4, 4, 640), "sm120", "at most 512; it is 640"),
        (gp.AttentionSpec(4, 4, 64, page_size=512), "sm120", "they are 512"),
        (gp.AttentionSpec(4, 4, 64, kv_dtype=torch.float32), "sm120", "it is float32"),
        (gp.MoeSpec(4, 100, 64, 2), "sm120", "multiple of 8; it is 100"),
    ],
)
def test_refusals_keep_their_reason(spec, target, reason):
    selection = gp.select(spec, target)
    assert selection.backend == "torch"
    assert reason in selection.rejected["triton"]
    if reason != "cuBLAS":
        with pytest.raises(ValueError, match=reason):
            gp.select(spec, target, backend="triton")


def test_a_slow_fallback_warns_once_with_the_reason():
    spec = gp.GemmSpec(48, 80, format="nvfp4", dtype=torch.float32)
    with pytest.warns(FallbackWarning, match="the dtype is float32"):
        gp.warm_up(spec, target="sm90")
    with warnings.catch_warnings(action="error"):
        gp.warm_up(spec, target="sm90")


@pytest.mark.parametrize(
    ("spec", "target", "reason"),
    [
        (gp.AttentionSpec(6, 6, 640), "sm90", "at most 512"),
        (gp.AttentionSpec(6, 6, 64, kv_dtype="fp8"), "sm86", "KV cache in FP8"),
        (gp.MoeSpec(6, 100, 64, 2), "sm90", "multiple of 8"),
    ],
)
def test_attention_and_unquantized_experts_warn_too(spec, target, reason):
    with pytest.warns(gp.FallbackWarning, match=reason):
        gp.warm_up(spec, target=target, dry_run=True)


def test_a_layer_warns_again_for_another_reason():
    layer = gp.PagedAttention(10, 10, 640, kv_dtype="fp8", device="meta")
    for target, reason in ("sm90", "at most 512"), ("sm80", "KV cache in FP8"):
        with pytest.warns(gp.FallbackWarning, match=reason):
            gp.warm_up(layer, target=target, dry_run=True)


@pytest.mark.filterwarnings("error")
def test_cublas_and_a_pinned_torch_are_no_fallback():
    cublas = gp.warm_up(gp.GemmSpec(48, 80), target="sm90")
    pinned = gp.warm_up(gp.AttentionSpec(12, 12, 512), target="sm90", backend="torch")
    assert (cublas.binaries, pinned.binaries) == (0, 0)


def test_targets():
    assert gp.Target.parse("RTX 5090") == gp.Target("rtx5090", 120, 170, 101376)
    assert gp.Target.parse("DGX_Spark").arch == gp.Target.parse("sm_121").arch == 121
    assert gp.Target.detect("cpu") is None
    with pytest.raises(ValueError, match="unknown target 'sm75'; choose from sm89"):
        gp.Target.parse("sm75")


def test_importing_starts_nothing():
    check = "assert 'triton' not in sys.modules and not torch.cuda.is_initialized()"
    python("-c", f"import sys, torch, glowplug; {check}")
