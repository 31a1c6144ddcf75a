"""A model as configs and profiles both describe it, and the settings that turn it into specs."""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import torch

from glowplug._util.checks import (
    check_cache_dtype,
    check_choice,
    check_count,
    check_dtype,
    check_flag,
)
from glowplug._util.module_patterns import check_patterns
from glowplug._util.text import lower_if_text
from glowplug.formats import get_format
from glowplug.formats.search import check_method
from glowplug.ops.block import BlockFeatures
from glowplug.ops.limits import Limits
from glowplug.ops.spec import ACTIVATIONS

MAX_LAYERS = 1024
# Well above any model's largest size, which is its vocabulary.
MAX_SIZE = 2**22
PDL_MODES = ("auto", "on", "off")
# In `ModelShapes.features`, for layers outside the decoder's blocks, such as the head.
NOT_A_BLOCK = "these layers are not a decoder block"


def check_pdl(name: str, value: Any) -> str:
    """Return the one of `PDL_MODES` that `value` names. True means "on", and False "off"."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return check_choice(name, lower_if_text(value), PDL_MODES)


@dataclass(frozen=True)
class Settings:
    """The choices about how a model is served. All but `pdl` and `method` change its binaries.

    Each is a keyword of `warm_up`, a flag of `glowplug warmup` and `glowplug explain`, and a key in
    a profile's `[settings]`. Dtypes may be given by name, such as "fp16".

    Attributes:
        dtype: The dtype of activations.
        kv_dtype: The dtype of the KV cache, such as "fp8". None means `dtype`.
        page_size: The tokens in one page of the KV cache.
        activations: "quantized" always rounds activations to the weights' format, "a16" never
            does, and "auto" leaves it to the back end.
        fuse_projections: Join q, k and v into one GEMM, and gate and up into another.
        quantize: The format to give the weights of an unquantized model.
        tp: The number of ranks that the model is split over. Specs are those of one rank.
        expert_parallel: Each of the `tp` ranks holds some experts whole, not a slice of each.
            None does that only where a slice would be uneven, or would cut a block of scales.
            It is what a config or a profile gets if nothing is said.
        fuse: Run each decoder block whose features are known as a few fused kernels.
        quantize_head: The format to give the head, which `quantize` leaves alone.
        pdl: Whether a decode step uses programmatic dependent launch: "on" or True, "off" or
            False, or "auto", for only where it has passed a check on the GPU.
        method: How `quantize` and `quantize_head` choose scales: "max" or "search".
        ignore: Glob patterns of the modules that stay as they are, such as "*.down_proj". They
            need no binaries, and their decoder blocks are not fused.
        batch_invariant: Give a token's logits the same bits alone and in any batch, and in
            prefill, chunked prefill or decode, at a cost in speed.

    Raises:
        TypeError: A count is not an integer, or a flag is not a boolean.
        ValueError: A name is unknown, or a count is out of range.
    """

    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None
    page_size: int = 64
    activations: str = "auto"
    fuse_projections: bool = False
    quantize: str | None = None
    tp: int = 1
    expert_parallel: bool | None = False
    fuse: bool = True
    quantize_head: str | None = None
    pdl: str = "auto"
    method: str = "max"
    ignore: tuple[str, ...] = ()
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", check_dtype("dtype", self.dtype))
        if self.kv_dtype is not None:
            object.__setattr__(self, "kv_dtype", check_cache_dtype("kv_dtype", self.kv_dtype))
        check_count("page_size", self.page_size)
        activations = check_choice("activations", lower_if_text(self.activations), ACTIVATIONS)
        object.__setattr__(self, "activations", activations)
        check_flag("fuse_projections", self.fuse_projections)
        if self.quantize is not None:
            object.__setattr__(self, "quantize", get_format(self.quantize).name)
        check_count("tp", self.tp)
        if self.expert_parallel is not None:
            check_flag("expert_parallel", self.expert_parallel)
        check_flag("fuse", self.fuse)
        if self.quantize_head is not None:
            object.__setattr__(self, "quantize_head", get_format(self.quantize_head).name)
        object.__setattr__(self, "pdl", check_pdl("pdl", self.pdl))
        object.__setattr__(self, "method", check_method("method", self.method))
        object.__setattr__(self, "ignore", check_patterns("ignore", self.ignore))
        check_flag("batch_invariant", self.batch_invariant)


# A spec's field that has one of these names takes its value from the settings.
SETTING_NAMES = tuple(setting.name for setting in fields(Settings))


class Part(NamedTuple):
    """One of several matrices that a checkpoint stores joined along `n`. See `Shape.kv_heads`."""

    n: int
    kv_heads: int | None = None


@dataclass(frozen=True)
class Shape:
    """One layer, before the settings are applied.

    Attributes:
        name: What reports call it.
        op: Its key in `ops.SPECS`.
        fields: Arguments for the op's spec, without those that come from the settings.
        shard: For a GEMM, the size that tensor parallelism divides: "n" or "k".
        kv_heads: For a GEMM, the most pieces that `n` divides into. Further ranks hold copies.
        fuse: For a GEMM, the name under which `fuse_projections` joins it with others of its block.
        keep: The setting `quantize` leaves the layer alone.
        parts: For a GEMM that is stored as several joined, those. Each is sharded on its own.
        settings: Settings that hold for this layer, whatever the model's are.
        paths: What `ignore` matches: the path of its module in transformers' model, or several if
            the config cannot tell which. If there is none, as in a profile, it matches `name`.
    """

    name: str
    op: str
    fields: dict[str, Any]
    shard: str | None = None
    kv_heads: int | None = None
    fuse: str | None = None
    keep: bool = False
    parts: tuple[Part, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    paths: tuple[str, ...] = ()


def is_attention(shape: Shape) -> bool:
    """Whether a layer mixes tokens, and so keeps pages or a state in the model's one cache."""
    return shape.op in ("attention", "latent_attention", "delta_net")


@dataclass
class ModelShapes:
    """A whole model, before the settings are applied.

    Attributes:
        name: What reports call it.
        blocks: For each kind of block, how often it occurs and its layers. From a config, every
            block has an entry of its own, and a last entry holds the head.
        unsupported: For each part of the model that was left out, the reason.
        settings: The defaults that the file asks for.
        limits: The largest calls that the file asks warmup to prepare for.
        source: The file that error messages name.
        features: For each entry of `blocks`, what it computes between its layers, or else why the
            fused kernels are not known to match it.
        tied_head: The head's weight is the embedding's.
        kept: For each part that is left out on purpose, such as a vision tower, the reason.
        is_described: Its family is not in the table, so the shapes are those of the modules that
            transformers has built. Each has the exact path of its module.
        shared_attention: For each block that reads an earlier one's KV cache, that one's layer.
    """

    name: str
    blocks: list[tuple[int, list[Shape]]] = field(default_factory=list)
    unsupported: dict[str, str] = field(default_factory=dict)
    settings: Settings = field(default_factory=lambda: Settings(expert_parallel=None))
    limits: Limits = field(default_factory=Limits)
    source: str = ""
    features: list[BlockFeatures | str] = field(default_factory=list)
    tied_head: bool = False
    kept: dict[str, str] = field(default_factory=dict)
    is_described: bool = False
    shared_attention: list[Shape] = field(default_factory=list)


def features_unless_incomplete(
    features: BlockFeatures | str, left_out: dict[str, str]
) -> BlockFeatures | str:
    """Return `features`, or the reason for the first part of the block that is `left_out`."""
    if isinstance(features, str) or not left_out:
        return features
    part, reason = next(iter(left_out.items()))
    return f"{part}: {reason}"
