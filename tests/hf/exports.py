"""Tiny random models of any type, and checkpoints of them as exporters write them."""

import dataclasses
import json
import re

import torch
from safetensors.torch import load_file, save_file

from tests.hf.support import transformers

# A config gets each of these that it has a field for.
_SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "embed_dim", "out_hidden_size"), 64),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "ffn_hidden_size", "d_ff"), 96),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "intermediate_size_mlp"), 96),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers", "n_layers", "depth"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "num_heads", "n_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk"), 2),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank"), 32),
    **dict.fromkeys(("head_dim", "d_kv", "v_head_dim", "qk_rope_head_dim", "qk_nope_head_dim"), 16),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1),
    "num_key_value_heads": 4,
    "rotary_dim": 8,
    "vocab_size": 128,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
_MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
}
_PER_LAYER_INPUTS = {"vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 16}
# What some types need besides.
_SIZES_OF_TYPE = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "kimi_linear"), _HYBRID),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), _MROPE),
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": _PER_LAYER_INPUTS | {"num_kv_shared_layers": 0},
    "gemma4_text": _PER_LAYER_INPUTS | {"global_head_dim": 16},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2, "use_mamba_kernels": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 8},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "zamba2": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
}
_MAX_PARAMETERS = 20_000_000


def small_values(config):
    names = {field.name for field in dataclasses.fields(config)}
    values = {name: size for name, size in _SIZES.items() if name in names}
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            values[name] = small_values(inner) | {"model_type": inner.model_type}
    return values | _SIZES_OF_TYPE.get(config.model_type, {})


def small_model(model_type, auto="AutoModelForCausalLM", **changes):
    """Every parameter is random, so that none can go missing unnoticed."""
    values = small_values(transformers.AutoConfig.for_model(model_type)) | changes
    config = transformers.AutoConfig.for_model(model_type, **values)
    with torch.device("meta"):
        size = getattr(transformers, auto).from_config(config).num_parameters()
    assert size < _MAX_PARAMETERS, f"{model_type} has sizes that are not known here"
    model = getattr(transformers, auto).from_config(config, dtype=torch.float32)
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter.add_(torch.randn_like(parameter) * 0.05)
    return model


def exported(model, folder):
    """Return the tensors and the config that stock transformers saves."""
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def write(folder, tensors, config):
    folder.mkdir(parents=True, exist_ok=True)
    own_copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(own_copies, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def to_fp8(weight):
    """Return values and scales, one for each row."""
    scale = weight.float().abs().amax(-1, keepdim=True) / 448
    return (weight / scale).to(torch.float8_e4m3fn), scale


def write_fp8(folder, tensors, config, pattern):
    """Write the matching matrices in FP8. Return that folder, and a dense one of its values."""
    packed, dense, modules = dict(tensors), dict(tensors), []
    for name, weight in tensors.items():
        if name.endswith(".weight") and weight.ndim == 2 and re.search(pattern, name):
            packed[name], packed[f"{name}_scale"] = values, scale = to_fp8(weight)
            dense[name] = values.float() * scale
            modules.append(name.removesuffix(".weight"))
    assert modules
    eight_bits = {"num_bits": 8, "type": "float"}
    group = {
        "targets": modules,
        "weights": eight_bits | {"strategy": "channel"},
        "input_activations": eight_bits | {"strategy": "token", "dynamic": True},
    }
    section = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    return (
        write(folder / "packed", packed, config | {"quantization_config": section}),
        write(folder / "decoded", dense, config),
    )


def stock_load(folder, auto="AutoModelForCausalLM", **options):
    options = {"dtype": torch.float32, "output_loading_info": True} | options
    model, info = getattr(transformers, auto).from_pretrained(folder, **options)
    assert not info["missing_keys"]
    return model.requires_grad_(False)
