"""Per op: the spec, which holds no tensors, and a float32 reference that is written to be read."""

from glowplug.ops.attention import AttentionSpec
from glowplug.ops.gemm import GemmSpec
from glowplug.ops.moe import MoeSpec
from glowplug.ops.spec import Spec

SPECS: dict[str, type[Spec]] = {spec.op: spec for spec in (GemmSpec, AttentionSpec, MoeSpec)}

__all__ = ["SPECS", "AttentionSpec", "GemmSpec", "MoeSpec", "Spec"]
