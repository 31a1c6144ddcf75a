"""The ops. Each has one file, with its spec, its float32 reference and its `Op`; see `base.py`."""

from typing import Any

from glowplug.ops.attention import AttentionOp, AttentionSpec
from glowplug.ops.base import Op
from glowplug.ops.delta_net import DeltaNetOp, DeltaNetSpec
from glowplug.ops.gemm import GemmOp, GemmSpec
from glowplug.ops.latent_attention import LatentAttentionOp, LatentAttentionSpec
from glowplug.ops.moe import MoeOp, MoeSpec
from glowplug.ops.spec import Spec

# Add a new op here. `glowplug check` goes through them in this order, so the simplest comes first.
_ALL: list[Op[Any]] = [GemmOp(), AttentionOp(), MoeOp(), LatentAttentionOp(), DeltaNetOp()]

# Each op, and the class of its specs, by the op's name.
OPS: dict[str, Op[Any]] = {op.name: op for op in _ALL}
SPECS: dict[str, type[Spec]] = {op.name: op.spec_type for op in _ALL}

__all__ = [
    "OPS",
    "SPECS",
    "AttentionSpec",
    "DeltaNetSpec",
    "GemmSpec",
    "LatentAttentionSpec",
    "MoeSpec",
    "Op",
    "Spec",
]
