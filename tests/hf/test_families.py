"""Block-FP8 checkpoints of transformers' causal families give stock's logits."""

from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug.errors import UnsupportedWarning
from glowplug.layers.base import Layer
from glowplug.models import read_model
from tests.hf.family_sweep import (
    causal_families,
    count,
    family_model,
    logits_of,
    try_family,
    write_checkpoints,
)
from tests.hf.parallel.support import load
from tests.hf.parallel.test_loading import check_against_one_rank
from tests.hf.support import error, transformers
from tests.hf.test_generation import graphs, stand_in_for_cuda
from tests.parallel.support import fake_group

swaps = pytest.importorskip("glowplug.hf.swaps")

pytestmark = pytest.mark.filterwarnings("ignore::glowplug.errors.UnsupportedWarning")

# Their checkpoints give a loaded model layers that no config shows: an indexer's projections, which
# are listed as unsupported, or matrices that transformers rearranges, which are listed too.
NOT_ALL_WARMED = {"deepseek_v32", "deepseek_v4", "ergo", "hrm_text", "lara_mini"}
ORDERS_OF_EXPERTS = ("aria_text", "ergo", "minimax_m3_vl_text", "llama4_text")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model_type", "on_moe", "is_paged"),
    [
        # A window, gated attention, sigmoid routing and a shared expert.
        ("afmoe", True, True),
        # Transposed stacks.
        slow("aria_text", True, True),
        # Transposed, without a gate, and with a norm after each expert.
        slow("ergo", True, True),
        # gpt-oss's activation, but gate and up one after the other.
        slow("minimax_m3_vl_text", True, True),
        # The clamped SiLU, and sparse attention.
        slow("hy_v4", True, False),
        # Two latent attentions in each block.
        slow("longcat_flash", True, True),
        # The routing weight scales an expert's input.
        slow("llama4_text", True, False),
        slow("granite_swa", False, True),
        slow("vaultgemma", False, True),
        slow("moshi", False, False),
    ],
)
def test_a_sample(model_type, on_moe, is_paged, tmp_path):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    is_old = transformers.__version__.startswith("5.17.")
    if is_old and model_type in ("aria_text", "longcat_flash"):
        pytest.skip("there its experts do not use transformers' experts interface")
    if is_old and model_type == "moshi":
        pytest.skip("there its eager attention has no mask")
    result = try_family(model_type, tmp_path)
    assert result.outcome == "matches", result.detail
    assert (result.on_moe, result.is_paged) == (on_moe, is_paged), result.detail
    assert model_type in NOT_ALL_WARMED or not result.not_warmed


@pytest.mark.parametrize("model_type", ["starcoder2", "llama"])
def test_only_a_described_family_runs_eagerly_after_a_failed_capture(monkeypatch, model_type):
    replays, stock = stand_in_for_cuda(monkeypatch), family_model(model_type)
    expected, model = logits_of(stock)[-1], gp.hf.convert(stock)
    record = graphs.CudaRecorder.__call__

    def fail_on_a_step(self, run):
        if run().ndim > 1:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        return record(self, run)

    monkeypatch.setattr(graphs.CudaRecorder, "__call__", fail_on_a_step)
    warns = pytest.warns(UnsupportedWarning, match="without CUDA graphs.*cannot be captured")
    with pytest.raises(RuntimeError, match="capturing") if model_type == "llama" else warns:
        gp.warm_up(model, cudagraph_capture_sizes=[2], max_seq_len=32)
    replays.clear()
    assert error(logits_of(model)[-1], expected) < 1e-4
    assert not replays


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_model_without_shared_experts_has_nothing_unsupported():
    model = gp.hf.convert(family_model("glm4_moe", n_shared_experts=0))
    assert not model.glowplug_report.unsupported


@pytest.mark.full
@pytest.mark.parametrize("model_type", ["inkling2_text", "inkling2_loop_text"])
def test_a_weight_that_is_stored_as_a_bare_tensor_is_warmed_dense(model_type, tmp_path):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    result = try_family(model_type, tmp_path)
    assert (result.outcome, result.not_warmed) == ("matches", ())


@pytest.mark.full
@pytest.mark.parametrize("model_type", ["ergo", "hrm_text", "lara_mini"])
def test_warmup_is_told_of_weights_that_are_rearranged(model_type, tmp_path):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    packed, dense = write_checkpoints(family_model(model_type), tmp_path)
    assert "rearranges" in read_model(packed).unsupported["rearranged"]
    assert "rearranged" not in read_model(dense).unsupported


@pytest.mark.full
@pytest.mark.parametrize(
    ("method", "mistake"),
    [
        ("attention", {"scale": 1.02 * 16**-0.5}),
        ("attention", {"window": 6}),
        ("experts", {"act_fn": "gelu"}),
    ],
)
def test_the_sweep_notices_a_mistake(method, mistake, tmp_path, monkeypatch):
    build, read_experts = swaps.SwapBuilder.attention, swaps.read_experts

    def attention(self, path, module, shape):
        return build(self, path, module, replace(shape, fields=shape.fields | mistake))

    if method == "attention":
        monkeypatch.setattr(swaps.SwapBuilder, "attention", attention)
        monkeypatch.setattr("glowplug.hf.attention.check_options", lambda *_: None)
    else:
        monkeypatch.setattr(swaps, "read_experts", lambda module: read_experts(module) | mistake)
    assert try_family("afmoe", tmp_path).outcome == "wrong"


def saved_if_installed(folder, *model_types):
    folders = [folder / name for name in model_types if name in transformers.CONFIG_MAPPING]
    for each in folders:
        family_model(each.name).save_pretrained(each)
    return folders


@pytest.mark.full
def test_each_order_of_experts_is_saved_and_reloaded(tmp_path):
    options = {"device": "cpu", "dtype": torch.float32, "activations": "a16"}
    for folder in saved_if_installed(tmp_path, *ORDERS_OF_EXPERTS):
        for quantize in None, "fp8_channel":
            # transformers transposes Ergo's shared experts, so they cannot be saved packed.
            ignore = ["*.shared_experts", "*.0.mlp"] if folder.name == "ergo" else None
            model = gp.hf.load(folder, quantize=quantize, ignore=ignore, **options)
            expected = logits_of(model)[-1]
            model.save_pretrained(copy := tmp_path / f"{folder.name}-{quantize}")
            assert error(logits_of(gp.hf.load(copy, **options))[-1], expected) < 1e-5, copy
            assert gp.WeightManager(model).reload(folder).graphs_valid
            assert torch.equal(logits_of(model)[-1], expected), copy


@pytest.mark.full
def test_two_ranks_match_one_and_warm_up_what_they_load(tmp_path):
    # Ergo has no `tp_plan`.
    names = [name for name in ORDERS_OF_EXPERTS if name != "ergo"]
    folders = saved_if_installed(tmp_path, *names, "ernie4_5_moe", "starcoder2", "granite_swa")
    for folder in folders:
        with fake_group(2) as group:
            model = load(folder, group, device="meta", dtype=torch.bfloat16, quantize="fp8_channel")
        loaded = {module.spec for module in model.modules() if isinstance(module, Layer)}
        warmed = {each.spec for each in read_model(folder, tp=2, quantize="fp8_channel").layers}
        assert loaded <= warmed, folder.name
    check_against_one_rank(2, [(folder, {}) for folder in folders])


@pytest.mark.full
def test_continuous_batching_gives_the_tokens_of_generate():
    stock, prompts = family_model("ernie4_5_moe"), [[5, 9, 7], [11, 4, 8, 30, 6, 21]]
    config = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
    expected = [stock.generate(torch.tensor([each]), config)[0, -4:].tolist() for each in prompts]
    sizes = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16)
    results = gp.hf.convert(stock).generate_batch(prompts, config, sizes)
    assert [each.generated_tokens for each in results.values()] == expected


@pytest.mark.full
def test_every_family(tmp_path):
    results = {name: try_family(name, tmp_path / name) for name in causal_families()}
    assert not {name: each for name, each in results.items() if each.outcome in ("wrong", "fails")}
    assert {name for name, each in results.items() if each.not_warmed} <= NOT_ALL_WARMED
    counts = count(results.values())
    # A family that could not be built counts against these.
    assert counts["all", "matches"] >= 0.9 * counts["all", "families"]
    assert counts["MoE", "matches"] >= 0.9 * counts["MoE", "families"]
    assert counts["MoE", "with experts on MoE"] >= 0.85 * counts["MoE", "families"]
