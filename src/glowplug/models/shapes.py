"""A model as configs and profiles both describe it, before any serving choice is applied."""

from dataclasses import dataclass, field
from typing import Any

import torch

from glowplug._util.checks import (
    check_cache_dtype,
    check_choice,
    check_count,
    check_dtype,
    check_flag,
)
from glowplug.formats import get_format
from glowplug.ops.limits import Limits
from glowplug.ops.spec import ACTIVATIONS

MAX_LAYERS = 1024
# Well above any model's largest size, which is its vocabulary.
MAX_SIZE = 2**22


def lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


@dataclass(frozen=True)
class Settings:
    """The choices that change a binary.

    quantize: the format for an unquantized model.
    expert_parallel: each of the `tp` ranks holds some experts whole, not a slice of each.
    """

    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None
    page_size: int = 64
    activations: str = "auto"
    fuse_projections: bool = False
    quantize: str | None = None
    tp: int = 1
    expert_parallel: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", check_dtype("dtype", self.dtype))
        if self.kv_dtype is not None:
            object.__setattr__(self, "kv_dtype", check_cache_dtype("kv_dtype", self.kv_dtype))
        check_count("page_size", self.page_size)
        activations = check_choice("activations", lower(self.activations), ACTIVATIONS)
        object.__setattr__(self, "activations", activations)
        check_flag("fuse_projections", self.fuse_projections)
        if self.quantize is not None:
            object.__setattr__(self, "quantize", get_format(self.quantize).name)
        check_count("tp", self.tp)
        check_flag("expert_parallel", self.expert_parallel)


@dataclass(frozen=True)
class Shape:
    """One layer. `fields` go to the spec of `op`; the rest say how settings change a GEMM.

    shard: the size, "n" or "k", that tensor parallelism divides.
    kv_heads: `n` divides into no more parts than this; further ranks hold copies.
    fuse: the name under which `fuse_projections` joins layers of one block along `n`.
    keep: `quantize` leaves the layer alone.
    parts: if it is stored as several joined along `n`, each one's `n` and `kv_heads`.
    settings: those that are fixed for this layer.
    """

    name: str
    op: str
    fields: dict[str, Any]
    shard: str | None = None
    kv_heads: int | None = None
    fuse: str | None = None
    keep: bool = False
    parts: tuple[tuple[int, int | None], ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class ModelShapes:
    """`blocks` pairs a number of repeats with layers. `unsupported` maps names to reasons.

    source: the file that error messages name.
    """

    name: str
    blocks: list[tuple[int, list[Shape]]] = field(default_factory=list)
    unsupported: dict[str, str] = field(default_factory=dict)
    settings: Settings = field(default_factory=Settings)
    limits: Limits = field(default_factory=Limits)
    source: str = ""
