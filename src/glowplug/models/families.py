"""The model families whose structure is known, by `model_type`.

To add one, add an entry to `FAMILIES` and a case to `tests/models/test_configs.py`, which compares
each family with the modules that transformers builds for it. Give it `features` only if
`decoder/unfused.py` computes exactly what transformers' block does.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from glowplug.models import attention, feed_forward, layer_types, nemotron
from glowplug.models.block import Block
from glowplug.models.config_values import ConfigValues
from glowplug.models.features import FeatureRule, Gemma4FeatureRule
from glowplug.ops.block import BlockFeatures


@dataclass(frozen=True, kw_only=True)
class Family:
    """How the blocks of a family are built. The defaults describe Llama's.

    Attributes:
        layer_type: Tells a block's type of attention.
        add_attention: Adds the layers of a block's first half, given that type.
        add_feed_forward: Adds the layers of its second half, if it has one.
        defaults: What transformers takes for keys that the config leaves out.
        nested_defaults: The same for the main sizes, which only a `text_config` may leave out.
        blocks_path: What the family's original checkpoints call the list of blocks.
        count_blocks: Counts the blocks, where `num_hidden_layers` does not.
        features: What its blocks compute between their layers. None if the fused kernels are not
            known to match.
        reads_embedding: Its code reads the embedding's weight, so ranks split neither that nor a
            head that is tied to it.
    """

    layer_type: layer_types.LayerTypeRule = layer_types.all_full
    add_attention: Callable[[Block, str], None] = attention.grouped_query
    add_feed_forward: Callable[[Block], None] | None = feed_forward.mlp
    defaults: Mapping[str, Any] = field(default_factory=dict)
    nested_defaults: Mapping[str, Any] = field(default_factory=dict)
    blocks_path: str = "model.layers"
    count_blocks: Callable[[ConfigValues], int] | None = None
    features: FeatureRule | None = None
    reads_embedding: bool = False

    def with_defaults(self, **defaults: Any) -> "Family":
        return replace(self, defaults={**self.defaults, **defaults})

    def with_features(self, features: FeatureRule) -> "Family":
        return replace(self, features=features)


# Defaults that several families share. Multi-head attention has as many KV heads as query heads.
_MULTI_HEAD = {"num_key_value_heads": None}
_TIED_HEAD = {"tie_word_embeddings": True}
_WINDOW = {"sliding_window": 4096}
_QWEN_DEFAULTS = {**_WINDOW, "max_window_layers": 28}
_GEMMA_DEFAULTS = {**_TIED_HEAD, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh"}

_LLAMA_FEATURES = FeatureRule()
_GEMMA_BLOCK = BlockFeatures(norm="rms_plus_one", act_fn="gelu_tanh")
_GEMMA4_BLOCK = BlockFeatures(
    norm="rms_float32",
    act_fn="gelu_tanh",
    post_norms=True,
    qk_norm=True,
    v_norm=True,
    scales_stream=True,
)
_GLM_BLOCK = BlockFeatures(norm_eps=1.5625e-7, rope="interleaved")
_GRANITE_FEATURES = FeatureRule(residual_scale_key="residual_multiplier")

# Families that others are variations of.
_MISTRAL = Family(
    layer_type=layer_types.listed_or(layer_types.all_sliding),
    defaults=_WINDOW,
    nested_defaults={
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 32000,
    },
    features=_LLAMA_FEATURES,
)
_QWEN2 = Family(layer_type=layer_types.qwen2, defaults=_QWEN_DEFAULTS)
_QWEN2_VL = _QWEN2.with_defaults(max_window_layers=80).with_features(
    FeatureRule(BlockFeatures(norm_eps=1e-5))
)
_QWEN3_FEATURES = FeatureRule(BlockFeatures(qk_norm=True))
_QWEN3_MOE = Family(
    layer_type=layer_types.qwen3_moe,
    add_feed_forward=partial(feed_forward.qwen_moe, shared_expert=False),
    defaults=_QWEN_DEFAULTS,
)
_QWEN3_5 = Family(
    layer_type=layer_types.full_every(4, key="full_attention_interval", others=layer_types.LINEAR),
    add_attention=partial(attention.qwen_hybrid, joined_inputs=False),
    defaults={"head_dim": 256},
)
_QWEN3_5_MOE = replace(
    _QWEN3_5, add_feed_forward=partial(feed_forward.qwen_moe, shared_expert=True)
)
_DEEPSEEK_V3 = Family(
    add_attention=attention.latent,
    add_feed_forward=feed_forward.deepseek,
    defaults={"q_lora_rank": 1536, "first_k_dense_replace": 3, "n_shared_experts": 1},
)
_GLM = Family(add_feed_forward=feed_forward.joined_mlp, defaults={"head_dim": 128})
_GRANITE = Family(add_attention=attention.granite, defaults=_MULTI_HEAD)

FAMILIES = {
    "llama": Family(
        defaults=_MULTI_HEAD,
        nested_defaults={
            "hidden_size": 4096,
            "intermediate_size": 11008,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "vocab_size": 32000,
        },
        features=_LLAMA_FEATURES,
    ),
    "llama4": Family(
        layer_type=layer_types.llama4,
        add_feed_forward=feed_forward.llama4,
        defaults={"head_dim": 128, "attention_chunk_size": 8192},
    ),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": Family(layer_type=layer_types.all_sliding, defaults={"head_dim": 128}),
    "mixtral": Family(
        layer_type=layer_types.all_sliding,
        add_feed_forward=feed_forward.mixtral,
        features=FeatureRule(BlockFeatures(norm_eps=1e-5)),
    ),
    "qwen2": _QWEN2.with_features(_LLAMA_FEATURES),
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen2_moe": Family(
        layer_type=layer_types.qwen2_moe,
        add_feed_forward=partial(feed_forward.qwen_moe, shared_expert=True),
        defaults=_QWEN_DEFAULTS,
    ),
    "qwen3": _QWEN2.with_defaults(head_dim=128).with_features(_QWEN3_FEATURES),
    "qwen3_vl": Family(defaults={"head_dim": 128}, features=_QWEN3_FEATURES),
    "qwen3_moe": _QWEN3_MOE.with_features(
        FeatureRule(BlockFeatures(qk_norm=True), renormalize_key="norm_topk_prob")
    ),
    "qwen3_vl_moe": replace(_QWEN3_MOE, layer_type=layer_types.all_full, features=_QWEN3_FEATURES),
    "qwen3_next": replace(
        _QWEN3_5_MOE, add_attention=partial(attention.qwen_hybrid, joined_inputs=True)
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "gemma": Family(
        defaults=_GEMMA_DEFAULTS, features=FeatureRule(_GEMMA_BLOCK, ambiguous_act_fns=("gelu",))
    ),
    "gemma2": Family(
        layer_type=layer_types.full_every(2),
        add_attention=partial(attention.gemma, has_softcap=True),
        defaults={**_GEMMA_DEFAULTS, **_WINDOW, "attn_logit_softcapping": 50.0},
        features=FeatureRule(
            replace(_GEMMA_BLOCK, post_norms=True), act_fn_key="hidden_activation"
        ),
    ),
    "gemma3": Family(
        layer_type=layer_types.full_every(6, key="sliding_window_pattern"),
        add_attention=attention.gemma,
        defaults={**_GEMMA_DEFAULTS, **_WINDOW},
        nested_defaults={
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "vocab_size": 262208,
        },
        features=FeatureRule(
            replace(_GEMMA_BLOCK, post_norms=True, qk_norm=True), act_fn_key="hidden_activation"
        ),
    ),
    "gemma4": Family(
        layer_type=layer_types.full_every(6),
        add_attention=attention.gemma4,
        add_feed_forward=feed_forward.gemma4,
        defaults={**_GEMMA_DEFAULTS, "sliding_window": 512, "hidden_size_per_layer_input": 256},
        features=Gemma4FeatureRule(_GEMMA4_BLOCK, act_fn_key="hidden_activation"),
        reads_embedding=True,
    ),
    "gpt_oss": Family(
        layer_type=layer_types.full_every(2),
        add_attention=partial(attention.grouped_query, sinks=True),
        add_feed_forward=feed_forward.gpt_oss,
        defaults={"head_dim": 64, "sliding_window": 128},
        features=FeatureRule(BlockFeatures(norm="rms_float32", norm_eps=1e-5), act_fn_key=None),
    ),
    "deepseek_v2": _DEEPSEEK_V3.with_defaults(first_k_dense_replace=0, n_shared_experts=2),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3.with_defaults(index_topk=2048),
    "deepseek_v4": Family(
        add_attention=attention.deepseek_v4,
        add_feed_forward=feed_forward.deepseek_v4,
        defaults={"swiglu_limit": 10.0},
        blocks_path="layers",
    ),
    "kimi_k2": _DEEPSEEK_V3,
    "axk1": _DEEPSEEK_V3.with_defaults(first_k_dense_replace=1),
    "mistral4": _DEEPSEEK_V3.with_defaults(q_lora_rank=1024, first_k_dense_replace=0),
    "sarvam_mla": _DEEPSEEK_V3.with_defaults(q_lora_rank=None, first_k_dense_replace=1),
    "minicpm3": Family(add_attention=attention.latent, defaults={**_TIED_HEAD, "q_lora_rank": 768}),
    "youtu": Family(add_attention=attention.latent, defaults={**_TIED_HEAD, "q_lora_rank": 1536}),
    "granite": _GRANITE.with_features(_GRANITE_FEATURES),
    "granitemoe": replace(
        _GRANITE, add_feed_forward=feed_forward.granite_moe, features=_GRANITE_FEATURES
    ),
    "granitemoeshared": replace(
        _GRANITE, add_feed_forward=partial(feed_forward.granite_moe, shared_expert=True)
    ),
    "phi3": Family(
        layer_type=layer_types.all_sliding,
        add_attention=partial(attention.grouped_query, joined_qkv=True),
        add_feed_forward=feed_forward.joined_mlp,
        defaults=_MULTI_HEAD,
        features=FeatureRule(BlockFeatures(norm_eps=1e-5), partial_rotary_factor=1.0),
    ),
    "glm": _GLM.with_features(FeatureRule(_GLM_BLOCK, partial_rotary_factor=0.5)),
    "glm4": _GLM.with_features(
        FeatureRule(replace(_GLM_BLOCK, post_norms=True), partial_rotary_factor=0.5)
    ),
    "glm4_moe": Family(
        add_feed_forward=feed_forward.deepseek,
        defaults={"first_k_dense_replace": 1, "n_shared_experts": 1},
    ),
    "glm4_moe_lite": _DEEPSEEK_V3.with_defaults(q_lora_rank=768, first_k_dense_replace=1),
    "minimax_m2": Family(add_feed_forward=feed_forward.mixtral, defaults={"head_dim": 128}),
    "nemotron_h": Family(
        layer_type=nemotron.layer_type,
        add_attention=nemotron.mixer,
        add_feed_forward=None,
        defaults={"head_dim": 128, "mlp_hidden_act": "relu2"},
        blocks_path="backbone.layers",
        count_blocks=nemotron.count_blocks,
    ),
    "olmo2": Family(defaults=_MULTI_HEAD),
    "olmo3": Family(layer_type=layer_types.full_every(4), defaults={**_MULTI_HEAD, **_WINDOW}),
    "olmoe": Family(add_feed_forward=feed_forward.olmoe, defaults=_MULTI_HEAD),
    "cohere": Family(defaults={**_MULTI_HEAD, **_TIED_HEAD}),
    "cohere2": Family(
        layer_type=layer_types.full_every(4, key="sliding_window_pattern"),
        defaults={**_MULTI_HEAD, **_TIED_HEAD, **_WINDOW},
    ),
    "smollm3": Family(
        layer_type=layer_types.smollm3, defaults=_TIED_HEAD, features=FeatureRule(skips_rope=True)
    ),
    "seed_oss": Family(defaults={"head_dim": 128}),
}
