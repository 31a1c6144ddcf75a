"""Tiny multimodal models, and prompts with images for them."""

import copy

import torch

from tests.hf.support import SIZES, cache_of, transformers

IMAGE, VIDEO, START = 90, 91, 92
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_SIGLIP = {**_TOWER, "image_size": 12, "patch_size": 4}
_QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
_QWEN_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
_MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [4, 2, 2]}
}
_QWEN3_TOWER = {**_QWEN_TOWER, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 64}
_DEEPSTACK = {**_QWEN3_TOWER, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
_GEMMA4 = {
    **_WINDOWS,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
    "final_logit_softcapping": 5.0,
}
_GEMMA4_SHARED = {
    **_GEMMA4,
    "num_hidden_layers": 4,
    "layer_types": _WINDOWS["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 96,
}
_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
_GEMMA4_TOWER = {
    **_TOWER,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "patch_size": 2,
    "pooling_kernel_size": 2,
    "position_embedding_size": 8,
}
_GEMMA4_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": START}
_HYBRID = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {**_MROPE["rope_parameters"], "partial_rotary_factor": 0.5},
}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

# For each case: its model type, and the changes to its text, vision and outer configs.
CASES = {
    "gemma3": (
        "gemma3",
        {"head_dim": 16, **_WINDOWS},
        _SIGLIP,
        {"mm_tokens_per_image": 9, "image_token_index": IMAGE},
    ),
    "gemma4": ("gemma4", _GEMMA4, _GEMMA4_TOWER, _GEMMA4_IDS),
    "gemma4-shared": ("gemma4", _GEMMA4_SHARED, _GEMMA4_TOWER, _GEMMA4_IDS),
    "gemma4-moe": (
        "gemma4",
        {**_GEMMA4, **_GEMMA4_EXPERTS, "use_bidirectional_attention": None},
        _GEMMA4_TOWER,
        _GEMMA4_IDS,
    ),
    "qwen2_vl": (
        "qwen2_vl",
        _MROPE,
        {**_QWEN_TOWER, "embed_dim": 16, "hidden_size": 64},
        _QWEN_IDS,
    ),
    "qwen2_5_vl": ("qwen2_5_vl", _MROPE, {**_QWEN3_TOWER, "window_size": 8}, _QWEN_IDS),
    "qwen3_vl": ("qwen3_vl", {"head_dim": 16, **_MROPE}, _DEEPSTACK, _QWEN_IDS),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        {"head_dim": 16, **_MROPE, **_QWEN_EXPERTS},
        _DEEPSTACK,
        _QWEN_IDS,
    ),
    "qwen3_5": ("qwen3_5", _HYBRID, {**_QWEN3_TOWER, "num_position_embeddings": 16}, _QWEN_IDS),
    "llava": (
        "llava",
        {"model_type": "llama"},
        {**_SIGLIP, "model_type": "clip_vision_model"},
        {"image_token_index": IMAGE, "vision_feature_layer": -1},
    ),
    "mistral3": (
        "mistral3",
        {"model_type": "mistral", "head_dim": 16},
        {**_SIGLIP, "model_type": "pixtral", "head_dim": 8},
        {"image_token_index": IMAGE, "spatial_merge_size": 1},
    ),
}
# The cases whose blocks the fused kernels do not cover.
UNFUSED = ("gemma4-shared", "gemma4-moe", "qwen3_5")
# The families whose fused blocks are tested only here.
FUSED_FAMILIES = ("gemma4", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")


def stock_model(case, **text_changes):
    """Every parameter is random, and so is Gemma 4's factor on the residual stream."""
    model_type, text, vision, outer = copy.deepcopy(CASES[case])
    config = transformers.AutoConfig.for_model(
        model_type, text_config=SIZES | text | text_changes, vision_config=vision, **outer
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter.add_(torch.randn_like(parameter) * 0.15)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 0.9)
    return model


def prompt(case, rows=("ttIttIt", "tItt")):
    """Return the inputs for left-padded rows of text tokens (t) and images (I) of 9 tokens each."""
    model_type = CASES[case][0]
    lengths = [len(row) + 8 * row.count("I") for row in rows]
    ids = torch.zeros(len(rows), max(lengths), dtype=torch.long)
    for index, row in enumerate(rows):
        pieces = [torch.full((9,), IMAGE) if c == "I" else torch.randint(2, 80, (1,)) for c in row]
        ids[index, -lengths[index] :] = torch.cat(pieces)
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    types, count = (ids == IMAGE).long(), "".join(rows).count("I")

    if model_type.startswith("qwen"):
        # Older releases of transformers count images by the token before each.
        ids[:, :-1][types.diff() == 1] = START
        inputs["pixel_values"] = torch.randn(count * 36, 12)
        inputs["image_grid_thw"] = torch.tensor([[1, 6, 6]] * count)
        inputs["mm_token_type_ids"] = types
    elif model_type == "gemma4":
        grid = torch.cartesian_prod(torch.arange(6), torch.arange(6))
        inputs["pixel_values"] = torch.rand(count, 36, 12)
        inputs["image_position_ids"] = grid.repeat(count, 1, 1)
        inputs["mm_token_type_ids"] = types
    else:
        inputs["pixel_values"] = torch.randn(count, 3, 12, 12)
    if model_type == "gemma3":
        inputs["token_type_ids"] = types
    if model_type == "mistral3":
        inputs["image_sizes"] = torch.tensor([[12, 12]] * count)
    return inputs


def on_device_of(model, inputs):
    dtype = model.get_input_embeddings().weight.dtype
    return {
        name: value.to(model.device, dtype if value.is_floating_point() else None)
        for name, value in inputs.items()
    }


def generated_logits(model, inputs, steps=8, **options):
    """Return `[steps, rows, vocabulary]`. Every model is made to choose the same tokens."""
    output = model.generate(
        **on_device_of(model, inputs),
        **options,
        max_new_tokens=steps,
        output_logits=True,
        return_dict_in_generate=True,
        sequence_bias=[[[5], 1e4]],
    )
    return torch.stack(output.logits).float().cpu()


def prompt_logits(model, inputs):
    """Return the logits of the prompt's tokens, without those of its padding."""
    logits = model(**on_device_of(model, inputs)).logits
    return logits.float().cpu()[inputs["attention_mask"].bool()]


def cache_argument(output):
    return {"cache" if "cache" in output else "past_key_values": cache_of(output)}
