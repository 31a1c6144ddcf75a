"""The model families whose structure is known, by `model_type`.

`tests/models/test_configs.py` holds each one to the modules that transformers builds for it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from glowplug.models import attention as attn
from glowplug.models import feed_forward as ffn
from glowplug.models import nemotron
from glowplug.models.block import Block, Config


@dataclass(frozen=True)
class Family:
    """How to read a block: `pattern` gives its kind, and the two halves add its layers.

    defaults: what transformers takes for a key that the config leaves out.
    nested_defaults: the same for the main sizes, which only a `text_config` may leave out.
    stem: what its makers' checkpoints call the list of blocks.
    depth: counts the blocks, where `num_hidden_layers` does not.
    """

    attention: Callable[[Block, str], None] = attn.grouped
    feed_forward: Callable[[Block], None] = ffn.mlp
    pattern: attn.Pattern = attn.all_full
    defaults: Mapping[str, Any] = field(default_factory=dict)
    nested_defaults: Mapping[str, Any] = field(default_factory=dict)
    stem: str = "model.layers"
    depth: Callable[[Config], int] | None = None

    def but(self, **defaults: Any) -> "Family":
        return replace(self, defaults={**self.defaults, **defaults})


def _sizes(hidden: int, width: int, depth: int, heads: int, vocabulary: int) -> dict[str, int]:
    return {
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
    }


def _late(block: Block) -> bool:
    return block.index >= block.config.count("max_window_layers")


def _llama4_kind(block: Block) -> str:
    chunked = attn.has_rope(block) and block.config.values["attention_chunk_size"] is not None
    return "chunked_attention" if chunked else attn.FULL


_MHA = {"num_key_value_heads": None}
_TIED = {"tie_word_embeddings": True}
_WINDOW = {"sliding_window": 4096}
_QWEN = {**_WINDOW, "max_window_layers": 28}
_GEMMA = {**_TIED, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh"}

_mistral = Family(
    pattern=attn.listed_or(attn.all_sliding),
    nested_defaults={**_sizes(4096, 14336, 32, 32, 32000), "num_key_value_heads": 8},
)
_qwen2 = Family(pattern=attn.if_enabled(_late), defaults=_QWEN)
_qwen3_moe = Family(
    feed_forward=partial(ffn.qwen, shared=False),
    pattern=attn.if_enabled(lambda block: True),
    defaults=_QWEN,
)
_qwen3_5 = Family(
    partial(attn.hybrid, joined=False),
    pattern=attn.full_every(4, "full_attention_interval", attn.LINEAR),
    defaults={"head_dim": 256},
)
_qwen3_5_moe = replace(_qwen3_5, feed_forward=partial(ffn.qwen, shared=True))
_deepseek = Family(
    attn.latent,
    ffn.deepseek,
    defaults={"q_lora_rank": 1536, "first_k_dense_replace": 3, "n_shared_experts": 1},
)
_glm = Family(feed_forward=ffn.joined_mlp, defaults={"head_dim": 128})

FAMILIES = {
    "llama": Family(defaults=_MHA, nested_defaults=_sizes(4096, 11008, 32, 32, 32000)),
    "llama4": Family(
        feed_forward=ffn.llama4,
        pattern=attn.listed_or(_llama4_kind),
        defaults={"head_dim": 128, "attention_chunk_size": 8192},
    ),
    "mistral": _mistral.but(**_WINDOW),
    "ministral": _mistral.but(**_WINDOW),
    "ministral3": Family(pattern=attn.all_sliding, defaults={"head_dim": 128}),
    "mixtral": Family(feed_forward=ffn.mixtral, pattern=attn.all_sliding),
    "qwen2": _qwen2,
    "qwen2_vl": _qwen2.but(max_window_layers=80),
    "qwen2_5_vl": _qwen2.but(max_window_layers=80),
    "qwen2_moe": Family(
        feed_forward=partial(ffn.qwen, shared=True),
        pattern=attn.if_enabled(lambda block: block.index % 2 == 0 and not _late(block)),
        defaults=_QWEN,
    ),
    "qwen3": _qwen2.but(head_dim=128),
    "qwen3_vl": Family(defaults={"head_dim": 128}),
    "qwen3_moe": _qwen3_moe,
    "qwen3_vl_moe": replace(_qwen3_moe, pattern=attn.all_full),
    "qwen3_next": replace(_qwen3_5_moe, attention=partial(attn.hybrid, joined=True)),
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5_moe,
    "gemma": Family(defaults=_GEMMA),
    "gemma2": Family(
        partial(attn.gemma, capped=True),
        pattern=attn.full_every(2),
        defaults={**_GEMMA, **_WINDOW, "attn_logit_softcapping": 50.0},
    ),
    "gemma3": Family(
        attn.gemma,
        pattern=attn.full_every(6, "sliding_window_pattern"),
        defaults={**_GEMMA, **_WINDOW},
        nested_defaults={**_sizes(2304, 9216, 26, 8, 262208), "num_key_value_heads": 4},
    ),
    "gemma4": Family(
        attn.gemma4,
        ffn.gemma4,
        attn.full_every(6),
        {**_GEMMA, "sliding_window": 512, "hidden_size_per_layer_input": 256},
    ),
    "gpt_oss": Family(
        partial(attn.grouped, sinks=True),
        ffn.gpt_oss,
        attn.full_every(2),
        {"head_dim": 64, "sliding_window": 128},
    ),
    "deepseek_v2": _deepseek.but(first_k_dense_replace=0, n_shared_experts=2),
    "deepseek_v3": _deepseek,
    "deepseek_v32": _deepseek.but(index_topk=2048),
    "deepseek_v4": Family(
        attn.compressed, ffn.deepseek_v4, defaults={"swiglu_limit": 10.0}, stem="layers"
    ),
    "kimi_k2": _deepseek,
    "granite": Family(attn.granite, defaults=_MHA),
    "granitemoe": Family(attn.granite, ffn.granite, defaults=_MHA),
    "granitemoeshared": Family(attn.granite, partial(ffn.granite, shared=True), defaults=_MHA),
    "phi3": Family(partial(attn.grouped, joined=True), ffn.joined_mlp, attn.all_sliding, _MHA),
    "glm": _glm,
    "glm4": _glm,
    "glm4_moe": Family(
        feed_forward=ffn.deepseek, defaults={"first_k_dense_replace": 1, "n_shared_experts": 1}
    ),
    "glm4_moe_lite": _deepseek.but(q_lora_rank=768, first_k_dense_replace=1),
    "minimax_m2": Family(feed_forward=ffn.mixtral, defaults={"head_dim": 128}),
    "nemotron_h": Family(
        nemotron.mixer,
        lambda block: None,
        nemotron.kind_of,
        {"head_dim": 128, "mlp_hidden_act": "relu2"},
        stem="backbone.layers",
        depth=nemotron.depth,
    ),
    "olmo2": Family(defaults=_MHA),
    "olmo3": Family(pattern=attn.full_every(4), defaults={**_MHA, **_WINDOW}),
    "olmoe": Family(
        feed_forward=partial(ffn.experts, width_keys=["intermediate_size"]), defaults=_MHA
    ),
    "cohere": Family(defaults={**_MHA, **_TIED}),
    "cohere2": Family(
        pattern=attn.full_every(4, "sliding_window_pattern"), defaults={**_MHA, **_TIED, **_WINDOW}
    ),
    "smollm3": Family(
        pattern=attn.if_enabled(lambda block: not attn.has_rope(block)), defaults=_TIED
    ),
    "seed_oss": Family(defaults={"head_dim": 128}),
}
