"""The layers of a Llama or Qwen3 model, dense or MoE, from its `config.json`."""

from collections.abc import Iterator, Mapping
from typing import Any

from glowplug.checks import check_count
from glowplug.models.quantization import UNQUANTIZED, Quantization, Scheme
from glowplug.models.shapes import ModelShapes, Shape

FAMILIES = ("llama", "qwen3", "qwen3_moe")
MAX_LAYERS = 1024
MAX_EXPERTS_IN_ALL = 2**16


def read_config(name: str, config: Mapping[str, Any], quantization: Quantization) -> ModelShapes:
    family = config.get("model_type")
    if not isinstance(family, str):
        raise ValueError("the config has no model_type")
    if family.lower() not in FAMILIES:
        reason = f"the structure of {family:.40} is not known; known are {', '.join(FAMILIES)}"
        return ModelShapes(name, unsupported={"model": reason})
    return _Decoder(name, config, quantization).read(family.lower())


class _Decoder:
    def __init__(self, name: str, config: Mapping[str, Any], quantization: Quantization) -> None:
        self.config = config
        self.quantization = quantization
        self.model = ModelShapes(name)
        self.hidden = self.size("hidden_size")
        self.depth = check_count("num_hidden_layers", self.size("num_hidden_layers"), 1, MAX_LAYERS)

    def size(self, *keys: str, default: int | None = None) -> int:
        """Return the first of `keys` that the config sets."""
        for key in keys:
            if self.config.get(key) is not None:
                return check_count(key, self.config[key])
        if default is None:
            raise ValueError(f"the config lacks {keys[0]}")
        return default

    def listed(self, key: str) -> list[Any]:
        value = self.config.get(key) or []
        if not isinstance(value, list):
            raise ValueError(f"{key} must be a list, got {type(value).__name__}")
        return value

    def read(self, family: str) -> ModelShapes:
        for index in range(self.depth):
            prefix = f"model.layers.{index}"
            sparse = (
                family == "qwen3_moe"
                and index not in self.listed("mlp_only_layers")
                and (index + 1) % self.size("decoder_sparse_step", default=1) == 0
            )
            mlp = self.experts(f"{prefix}.mlp") if sparse else self.mlp(f"{prefix}.mlp")
            self.model.blocks.append(
                (1, [*self.attention(f"{prefix}.self_attn", family, index), *mlp])
            )
        # A head that is tied to the embeddings has no weight of its own to be quantized.
        tied = self.config.get("tie_word_embeddings")
        scheme = UNQUANTIZED if tied else self.quantization.scheme("lm_head")
        sizes = {"n": self.size("vocab_size"), "k": self.hidden}
        head = self.layer("lm_head", "gemm", scheme, sizes, shard="n", keep=True)
        self.model.blocks.append((1, list(head)))
        if self.quantization.quantizes_kv:
            self.model.unsupported["kv_cache"] = (
                "the checkpoint's quantized KV cache is not supported; "
                "attention is listed with an unquantized one"
            )
        return self.model

    def layer(
        self, name: str, op: str, scheme: Scheme, sizes: dict[str, int], **hints: Any
    ) -> Iterator[Shape]:
        if isinstance(scheme, str):
            self.model.unsupported[name] = scheme
        else:
            yield Shape(name, op, {**sizes, **scheme}, **hints)

    def linear(self, parent: str, name: str, n: int, k: int, **hints: Any) -> Iterator[Shape]:
        scheme = self.quantization.scheme(f"{parent}.{name}")
        return self.layer(name, "gemm", scheme, {"n": n, "k": k}, **hints)

    def attention(self, parent: str, family: str, index: int) -> Iterator[Shape]:
        heads = self.size("num_attention_heads")
        kv_heads = self.size("num_key_value_heads", default=heads)
        dim = self.size("head_dim", default=128 if family == "qwen3" else self.hidden // heads)
        column: dict[str, Any] = {"k": self.hidden, "shard": "n", "fuse": "qkv_proj"}
        yield from self.linear(parent, "q_proj", heads * dim, **column)
        for name in ("k_proj", "v_proj"):
            yield from self.linear(parent, name, kv_heads * dim, kv_heads=kv_heads, **column)
        scheme: Scheme = {}
        if self.slides(family, index):
            scheme = "sliding-window attention is not supported"
        sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": dim}
        yield from self.layer("self_attn", "attention", scheme, sizes)
        yield from self.linear(parent, "o_proj", self.hidden, heads * dim, shard="k")

    def slides(self, family: str, index: int) -> bool:
        if family == "llama" or not self.config.get("use_sliding_window"):
            return False
        if self.config.get("sliding_window", 4096) is None:
            return False
        if kinds := self.listed("layer_types"):
            return kinds[index : index + 1] != ["full_attention"]
        first = check_count("max_window_layers", self.config.get("max_window_layers", 28), 0)
        return family == "qwen3_moe" or index >= first

    def mlp(self, parent: str) -> Iterator[Shape]:
        width = self.size("intermediate_size")
        for name in ("gate_proj", "up_proj"):
            yield from self.linear(parent, name, width, self.hidden, shard="n", fuse="gate_up_proj")
        yield from self.linear(parent, "down_proj", self.hidden, width, shard="k")

    def experts(self, parent: str) -> Iterator[Shape]:
        count = self.size("num_experts", "num_local_experts")
        if count * self.depth > MAX_EXPERTS_IN_ALL:
            raise ValueError(f"more than the limit of {MAX_EXPERTS_IN_ALL} experts in all layers")
        yield Shape("router", "gemm", {"n": count, "k": self.hidden}, keep=True)
        scheme, *others = (
            self.quantization.scheme(f"{parent}.experts.{expert}.{name}")
            for expert in range(count)
            for name in ("gate_proj", "up_proj", "down_proj")
        )
        if any(other != scheme for other in others):
            scheme = "the experts of one layer are not all in the same format"
        if (activation := str(self.config.get("hidden_act", "silu")).lower()) not in (
            "silu",
            "swish",
        ):
            scheme = f"experts with the activation {activation:.40} are not supported"
        sizes = {
            "num_experts": count,
            "hidden_size": self.hidden,
            "intermediate_size": self.size("moe_intermediate_size"),
            "top_k": self.size("num_experts_per_tok"),
        }
        yield from self.layer("experts", "moe", scheme, sizes)
