"""Tiny random models with latent attention."""

import pytest
import torch

from tests.hf.support import SIZES, tiny, transformers
from tests.support import SHARED

CHECKPOINT = SHARED / "more" / "checkpoints" / "hf_fp8_block_deepseekv3"
# No two sizes are equal, so that none can be taken for another unnoticed.
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.7,
    "original_max_position_embeddings": 8,
}


def tiny_latent(family="deepseek_v3", **changes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    sizes = LATENT | {"max_position_embeddings": 64, "rope_parameters": dict(YARN)}
    if family not in ("youtu", "minicpm3"):
        sizes |= EXPERTS
    if family != "mistral4":
        return tiny(family, **sizes | changes)
    # `AutoModelForCausalLM` does not know it.
    sizes["rope_parameters"]["llama_4_scaling_beta"] = 0.5
    model = transformers.Mistral4ForCausalLM(transformers.Mistral4Config(**SIZES | sizes | changes))
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter.add_(torch.randn_like(parameter) * 0.15)
    return model
