"""The model families whose transformers classes are known, and where their blocks keep each part.

An entry says what the `forward` methods of those classes compute. `tests/hf/fused/` holds each one
against transformers itself.
"""

from dataclasses import dataclass, replace

from torch import nn


@dataclass(frozen=True)
class Experts:
    """The module of a block that holds a router and experts.

    Attributes:
        suffix: The end of the name of its class.
        router: The name of its router.
    """

    suffix: str
    router: str


@dataclass(frozen=True)
class Family:
    """The classes of one `modeling_*.py`. The defaults describe Llama's.

    Attributes:
        folder: Its folder in `transformers.models`.
        prefix: The start of the names of its classes.
        decoder_suffix: The rest of the name of its decoder.
        norm: What its norm class computes, as in `BlockFeatures`.
        rope: What its `apply_rotary_pos_emb` computes, as in `BlockFeatures`.
        rope_by_layer_type: Its rotary module has other angles for each of `config.layer_types`.
        multimodal_rope: Its rotary module takes positions in time, height and width.
        has_deepstack: Its decoder adds features of the images to the results of its first blocks.
        qk_norm: Its attention has a `q_norm` and a `k_norm`, which work on each head.
        is_gemma4: Its attention has a `v_norm`, may have no `v_proj`, and takes `shared_kv_states`.
            Its blocks end by multiplying with their `layer_scalar`.
        has_multipliers: Its decoder has an `embedding_multiplier`, and its blocks have a
            `residual_multiplier`.
        qkv: The names of the layers of its attention that give q, k and v.
        mlp: The name of a block's MLP, dense or not.
        gate_up: The names of the first layers of a dense MLP.
        activation: The name of the activation of a dense MLP.
        experts: The kind of MLP that has experts, if any block may have one.
        mlp_norm: The name of the norm before the MLP.
        post_norms: The names of the norms after attention and after the MLP, if it has them.
        dropouts: The names of a block's `nn.Dropout` modules.
        other_names: The end and the whole name of each class whose name lacks `prefix`.
        output: The name of the class of its decoder's output, if that is one of its own.
    """

    folder: str
    prefix: str
    decoder_suffix: str = "Model"
    norm: str = "rms"
    rope: str = "half"
    rope_by_layer_type: bool = False
    multimodal_rope: bool = False
    has_deepstack: bool = False
    qk_norm: bool = False
    is_gemma4: bool = False
    has_multipliers: bool = False
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    mlp: str = "mlp"
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    experts: Experts | None = None
    mlp_norm: str = "post_attention_layernorm"
    post_norms: tuple[str, str] | None = None
    dropouts: tuple[str, ...] = ()
    other_names: tuple[tuple[str, str], ...] = ()
    output: str | None = None

    @property
    def module_name(self) -> str:
        return f"transformers.models.{self.folder}.modeling_{self.folder}"

    def class_path(self, suffix: str) -> str:
        """Return the full name of one of its classes, to compare with `class_path_of`."""
        name = dict(self.other_names).get(suffix, f"{self.prefix}{suffix}")
        return f"{self.module_name}.{name}"


_GEMMA2 = Family(
    "gemma2",
    "Gemma2",
    norm="rms_plus_one",
    mlp_norm="pre_feedforward_layernorm",
    post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)
_GLM = Family(
    "glm", "Glm", rope="interleaved", gate_up=("gate_up_proj",), activation="activation_fn"
)
_QWEN2_VL = Family(
    "qwen2_vl",
    "Qwen2VL",
    decoder_suffix="TextModel",
    multimodal_rope=True,
    other_names=(("MLP", "Qwen2MLP"),),
)
_QWEN3_VL = Family(
    "qwen3_vl", "Qwen3VLText", multimodal_rope=True, has_deepstack=True, qk_norm=True
)

FAMILIES = (
    Family("llama", "Llama"),
    Family("mistral", "Mistral"),
    Family("ministral", "Ministral"),
    Family("mixtral", "Mixtral", experts=Experts("SparseMoeBlock", "gate")),
    Family("qwen2", "Qwen2"),
    Family("qwen3", "Qwen3", qk_norm=True),
    Family("qwen3_moe", "Qwen3Moe", qk_norm=True, experts=Experts("SparseMoeBlock", "gate")),
    _QWEN2_VL,
    replace(_QWEN2_VL, folder="qwen2_5_vl", prefix="Qwen2_5_VL"),
    _QWEN3_VL,
    replace(
        _QWEN3_VL,
        folder="qwen3_vl_moe",
        prefix="Qwen3VLMoeText",
        experts=Experts("SparseMoeBlock", "gate"),
    ),
    Family("smollm3", "SmolLM3"),
    Family("gemma", "Gemma", norm="rms_plus_one"),
    _GEMMA2,
    replace(
        _GEMMA2,
        folder="gemma3",
        prefix="Gemma3",
        decoder_suffix="TextModel",
        qk_norm=True,
        rope_by_layer_type=True,
    ),
    replace(
        _GEMMA2,
        folder="gemma4",
        prefix="Gemma4Text",
        norm="rms_float32",
        qk_norm=True,
        is_gemma4=True,
        rope_by_layer_type=True,
        other_names=(("RMSNorm", "Gemma4RMSNorm"),),
        output="Gemma4TextModelOutputWithPast",
    ),
    Family(
        "phi3",
        "Phi3",
        qkv=("qkv_proj",),
        gate_up=("gate_up_proj",),
        activation="activation_fn",
        dropouts=("resid_attn_dropout", "resid_mlp_dropout"),
    ),
    Family("granite", "Granite", has_multipliers=True),
    Family(
        "granitemoe",
        "GraniteMoe",
        has_multipliers=True,
        mlp="block_sparse_moe",
        experts=Experts("MoE", "router"),
    ),
    Family("gpt_oss", "GptOss", norm="rms_float32", experts=Experts("MLP", "router")),
    _GLM,
    replace(
        _GLM,
        folder="glm4",
        prefix="Glm4",
        post_norms=("post_self_attn_layernorm", "post_mlp_layernorm"),
    ),
)
_BY_DECODER = {family.class_path(family.decoder_suffix): family for family in FAMILIES}

# For each class of activation module, what it computes, as in `BlockFeatures.act_fn`.
ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
}


def class_path_of(cls: type) -> str:
    """Classes are compared by name, since libraries put their own in transformers' modules."""
    return f"{cls.__module__}.{cls.__qualname__}"


def find_family(decoder: nn.Module) -> Family | None:
    return _BY_DECODER.get(class_path_of(type(decoder)))
