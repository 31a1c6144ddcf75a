"""Configs are held to the modules that transformers builds from them."""

import json
from collections import Counter
from copy import deepcopy

import pytest
import torch

from glowplug.models import read_model
from glowplug.models.families import FAMILIES
from tests.support import SHARED, needs_shared

transformers = pytest.importorskip("transformers", reason="needs the dev extra")

TOKENS = 12
DENSE = {
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 7,
    "vocab_size": 50,
    "pad_token_id": 0,
}
LOCAL = {"num_local_experts": 5, "num_experts_per_tok": 2}
SPARSE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
SHARED_EXPERT = SPARSE | {"shared_expert_intermediate_size": 56}
ROUTED = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
ROUTED |= {"n_group": 1, "topk_group": 1}
LATENT = ROUTED | {"kv_lora_rank": 40, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
LATENT |= {"v_head_dim": 12, "num_key_value_heads": 4}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.7}
YARN |= {"original_max_position_embeddings": 16}
COMPRESSED = {"q_lora_rank": 24, "head_dim": 64, "o_groups": 2, "o_lora_rank": 20}
COMPRESSED |= {"intermediate_size": 48}
DELTA = {"linear_num_key_heads": 2, "linear_key_head_dim": 8}
DELTA |= {"linear_num_value_heads": 6, "linear_value_head_dim": 10}
MAMBA = ROUTED | {"hybrid_override_pattern": "M-*EME*", "moe_shared_expert_intermediate_size": 56}
MAMBA |= {"mamba_num_heads": 6, "mamba_head_dim": 10, "n_groups": 2, "ssm_state_size": 8}
WINDOW = {"sliding_window": 5}
ENABLED = WINDOW | {"use_sliding_window": True, "max_window_layers": 3}
KINDS = {"layer_types": ["full_attention", "sliding_attention"] * 3 + ["full_attention"]}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 4, 4], "rope_theta": 1e4}}
PER_LAYER = {"vocab_size_per_layer_input": 50}
# The first case of each family leaves out all that has a default.
CASES = [
    ("llama", {}),
    ("llama", WINDOW | {"head_dim": 16, "num_key_value_heads": None}),
    ("llama4_text", {"num_local_experts": 5, "num_experts_per_tok": 1}),
    (
        "llama4_text",
        LOCAL
        | {"num_experts_per_tok": 1, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 72},
    ),
    ("mistral", {}),
    ("mistral", {"sliding_window": None}),
    ("ministral", WINDOW | KINDS | {"head_dim": 16}),
    ("ministral3", {}),
    ("mixtral", LOCAL),
    ("mixtral", LOCAL | WINDOW),
    ("qwen2", WINDOW),
    ("qwen2", ENABLED),
    ("qwen2_vl_text", MROPE | ENABLED),
    ("qwen2_5_vl_text", MROPE),
    ("qwen2_moe", SHARED_EXPERT),
    ("qwen2_moe", SHARED_EXPERT | ENABLED | {"decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    ("qwen3", {}),
    ("qwen3", ENABLED | KINDS),
    ("qwen3_vl_text", {}),
    ("qwen3_moe", SPARSE),
    ("qwen3_moe", SPARSE | ENABLED | {"mlp_only_layers": [0], "hidden_act": "gelu"}),
    ("qwen3_vl_moe_text", SPARSE),
    ("qwen3_next", SHARED_EXPERT | DELTA),
    ("qwen3_5_text", DELTA | {"full_attention_interval": 3}),
    ("qwen3_5_moe_text", SHARED_EXPERT | DELTA),
    ("gemma", {}),
    ("gemma2", {}),
    ("gemma2", WINDOW | {"query_pre_attn_scalar": 9, "attn_logit_softcapping": None}),
    ("gemma3_text", {}),
    ("gemma3_text", WINDOW | {"sliding_window_pattern": 2, "attn_logit_softcapping": 20.0}),
    ("gemma4_text", PER_LAYER),
    (
        "gemma4_text",
        PER_LAYER
        | KINDS
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "global_head_dim": 32}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 48},
    ),
    ("gpt_oss", LOCAL),
    ("deepseek_v2", LATENT),
    ("deepseek_v2", LATENT | {"q_lora_rank": None, "first_k_dense_replace": 1}),
    ("deepseek_v3", LATENT),
    ("deepseek_v3", LATENT | {"rope_parameters": YARN}),
    ("deepseek_v32", LATENT),
    ("axk1", LATENT),
    ("mistral4", LATENT | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}),
    ("sarvam_mla", LATENT),
    ("minicpm3", LATENT),
    ("youtu", LATENT),
    ("deepseek_v4", ROUTED | COMPRESSED),
    ("granite", {"attention_multiplier": 0.02}),
    ("granitemoe", LOCAL),
    ("granitemoeshared", LOCAL | {"shared_intermediate_size": 56}),
    ("phi3", {}),
    ("phi3", WINDOW),
    ("glm", {}),
    ("glm4", {}),
    ("glm4_moe", ROUTED),
    ("glm4_moe_lite", LATENT),
    ("minimax_m2", LOCAL),
    ("nemotron_h", MAMBA),
    ("nemotron_h", MAMBA | {"moe_latent_size": 32}),
    ("olmo2", {}),
    ("olmo3", {}),
    ("olmoe", {"num_experts": 5, "num_experts_per_tok": 2}),
    ("cohere", {}),
    ("cohere2", {}),
    ("smollm3", {}),
    ("smollm3", ENABLED),
    ("seed_oss", {}),
]
# Weights that belong to a part that is listed as unsupported, by a piece of their names.
LEFT_OUT = {"indexer": "indexer", "compressor": "compressor", "o_a_proj": "o_a_proj"}
LEFT_OUT |= {"hyper_connections": "hc"}
PUBLISHED = sorted(path.parent for path in (SHARED / "configs").glob("*/config.json"))


def their_config(values):
    values = deepcopy({key: value for key, value in values.items() if key != "quantization_config"})
    return transformers.AutoConfig.for_model(**values).get_text_config()


def build(config, **options):
    """The decoder without its head. Some text models have no entry among the automatic classes."""
    name = type(config).__name__.replace("Config", "Model")
    if not hasattr(transformers, name):
        return transformers.AutoModel.from_config(config, **options)
    return getattr(transformers, name)._from_config(config, **options)


def assert_same_weights(model, config):
    with torch.device("meta"):
        decoder = build(config)
    skipped = [
        "embed",
        "bias",
        *(LEFT_OUT[name] for name in model.unsupported.keys() & LEFT_OUT),
    ]
    width = getattr(config, "moe_latent_size", None) or config.hidden_size
    gemms, experts = Counter({(config.vocab_size, config.hidden_size): 1}), Counter()
    for name, weight in decoder.named_parameters():
        if weight.ndim == 2 and not any(part in name for part in skipped):
            gemms[tuple(weight.shape)] += 1
        elif name.endswith("experts.down_proj") and "experts" not in model.unsupported:
            experts[len(weight), weight[0].numel() // width] += 1
    ours = {"gemm": Counter(), "moe": Counter()}
    for group in model.layers:
        spec = group.spec
        if spec.op == "gemm":
            ours["gemm"][spec.n, spec.k] += group.count
        elif spec.op == "moe":
            ours["moe"][spec.num_experts, spec.intermediate_size] += group.count
            top_k = getattr(config, "top_k_experts", None) or config.num_experts_per_tok
            assert (spec.hidden_size, spec.top_k) == (width, top_k)
    assert ours == {"gemm": gemms, "moe": experts}
    return decoder


def assert_same_latents_and_states(model, decoder):
    """Return the number of such layers."""
    ours, theirs = Counter(), Counter()
    for group in model.layers:
        if (s := group.spec).op == "latent_attention":
            ours[s.num_heads, s.latent_dim, s.rope_dim, round(s.scale, 9)] += group.count
        elif s.op == "delta_net":
            ours[s.num_key_heads, s.num_value_heads, s.key_dim, s.value_dim] += group.count
    for m in decoder.modules():
        if hasattr(m, "kv_b_proj"):
            theirs[m.num_heads, m.kv_lora_rank, m.qk_rope_head_dim, round(m.scaling, 9)] += 1
        elif hasattr(m, "num_v_heads"):
            theirs[m.num_k_heads, m.num_v_heads, m.head_k_dim, m.head_v_dim] += 1
    assert ours == theirs
    return ours.total()


def our_attention(model):
    found = Counter()
    for group in model.layers:
        if (s := group.spec).op == "attention":
            sizes = s.num_heads, s.num_kv_heads, s.head_dim
            found[*sizes, round(s.softmax_scale, 9), s.window, s.softcap, s.sinks] += group.count
    return found


def their_attention(config):
    """What a forward pass asks of its attention function."""
    calls = Counter()

    def record(module, q, k, v, mask=None, scaling=None, **options):
        mask = options.get("attention_mask", mask)
        visible = int((mask[0, 0, -1] == 0).sum())
        window = visible if visible < TOKENS else options.get("sliding_window")
        features = window, options.get("softcap"), options.get("s_aux") is not None
        # A block of Gemma 4's that reads an earlier one's cache uses that one's layer too.
        if not getattr(module, "is_kv_shared_layer", False):
            calls[q.shape[1], k.shape[1], q.shape[3], round(scaling, 9), *features] += 1
        return torch.zeros_like(q).transpose(1, 2), None

    transformers.AttentionInterface.register("record", record)
    masks = transformers.AttentionMaskInterface
    masks.register("record", masks()["eager"])
    decoder = build(config, attn_implementation="record", experts_implementation="eager")
    with torch.no_grad():
        decoder(torch.ones(1, TOKENS, dtype=torch.long), use_cache=False)
    return calls


def test_every_family_has_a_case():
    # Kimi K2 declares DeepSeek-V3's architecture, and has no class of its own.
    assert {kind.removesuffix("_text") for kind, _ in CASES} == FAMILIES.keys() - {"kimi_k2"}


@pytest.mark.parametrize(("kind", "changes"), CASES, ids=[kind for kind, _ in CASES])
def test_each_family(tmp_path, kind, changes):
    values = DENSE | changes | {"model_type": kind}
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    (tmp_path / "config.json").write_text(json.dumps(values))
    model, config = read_model(tmp_path), their_config(values)
    decoder = assert_same_weights(model, config)
    if "MLA" in model.unsupported.get("self_attn", ""):
        assert not our_attention(model)
    elif hasattr(config, "kv_lora_rank"):
        assert_same_latents_and_states(model, decoder)
    else:
        theirs = their_attention(config)
        chunked = getattr(config, "layer_types", None) or []
        if count := chunked.count("chunked_attention"):
            assert (
                f"chunked attention is not supported (in {count} " in model.unsupported["self_attn"]
            )
            theirs[next(iter(theirs))] -= count
        assert our_attention(model) == theirs
        assert_same_latents_and_states(model, decoder)
    # As transformers saves it, with its own names for the keys and every default spelled out.
    config.save_pretrained(tmp_path)
    assert read_model(tmp_path).layers == model.layers


@needs_shared
@pytest.mark.parametrize("folder", PUBLISHED, ids=lambda folder: folder.name)
def test_published_configs(tmp_path, folder):
    values = json.loads((folder / "config.json").read_text())
    config = their_config(values)
    values.pop("quantization_config", None)
    (tmp_path / "config.json").write_text(json.dumps(values))
    model = read_model(tmp_path)
    decoder = assert_same_weights(model, config)
    ours, theirs = Counter(), Counter()
    for (heads, kv_heads, dim, scale, window, *_), count in our_attention(model).items():
        ours[heads // kv_heads, dim, scale, window] += count
    for block in decoder.layers:
        if hasattr(a := getattr(block, "self_attn", None), "k_proj"):
            window = getattr(a, "sliding_window", None)
            theirs[a.num_key_value_groups, a.head_dim, round(a.scaling, 9), window] += 1
    assert ours == theirs
    others = (
        0 if "self_attn" in model.unsupported else assert_same_latents_and_states(model, decoder)
    )
    assert ("self_attn" in model.unsupported) == (theirs.total() + others < len(decoder.layers))
