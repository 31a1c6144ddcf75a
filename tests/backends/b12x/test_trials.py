"""Warmup's trial runs pass correct kernels, and take a layer off b12x if one is wrong."""

import math

import pytest
import torch

import glowplug as gp
from glowplug.backends.b12x.trials import graphs
from glowplug.errors import FallbackWarning
from tests.backends.b12x import layers
from tests.backends.b12x.checks import (
    SMALL_LIMITS,
    as_bytes,
    check_attention,
    check_linear,
    check_moe,
)

pytestmark = [pytest.mark.dry_run_values, pytest.mark.usefixtures("record")]


def scale_the_last_row(out):
    out[-1].mul_(1.5)


def put_nan_in_the_first_row(out):
    out[0].fill_(torch.nan)


def crash(out):
    raise RuntimeError("too many resources requested")


def test_warmup_passes_sound_kernels_and_changes_nothing(recwarn):
    model = torch.nn.ModuleList()
    model.extend(layers.linear(name, "auto")[0] for name in layers.LINEARS)
    model.extend(layers.moe(name, "auto")[0] for name in layers.MOES)
    model.append(layers.attention("auto"))
    old_contents = [as_bytes(buffer).clone() for buffer in model.buffers()]
    random_state = torch.get_rng_state()

    gp.warm_up(model, **SMALL_LIMITS)
    assert {layer.backend for layer in model} == {"b12x"}
    assert not [warning for warning in recwarn if warning.category is FallbackWarning]
    assert torch.equal(random_state, torch.get_rng_state())
    for buffer, old in zip(model.buffers(), old_contents, strict=True):
        assert torch.equal(as_bytes(buffer), old)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (scale_the_last_row, "off by 0."),
        (put_nan_in_the_first_row, "off by nan"),
        (crash, "too many resources"),
    ],
    ids=["wrong", "nan", "crash"],
)
def test_auto_falls_back_to_triton_with_every_equal_layer(inject_fault, fault, reason):
    equal_layers = [layers.linear("nvfp4", "auto") for _ in range(2)]
    sound_layer, _, _ = layers.linear("fp8", "auto")
    # Only one of the two equal layers is given to the warmup.
    warmed_layer, _, _ = equal_layers[0]
    # Only b12x's layout has this buffer.
    assert hasattr(warmed_layer, "weight_alpha")
    inject_fault("gemm", fault)
    with pytest.warns(FallbackWarning, match=f"runs on triton, since b12x failed.*{reason}"):
        report = gp.warm_up([warmed_layer, sound_layer], **SMALL_LIMITS)
    assert [unit.name.split()[0] for unit in report.units] == ["triton", "b12x"]
    for layer, w, bias in equal_layers:
        assert not hasattr(layer, "weight_alpha"), "repacked before its next call"
        assert reason in layer.selection.rejected["b12x"]
        check_linear(layer, w, bias, tokens=9)


def test_moe_and_attention_fall_back_too(inject_fault):
    moe_layer, weights = layers.moe("nvfp4", "auto")
    attention_layer = layers.attention("auto")
    inject_fault("moe", lambda out: out.mul_(1.5), min_tokens=3)
    inject_fault("attention", lambda out: out[-1].mul_(1.1), min_tokens=2)
    with pytest.warns(FallbackWarning):
        gp.warm_up(moe_layer, **SMALL_LIMITS)
    # This is how an engine with a scheduler of its own warms a layer.
    provider = attention_layer.b12x_warmup_provider
    with pytest.warns(FallbackWarning):
        provider.get_b12x_warmup_unit(attention_layer, (1,), None).compile()
    assert moe_layer.backend == attention_layer.backend == "triton"
    check_moe(moe_layer, weights, tokens=5)
    check_attention(attention_layer, [(1, 70), (3, 9)], max_query_len=3)


def replay_the_captured_inputs(call, change_inputs):
    """Act as a graph that has fixed the values of its inputs."""
    result = call()
    change_inputs()
    return result


@pytest.mark.parametrize(
    "make",
    [lambda: layers.linear("fp8")[0], lambda: layers.moe("nvfp4")[0], layers.attention],
    ids=["gemm", "moe", "attention"],
)
def test_a_graph_that_ignores_new_inputs_fails_the_check(monkeypatch, make):
    monkeypatch.setattr(graphs, "capture_and_replay", replay_the_captured_inputs)
    with pytest.raises(gp.WarmupError, match=r"in a CUDA graph, for tokens<=1\b.* off by"):
        gp.warm_up(make(), **SMALL_LIMITS)


@pytest.mark.parametrize("window", [None, pytest.param(1500, marks=pytest.mark.full)])
def test_attention_is_checked_at_the_longest_context_on_a_small_cache(monkeypatch, window):
    from b12x.attention import paged

    real_run, calls = paged.run, []

    def run(*, binding):
        calls.append((binding.scratch.cache_seqlens.max().item(), len(binding.k_cache)))
        return real_run(binding=binding)

    monkeypatch.setattr(paged, "run", run)
    gp.warm_up(layers.attention(window=window), max_tokens=1, max_seqs=1, max_seq_len=2000)
    (short, _), (longest, cache_pages) = calls
    assert short < 2000 - 64 < longest
    # K and V are interleaved, so b12x counts each page twice.
    assert cache_pages // 2 * 64 < short + 2 * 64


def test_a_kernel_that_misses_the_middle_of_a_long_context_fails_the_check(monkeypatch):
    from b12x.attention import paged

    real_run = paged.run

    def run(*, binding):
        # The short call has 18 pages, so only the long one reads these.
        binding.scratch.page_table[:, 19:23] = 0
        return real_run(binding=binding)

    monkeypatch.setattr(paged, "run", run)
    with pytest.raises(gp.WarmupError, match=r"in a CUDA graph.* off by 0\."):
        gp.warm_up(layers.attention(), max_tokens=1, max_seqs=1, max_seq_len=2000)


def test_a_log_sum_exp_in_another_base_fails_the_check(monkeypatch):
    from b12x.attention import paged

    real_run = paged.run

    def run(*, binding):
        out, lse = real_run(binding=binding)
        return out, lse * math.log(2)

    monkeypatch.setattr(paged, "run", run)
    with pytest.raises(gp.WarmupError, match="its log-sum-exp is off by"):
        gp.warm_up(layers.attention(), max_tokens=1, max_seqs=1, max_seq_len=2000)


def test_a_pinned_layer_raises_and_stays_unusable(inject_fault):
    layer, w, bias = layers.linear("nvfp4")
    inject_fault("gemm", scale_the_last_row)
    with pytest.raises(gp.WarmupError, match="b12x failed its check: for tokens<=16"):
        gp.warm_up(layer, **SMALL_LIMITS)
    with pytest.raises(ValueError, match="b12x failed its check"):
        check_linear(layer, w, bias, tokens=9)


def test_a_layer_that_graphs_may_point_to_is_not_repacked(inject_fault):
    layer, w, bias = layers.linear("nvfp4", "auto")
    inject_fault("gemm", crash, min_tokens=17)
    gp.warm_up(layer, **SMALL_LIMITS)
    address = layer.weight_values.data_ptr()
    with pytest.raises(gp.WarmupError, match="too many resources"):
        gp.warm_up(layer, max_tokens=32)
    assert layer.weight_values.data_ptr() == address
    check_linear(layer, w, bias, tokens=9)
