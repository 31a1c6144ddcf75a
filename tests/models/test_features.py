"""A block's features are held to what the modules that transformers builds are seen to do."""

import json
import sys

import pytest
import torch
import torch.nn.functional as F

from glowplug.models.config_files import read_folder
from glowplug.models.families import FAMILIES
from glowplug.ops.block import BlockFeatures
from tests.models.test_configs import DENSE, LOCAL, SPARSE, build, their_config

SMALL = DENSE | {"num_hidden_layers": 2}
OTHER_VALUES = {"rms_norm_eps": 3e-4, "hidden_act": "gelu", "hidden_activation": "silu"}
QUARTER = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
# The first case of each family leaves out all that has a default.
CASES = [
    ("llama", {}),
    ("llama", OTHER_VALUES | {"residual_multiplier": 0.5}),
    ("mistral", {}),
    ("ministral", {"head_dim": 16}),
    ("mixtral", LOCAL),
    ("qwen2", {}),
    ("qwen3", {}),
    ("qwen3_moe", SPARSE),
    ("qwen3_moe", SPARSE | OTHER_VALUES | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    ("gemma", {}),
    ("gemma", {"hidden_act": "silu", "hidden_activation": "gelu"}),
    ("gemma2", {}),
    ("gemma2", OTHER_VALUES),
    ("gemma3_text", {}),
    ("gpt_oss", LOCAL),
    ("granite", {}),
    ("granite", {"residual_multiplier": 0.22}),
    ("granitemoe", LOCAL | {"residual_multiplier": 0.22}),
    ("phi3", {}),
    ("phi3", {"partial_rotary_factor": 0.75}),
    ("phi3", {"partial_rotary_factor": 0.75, "rope_parameters": QUARTER}),
    ("glm", {}),
    ("glm", {"partial_rotary_factor": 1.0}),
    ("glm4", {}),
    ("smollm3", {"no_rope_layer_interval": 2}),
    ("smollm3", {"no_rope_layers": [0, 1]}),
]


def read_features(folder):
    shapes, _ = read_folder("model", folder)
    # The last entry is the head's.
    return shapes.features[:-1]


def the_one_that_equals(result, candidates):
    (name,) = [name for name, value in candidates.items() if torch.equal(result, value)]
    return name


def seen_norm(norm):
    x = torch.randn(8, len(norm.weight)).bfloat16()
    weight = norm.bfloat16().weight.normal_()
    eps = getattr(norm, "eps", None) or norm.variance_epsilon
    rows = x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    kinds = {
        "rms": rows.bfloat16() * weight,
        "rms_float32": (rows * weight).bfloat16(),
        "rms_plus_one": (rows * (1 + weight.float())).bfloat16(),
    }
    return the_one_that_equals(norm(x), kinds), eps


def seen_rope(decoder, block):
    """Rotate a head that holds only its first value by a right angle, and see where that goes."""
    if not getattr(block.self_attn, "use_rope", True):
        return {"rope": "none"}
    frequencies = next(value for name, value in decoder.rotary_emb.named_buffers() if "inv" in name)
    pairs, head_dim = len(frequencies), block.self_attn.head_dim
    head = torch.eye(head_dim)[:1].view(1, 1, 1, head_dim)
    # gpt-oss has an angle for each pair, and the others repeat them.
    sin = torch.ones(1, 1, pairs if decoder.config.model_type == "gpt_oss" else 2 * pairs)
    rotated, _ = sys.modules[type(block).__module__].apply_rotary_pos_emb(head, head, 0 * sin, sin)
    return {
        "rope": {1: "interleaved", pairs: "half"}[int(rotated.argmax())],
        "rotary_dim": None if 2 * pairs == head_dim else 2 * pairs,
    }


def seen_feed_forward(block):
    modules = {name.rpartition(".")[2]: module for name, module in block.named_modules()}
    seen = {}
    if activation := modules.get("act_fn") or modules.get("activation_fn"):
        x = torch.linspace(-4, 4, 50)
        act_fns = {"silu": F.silu(x), "gelu": F.gelu(x), "gelu_tanh": F.gelu(x, approximate="tanh")}
        seen["act_fn"] = the_one_that_equals(activation(x), act_fns)
    if "experts" in modules:
        sums = []
        modules["experts"].register_forward_pre_hook(lambda _, args: sums.append(args[2].sum()))
        (modules.get("mlp") or block.block_sparse_moe)(torch.randn(1, 1, DENSE["hidden_size"]))
        seen["renormalize"] = abs(sums[0].item() - 1) < 1e-3
    return seen


def seen_features(decoder, block):
    norms = {name: module for name, module in block.named_modules() if name.endswith("norm")}
    ((kind, eps),) = {seen_norm(norm) for norm in norms.values()}
    return BlockFeatures(
        norm=kind,
        norm_eps=eps,
        post_norms={2: False, 4: True}[sum(name.endswith("layernorm") for name in norms)],
        qk_norm="self_attn.q_norm" in norms,
        residual_scale=getattr(block, "residual_multiplier", 1.0),
        **seen_rope(decoder, block),
        **seen_feed_forward(block),
    )


def test_every_family_with_features_has_a_case():
    with_features = {name for name, family in FAMILIES.items() if family.features is not None}
    # `tests/hf/media/` holds the features of these against transformers' logits.
    multimodal = {"gemma4", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"}
    assert {kind.removesuffix("_text") for kind, _ in CASES} | multimodal == with_features


@pytest.mark.parametrize(("kind", "changes"), CASES, ids=[kind for kind, _ in CASES])
@torch.no_grad()
def test_features_are_what_transformers_does(tmp_path, kind, changes):
    values = SMALL | changes | {"model_type": kind}
    (tmp_path / "config.json").write_text(json.dumps(values))
    config = their_config(values)
    decoder = build(config, experts_implementation="eager")
    theirs = [seen_features(decoder, block) for block in decoder.layers]
    assert read_features(tmp_path) == theirs
    # As transformers saves it, with its own names for the keys and every default spelled out.
    config.save_pretrained(tmp_path)
    assert read_features(tmp_path) == theirs
