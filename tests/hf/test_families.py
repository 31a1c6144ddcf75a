"""Block-FP8 checkpoints of transformers' causal families give stock's logits."""

import pytest

from tests.hf.family_sweep import causal_families, count, try_family
from tests.hf.support import transformers

pytestmark = pytest.mark.filterwarnings("ignore::glowplug.errors.UnsupportedWarning")

# Their checkpoints give a loaded model layers that no config shows: an indexer's projections, which
# are listed as unsupported, or matrices that transformers rearranges, and so are dequantized.
NOT_ALL_WARMED = {"deepseek_v32", "deepseek_v4", "ergo", "hrm_text", "lara_mini"}
NOT_ALL_WARMED |= {"inkling2_text", "inkling2_loop_text"}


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
    result = try_family(model_type, tmp_path)
    assert result.outcome == "matches", result.detail
    assert (result.on_moe, result.is_paged) == (on_moe, is_paged), result.detail
    assert model_type in NOT_ALL_WARMED or not result.not_warmed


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
