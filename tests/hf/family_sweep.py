"""Try each of transformers' causal families as a tiny block-FP8 checkpoint.

`python -m tests.hf.family_sweep [MODEL_TYPE ...]` prints a line for each family, and the counts.
"""

import re
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F

import glowplug as gp
from glowplug.layers.base import Layer
from glowplug.models import read_model
from tests.hf.exports import exported, small_model, small_values, stock_load, write
from tests.hf.support import error, transformers

BLOCK = 128
TOLERANCE = 1e-4
PROMPT, STEPS, PADDING = 9, 3, 3
FP8_CONFIG = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
# Exporters quantize the projections of the blocks, and leave these.
_NOT_QUANTIZED = re.compile(
    r"embed|conv|norm|rg_lru|x_proj_weight|dt_proj_weight|vision|audio|\.(gate|router(\..+)?|\w+_gate)\.weight$"
)

# These have a window that the prompt outgrows.
_WINDOWS = ("sliding_window", "sliding_window_size", "attention_chunk_size")
_LINEAR_ATTENTION = {
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"), 2),
}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INKLING = {"num_hidden_layers": 2, "vocab_size": 128, "unpadded_vocab_size": 128}
_INKLING |= {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16}
# What some types need beyond `small_values`, to be valid or to be small.
_VALUES_OF_TYPE = {
    **dict.fromkeys(("qwen4_text", "qwen4_exp_text", "qwen4_moe_text"), _INDEXER),
    **dict.fromkeys(("inkling2_text", "inkling2_loop_text"), _INKLING),
    "bailing_hybrid": {"num_experts_per_token": 2, "num_expert_group": 1},
    "beam": {"num_dense_layers": 1},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 3, 3]}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96, "moe_top_k": 2},
    },
    "dory": {
        "num_hidden_layers": 6,
        "layer_types": [
            "sliding_attention",
            "mlp",
            "full_attention",
            "mlp",
            "full_attention",
            "mlp",
        ],
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2),
    },
    "dots3_note_vision_encoder": {
        "mlp_layer_types": ["dense"] * 2,
        "adapter_in_dim": 64,
        "adapter_out_dim": 64,
    },
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_output_size": 64},
    "dots3_note_text": {
        **dict.fromkeys(("swa_q_lora_rank", "swa_kv_lora_rank", "swa_head_dim"), 32),
        **dict.fromkeys(("swa_qk_nope_head_dim", "swa_qk_rope_head_dim", "swa_v_head_dim"), 16),
        **dict.fromkeys(("swa_num_attention_heads", "swa_num_key_value_heads"), 4),
    },
    "ergo": {"first_dense_intermediate_size": 96, "shared_intermediate_size": 96},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "kolibri1_1": {"index_num_heads": 2, "mlp_only_layers": [0], "mlp_only_intermediate_size": 96},
    "longcat_flash": {"expert_ffn_hidden_size": 32, "zero_expert_num": 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xlm": {"emb_dim": 64, "causal": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2, "num_heads": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


@dataclass
class Result:
    """`outcome` is "matches", "wrong", "fails" (Glowplug raises) or "not built" (stock raises)."""

    outcome: str
    detail: str = ""
    is_moe: bool = False
    on_moe: bool = False
    is_paged: bool = False
    not_warmed: tuple = ()


def causal_families():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _sweep_values(config):
    """Small sizes, with a block of each of the family's kinds, grouped heads and a short window."""
    values = small_values(config)
    own = vars(config)
    for key in "layer_types", "mlp_layer_types":
        kinds = list(dict.fromkeys(own.get(key) or ()))
        if len(kinds) == 2 and key not in values and values.get("num_hidden_layers") == 2:
            values[key] = kinds
    values |= {key: 5 for key in _WINDOWS if own.get(key)}
    values |= {key: size for key, size in _LINEAR_ATTENTION.items() if key in own}
    if "num_key_value_heads" in values and "kv_lora_rank" not in own:
        values["num_key_value_heads"] = 2
    if "is_decoder" in own:
        values["is_decoder"] = True
    for part in config.sub_configs.keys() & values.keys():
        values[part] |= _sweep_values(getattr(config, part))
    return values | _VALUES_OF_TYPE.get(config.model_type, {})


def family_model(model_type, **changes):
    config = transformers.AutoConfig.for_model(model_type)
    model = small_model(model_type, **_sweep_values(config) | changes)
    if model_type == "youtu":
        # Stock zeroes the padding token's row after it has loaded it, whatever the checkpoint has.
        model.get_input_embeddings().weight[model.config.pad_token_id] = 0
    return model


def to_block_fp8(weight):
    """Return the values, the scales, and the dense weight that they stand for."""
    n, k = weight.shape[-2:]
    padded = F.pad(weight.float().abs(), (0, -k % BLOCK, 0, -n % BLOCK))
    blocks = padded.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
    scales = blocks.amax((-3, -1)) / 448
    spread = scales.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)[..., :n, :k]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread


def write_checkpoints(model, folder):
    """Return a block-FP8 checkpoint under the published names, and a dense one of its values."""
    tensors, config = exported(model, folder / "original")
    packed, dense, skipped = dict(tensors), dict(tensors), []
    for name, weight in tensors.items():
        is_stack = weight.ndim == 3 and min(weight.shape[1:]) >= 16
        is_matrix = weight.ndim == 2 and name.endswith(".weight")
        if not (is_stack or is_matrix):
            continue
        if re.search(r"\.[0-9]+\.", name) and not _NOT_QUANTIZED.search(name):
            ending = "_scale_inv"
            packed[name], packed[name + ending], dense[name] = to_block_fp8(weight)
        else:
            skipped.append(name.removesuffix(".weight"))
    quantization = FP8_CONFIG | {"modules_to_not_convert": skipped}
    return (
        write(folder / "packed", packed, config | {"quantization_config": quantization}),
        write(folder / "decoded", dense, config),
    )


@torch.no_grad()
def logits_of(model):
    """Those of a prefill, and those of `generate` on a padded batch that is fed fixed tokens."""
    ids = torch.randint(3, 100, (2, PROMPT + STEPS), generator=torch.Generator().manual_seed(0))
    prompt = ids[:, :PROMPT]
    mask = torch.ones_like(prompt)
    mask[1, :PADDING] = 0
    generated = model.generate(
        input_ids=prompt,
        attention_mask=mask,
        max_new_tokens=STEPS,
        do_sample=False,
        num_beams=1,
        eos_token_id=None,
        forced_eos_token_id=None,
        prefix_allowed_tokens_fn=lambda row, so_far: [int(ids[row, len(so_far)])],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return [model(input_ids=prompt).logits, *generated.logits]


def has_experts(model):
    return any(re.search(r"experts|\.moe\.", name) for name, _ in model.named_parameters())


def try_family(model_type, folder, **changes):
    torch.manual_seed(0)
    try:
        packed, decoded = write_checkpoints(family_model(model_type, **changes), folder)
        stock = stock_load(decoded, attn_implementation="eager")
        expected = logits_of(stock)
        assert all(each.isfinite().all() for each in expected), "its logits are not finite"
    except Exception as failure:
        return Result("not built", repr(failure), is_moe=_config_has_experts(model_type))
    result = Result("fails", is_moe=has_experts(stock))
    try:
        model = gp.hf.load(packed, device="cpu", dtype=torch.float32, activations="a16")
        errors = [error(*pair) for pair in zip(logits_of(model), expected, strict=True)]
    except Exception as failure:
        result.detail = repr(failure)
        return result
    result.outcome = "matches" if all(each < TOLERANCE for each in errors) else "wrong"
    unsupported = model.glowplug_report.unsupported
    result.detail = "; ".join(dict.fromkeys(unsupported.values()))
    has_moe = any(isinstance(module, gp.MoE) for module in model.modules())
    result.on_moe = has_moe and not any(path.endswith(".experts") for path in unsupported)
    result.is_paged = any(hasattr(module, "paged") for module in model.modules())
    result.not_warmed = _specs_not_in_config(packed)
    return result


def _specs_not_in_config(folder):
    """Return the specs of a loaded model that warming up from its config would miss."""
    model = gp.hf.load(folder, device="cpu")
    loaded = {module.spec for module in model.modules() if isinstance(module, Layer)}
    # A config does not say that gate and up share their blocks of scales, as narrow stacks do.
    loaded = {replace(s, row_scales=False) if isinstance(s, gp.MoeSpec) else s for s in loaded}
    return tuple(loaded - {group.spec for group in read_model(folder).layers})


def _config_has_experts(model_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    classes = [config_class, *config_class.sub_configs.values()]
    names = [name for each in classes for name in getattr(each, "__dataclass_fields__", ())]
    return any("experts" in name for name in names)


def count(results):
    counts = Counter()
    for result in results:
        for group in ["all", "MoE"] if result.is_moe else ["all"]:
            counts[group, "families"] += 1
            counts[group, result.outcome] += 1
            counts[group, "with experts on MoE"] += result.on_moe
            counts[group, "with paged attention"] += result.is_paged
    return counts


def main(model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = []
    for model_type in model_types or causal_families():
        with tempfile.TemporaryDirectory() as folder:
            result = try_family(model_type, Path(folder))
        results.append(result)
        flags = [name for name in ("is_moe", "on_moe", "is_paged") if getattr(result, name)]
        late = [f"not warmed: {spec}" for spec in result.not_warmed]
        print(model_type, result.outcome, *flags, *late, f"{result.detail:.300}", flush=True)
    for (group, what), number in sorted(count(results).items()):
        print(f"{group}: {number} {what}")


if __name__ == "__main__":
    main(sys.argv[1:])
