"""Tiny random models of each family."""

import pytest
import torch

from tests.support import SHARED

transformers = pytest.importorskip("transformers")

CHECKPOINTS = sorted(SHARED.glob("checkpoints/*"))
SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {"attention_bias": True, "tie_word_embeddings": True},
    "qwen3": {
        "head_dim": 32,
        "use_sliding_window": True,
        "sliding_window": 6,
        "max_window_layers": 1,
    },
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mixtral": {**_EXPERTS, "sliding_window": 5},
    "granitemoe": {**_EXPERTS, "attention_multiplier": 0.1, "logits_scaling": 3.0},
    "gemma2": {"head_dim": 16, "sliding_window": 4, "attn_logit_softcapping": 0.5},
    "gpt_oss": {**_EXPERTS, "head_dim": 16, "sliding_window": 7, "swiglu_limit": 1.0},
}


def tiny(family, **changes):
    """Every parameter is random, so that none can go missing unnoticed."""
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter.add_(torch.randn_like(parameter) * 0.15)
    return model


def padded(*lengths):
    ids = torch.randint(2, 96, (len(lengths), max(lengths)))
    mask = (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def error(actual, expected):
    return float((actual.float().cpu() - expected).norm() / expected.norm())


def cache_of(output):
    return next(output[name] for name in ("cache", "past_key_values") if name in output)
