"""Block-FP8 checkpoints of transformers' causal families give stock's logits."""

import pytest
import torch

import glowplug as gp
from glowplug.layers.base import Layer
from glowplug.models import read_model
from tests.hf.family_sweep import causal_families, count, family_model, logits_of, try_family
from tests.hf.parallel.support import load
from tests.hf.parallel.test_loading import check_against_one_rank
from tests.hf.support import error, transformers
from tests.parallel.support import fake_group

pytestmark = pytest.mark.filterwarnings("ignore::glowplug.errors.UnsupportedWarning")

# Their checkpoints give a loaded model layers that no config shows: an indexer's projections, which
# are listed as unsupported, or matrices that transformers rearranges, and so are dequantized.
NOT_ALL_WARMED = {"deepseek_v32", "deepseek_v4", "ergo", "hrm_text", "lara_mini"}
NOT_ALL_WARMED |= {"inkling2_text", "inkling2_loop_text"}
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
    if model_type in ("aria_text", "moshi") and transformers.__version__.startswith("5.17."):
        pytest.skip("there Aria's experts have no interface, and Moshi's eager attention no mask")
    result = try_family(model_type, tmp_path)
    assert result.outcome == "matches", result.detail
    assert (result.on_moe, result.is_paged) == (on_moe, is_paged), result.detail
    assert model_type in NOT_ALL_WARMED or not result.not_warmed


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
