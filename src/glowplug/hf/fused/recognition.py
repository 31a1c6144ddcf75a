"""Make a `DecoderBlock` from a transformers block, if its modules compute the config's features."""

from typing import Any

from torch import Tensor, nn

from glowplug.decoder import BlockFeatures, DecoderBlock
from glowplug.hf.adapters import without_adapters
from glowplug.hf.attention import check_options
from glowplug.hf.fused.families import ACTIVATIONS, Family, class_path_of
from glowplug.hf.fused.originals import NotFusable, check_class, check_rope_function
from glowplug.layers import Linear, MoE, PagedAttention

# All attributes of transformers' modules that recognition reads. A change to one calls for another
# look at its block.
READ_ATTRIBUTES = (
    "variance_epsilon",
    "eps",
    "residual_multiplier",
    "use_rope",
    "scaling",
    "sliding_window",
    "top_k",
    "norm_topk_prob",
    "with_scale",
    "is_kv_shared_layer",
    "enable_moe_block",
    "hidden_size_per_layer_input",
)


def recognize_block(block: nn.Module, family: Family, features: BlockFeatures) -> DecoderBlock:
    """Return a `DecoderBlock` that shares the modules of `block`, and computes the same.

    Hooks, adapters, and a `forward` that is set on an instance, come and go. They are left to the
    caller.

    Raises:
        NotFusable: A module is of another class than the family's, or disagrees with `features`.
    """
    return _BlockReader(block, family, features).read()


def check_norm(
    name: str, norm: Any, family: Family, features: BlockFeatures, *, has_weight: bool = True
) -> None:
    """Raise `NotFusable` unless `norm` is the RMS norm that `features` describe."""
    check_class(name, norm, family.class_path("RMSNorm"))
    _check_equal(f"the kind of {name}", family.norm, features.norm)
    if bool(getattr(norm, "with_scale", True)) != has_weight:
        raise NotFusable(f"{name} must have {'a' if has_weight else 'no'} weight")
    # Gemma 4's norms have either name, depending on transformers' release.
    is_named_eps = family.norm == "rms_plus_one" or not hasattr(norm, "variance_epsilon")
    eps = getattr(norm, "eps" if is_named_eps else "variance_epsilon", None)
    _check_equal(f"the epsilon of {name}", eps, features.norm_eps)


def _check_equal(what: str, found: Any, expected: Any) -> None:
    if not isinstance(found, str | int | float) or found != expected:
        raise NotFusable(f"{what} is {found!r}, but the config gives {expected!r}")


class _LayerScalar(nn.Module):
    """Shows the `layer_scalar` of a block of Gemma 4 as a `weight`, also once it has been moved."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self._block_buffers = block._buffers

    @property
    def weight(self) -> Tensor | None:
        return self._block_buffers.get("layer_scalar")


class _BlockReader:
    """Finds the parts of one block by their paths, and checks each on the way."""

    def __init__(self, block: Any, family: Family, features: BlockFeatures) -> None:
        self._block = block
        self._family = family
        self._features = features

    def read(self) -> DecoderBlock:
        family, features = self._family, self._features
        check_class("the block", self._block, family.class_path("DecoderLayer"))
        multiplier = self._block.residual_multiplier if family.has_multipliers else 1.0
        _check_equal("the residual multiplier", multiplier, features.residual_scale)
        for name in family.dropouts:
            self._part(name, class_path_of(nn.Dropout))

        for name in ("v_norm", "scales_stream"):
            _check_equal(name, family.is_gemma4, getattr(features, name))

        parts = self._norms() | self._attention() | self._feed_forward()
        if family.is_gemma4:
            parts |= self._gemma4_parts()
        try:
            return DecoderBlock(features, **parts)
        except (TypeError, ValueError) as error:
            raise NotFusable(str(error)) from error

    def _find(self, path: str) -> Any:
        try:
            return without_adapters(self._block.get_submodule(path))
        except AttributeError:
            return None

    def _part(self, path: str, class_path: str) -> Any:
        module = self._find(path)
        check_class(path, module, class_path)
        return module

    def _linear(self, path: str) -> Any:
        layer = self._part(path, class_path_of(Linear))
        if "gather_over" in vars(layer):
            raise NotFusable(f"with act-order, ranks gather the input of {path}")
        return layer

    def _norm(self, path: str) -> Any:
        norm = self._find(path)
        check_norm(path, norm, self._family, self._features)
        return norm

    def _norms(self) -> dict[str, Any]:
        family, features = self._family, self._features
        _check_equal("post_norms", family.post_norms is not None, features.post_norms)
        paths = {"attention_norm": "input_layernorm", "mlp_norm": family.mlp_norm}
        if family.post_norms is not None:
            paths["attention_post_norm"], paths["mlp_post_norm"] = family.post_norms
        return {role: self._norm(path) for role, path in paths.items()}

    def _gemma4_parts(self) -> dict[str, Any]:
        block = self._block
        if block.enable_moe_block or block.hidden_size_per_layer_input:
            raise NotFusable("the block has experts beside its MLP, or inputs of its own")
        if block.self_attn.is_kv_shared_layer:
            raise NotFusable("the block reads the KV cache of an earlier one")
        path = "self_attn.v_norm"
        check_norm(path, self._find(path), self._family, self._features, has_weight=False)
        return {"stream_scale": _LayerScalar(block)}

    def _attention(self) -> dict[str, Any]:
        family, features = self._family, self._features
        module = self._part("self_attn", family.class_path("Attention"))
        layer = self._part("self_attn.paged", class_path_of(PagedAttention))
        window = getattr(module, "sliding_window", None)
        try:
            check_options(layer, {"scaling": module.scaling, "sliding_window": window})
        except ValueError as error:
            raise NotFusable(str(error)) from error

        check_rope_function(family)
        # Some blocks of SmolLM3 have no RoPE.
        rope = family.rope if getattr(module, "use_rope", True) else "none"
        _check_equal("the kind of RoPE", rope, features.rope)
        _check_equal("qk_norm", family.qk_norm, features.qk_norm)

        k_is_v = family.is_gemma4 and getattr(module, "v_proj", None) is None
        _check_equal("k_is_v", k_is_v, features.k_is_v)
        projections = family.qkv[:2] if k_is_v else family.qkv

        parts = {
            "qkv": [self._linear(f"self_attn.{name}") for name in projections],
            "attention": layer,
            "output": self._linear("self_attn.o_proj"),
        }
        if family.qk_norm:
            parts["q_norm"] = self._norm("self_attn.q_norm")
            parts["k_norm"] = self._norm("self_attn.k_norm")
        return parts

    def _feed_forward(self) -> dict[str, Any]:
        family = self._family
        if family.experts is not None:
            sparse_class = family.class_path(family.experts.suffix)
            if class_path_of(type(self._find(family.mlp))) == sparse_class:
                self._part(family.mlp, sparse_class)
                return self._experts(f"{family.mlp}.{family.experts.router}")
        return self._dense_mlp()

    def _dense_mlp(self) -> dict[str, Any]:
        family = self._family
        self._part(family.mlp, family.class_path("MLP"))
        path = f"{family.mlp}.{family.activation}"
        class_path = class_path_of(type(self._find(path)))
        if class_path not in ACTIVATIONS:
            raise NotFusable(f"{path} is a {class_path}, which is no known activation")
        self._part(path, class_path)
        _check_equal("the activation", ACTIVATIONS[class_path], self._features.act_fn)
        return {
            "gate_up": [self._linear(f"{family.mlp}.{name}") for name in family.gate_up],
            "down": self._linear(f"{family.mlp}.down_proj"),
        }

    def _experts(self, router_path: str) -> dict[str, Any]:
        family = self._family
        router = self._part(router_path, family.class_path("TopKRouter"))
        self._part(f"{family.mlp}.experts", family.class_path("Experts"))
        moe = self._part(f"{family.mlp}.experts.moe", class_path_of(MoE))
        _check_equal("the router's top_k", router.top_k, moe.spec.top_k)
        # The routers that lack this attribute always give weights that sum to 1.
        renormalizes = bool(getattr(router, "norm_topk_prob", True))
        _check_equal("the router's norm_topk_prob", renormalizes, self._features.renormalize)
        return {"router": router, "moe": moe}
