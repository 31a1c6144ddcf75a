"""Read a block's `BlockFeatures` from a config, for the families that the fused kernels match."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from glowplug._util.checks import check_positive
from glowplug._util.schema import convert
from glowplug.models.block import Block
from glowplug.models.config_values import ConfigValues
from glowplug.models.layer_types import has_rope
from glowplug.ops.block import MLP_ACT_FNS, BlockFeatures
from glowplug.ops.moe import check_act_fn

# The kinds of RoPE for which `partial_rotary_factor` is the share of a head that is rotated.
_PARTIAL_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "su", "llama3")


@dataclass(frozen=True)
class FeatureRule:
    """What a family's blocks compute, and which keys of a config change that.

    Attributes:
        defaults: The features of a config that has none of those keys.
        act_fn_key: The key for the MLP's activation. None if the family reads none.
        ambiguous_act_fns: Values of that key on whose meaning transformers' releases differ.
        residual_scale_key: The key for `residual_scale`, if there is one.
        renormalize_key: The key for `renormalize`, if there is one.
        partial_rotary_factor: That key's default. None if the family always rotates whole heads.
        skips_rope: `no_rope_layers` says which blocks have no RoPE.
    """

    defaults: BlockFeatures = field(default_factory=BlockFeatures)
    act_fn_key: str | None = "hidden_act"
    ambiguous_act_fns: tuple[str, ...] = ()
    residual_scale_key: str | None = None
    renormalize_key: str | None = None
    partial_rotary_factor: float | None = None
    skips_rope: bool = False

    def read(self, block: Block) -> BlockFeatures | str:
        """Return the block's features, or the reason why they are not known.

        A bad value is such a reason and no error, since the block's layers do not depend on it.
        """
        try:
            return replace(self.defaults, **self._changes(block))
        except (OverflowError, TypeError, ValueError) as error:
            return str(error)

    def _changes(self, block: Block) -> dict[str, Any]:
        config = block.config
        changes = {
            "norm_eps": config.number("rms_norm_eps"),
            "act_fn": self._act_fn(config),
            "rotary_dim": self._rotary_dim(block),
        }
        if self.residual_scale_key is not None:
            changes["residual_scale"] = config.number(self.residual_scale_key)
        if self.renormalize_key is not None:
            changes["renormalize"] = config.flag(self.renormalize_key)
        if self.skips_rope and not has_rope(block):
            changes["rope"] = "none"
        return {name: value for name, value in changes.items() if value is not None}

    def _act_fn(self, config: ConfigValues) -> str | None:
        name = "" if self.act_fn_key is None else config.word(self.act_fn_key)
        if not name:
            return None
        if name in self.ambiguous_act_fns:
            raise ValueError(f"transformers' releases differ on what {self.act_fn_key} {name} is")
        try:
            act_fn = check_act_fn("act_fn", name)
        except ValueError:
            act_fn = None
        if act_fn not in MLP_ACT_FNS:
            raise ValueError(f"the fused kernels lack the activation {name}")
        return act_fn

    def _rotary_dim(self, block: Block) -> int | None:
        """Return how many values of a head are rotated, or None for all of them."""
        config = block.config
        rope = _rope_parameters(config)
        factor = rope.number("partial_rotary_factor") or config.number("partial_rotary_factor")
        if self.partial_rotary_factor is None:
            if {factor, *_factors_by_layer_type(rope)} - {None, 1.0}:
                raise ValueError("the config has a partial_rotary_factor, which its family lacks")
            return None

        factor = factor or self.partial_rotary_factor
        if factor == 1:
            return None
        rope_type = rope.word("rope_type", "type") or "default"
        if rope_type not in _PARTIAL_ROPE_TYPES:
            raise ValueError(f"it is not known what partial RoPE of the type {rope_type} rotates")
        heads = config.size("num_attention_heads")
        return int(config.size("head_dim", default=block.hidden_size // heads) * factor)


@dataclass(frozen=True)
class Gemma4FeatureRule(FeatureRule):
    """Gemma 4's dense models. Its small ones and its MoE have parts that the kernels lack."""

    def _changes(self, block: Block) -> dict[str, Any]:
        config = block.config
        if config.count("hidden_size_per_layer_input"):
            raise ValueError("the fused kernels lack Gemma 4's inputs for each block")
        if config.count("num_kv_shared_layers"):
            raise ValueError("the fused kernels lack Gemma 4's blocks that share a KV cache")
        if config.flag("enable_moe_block"):
            raise ValueError("the fused kernels lack Gemma 4's experts beside a dense MLP")
        has_v = any(layer.shape.name == "v_proj" for layer in block.layers)
        return super()._changes(block) | {"k_is_v": not has_v}


def _rope_parameters(config: ConfigValues) -> ConfigValues:
    """Older files call the table `rope_scaling`. Where both are set, transformers takes that."""
    for key in ("rope_scaling", "rope_parameters"):
        if config.raw.get(key):
            return ConfigValues(convert(key, config.raw[key], dict))
    return ConfigValues({})


def _factors_by_layer_type(rope: ConfigValues) -> list[float]:
    """Gemma 3 and 4 have a table of RoPE's parameters for each type of attention."""
    key = "partial_rotary_factor"
    # Proportional RoPE rotates whole heads, whatever its factor. The other angles are 0.
    tables = [
        table
        for table in rope.raw.values()
        if isinstance(table, Mapping) and table.get("rope_type") != "proportional"
    ]
    return [check_positive(key, table[key]) for table in tables if table.get(key) is not None]
