"""A tiny model of each family that can be fused, with settings that are not the defaults."""

import copy

import torch

import glowplug as gp
from tests.hf.support import cache_of, padded, tiny

_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2}
# The prompts end just before `original_max_position_embeddings`, and decoding goes past it.
_LONGROPE = {
    "max_position_embeddings": 64,
    "original_max_position_embeddings": 10,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [2.0, 3.0, 4.0, 5.0, 6.0, 7.0],
    },
}
# For each case, a model type and the changes to its config.
CASES = {
    "llama": ("llama", {"mlp_bias": True}),
    "llama-gelu": ("llama", {"hidden_act": "gelu", "rms_norm_eps": 0.02}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "ministral": ("ministral", {"head_dim": 16, **_WINDOWS}),
    "mixtral": ("mixtral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "qwen3_moe-renormalized": ("qwen3_moe", {"norm_topk_prob": True}),
    "smollm3": ("smollm3", {"no_rope_layers": [0, 1]}),
    "gemma": ("gemma", {"head_dim": 16}),
    "gemma2": ("gemma2", {}),
    "gemma3": ("gemma3_text", {"head_dim": 32, "query_pre_attn_scalar": 24, **_WINDOWS}),
    "phi3": ("phi3", _LONGROPE),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE),
    "gpt_oss": ("gpt_oss", {}),
    "glm": ("glm", {"head_dim": 16}),
    "glm4": ("glm4", {"head_dim": 32}),
}
BLOCKS = ["model.layers.0", "model.layers.1"]


def stock_model(case, **changes):
    model_type, case_changes = CASES[case]
    return tiny(model_type, **copy.deepcopy(case_changes) | changes)


def fused_and_unfused(stock, **options):
    """Return two conversions of `stock`, which stays as it is."""
    return tuple(
        gp.hf.convert(copy.deepcopy(stock), fuse=fuse, **options) for fuse in (True, False)
    )


def prefill_and_decode(model, lengths=(9, 3), steps=2):
    """Return the logits `[tokens, vocabulary]` of padded prompts and of decode steps after them."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        ids, mask = padded(*lengths).values()
        later_ids = torch.randint(2, 96, (steps, len(lengths), 1))
    ids, mask = ids.to(model.device), mask.to(model.device)
    output = model(input_ids=ids, attention_mask=mask, use_cache=True)
    logits = [output.logits[mask.bool()]]
    for ids in later_ids.to(model.device):
        mask = torch.cat([mask, torch.ones_like(ids)], 1)
        name = "cache" if "cache" in output else "past_key_values"
        output = model(input_ids=ids, attention_mask=mask, **{name: cache_of(output)})
        logits.append(output.logits[:, 0])
    return torch.cat(logits).float().cpu()
