"""Tiny random Gated DeltaNet hybrids."""

from tests.hf.support import tiny

HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
FAMILIES = {"qwen3_next": EXPERTS, "qwen3_5_text": {}, "qwen3_5_moe_text": EXPERTS}


def hybrid(family="qwen3_5_text", **changes):
    model = tiny(family, **HYBRID | FAMILIES[family] | changes)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # As initialized, a state forgets within a token, and would hardly matter.
            parameter.sub_(5)
    return model
