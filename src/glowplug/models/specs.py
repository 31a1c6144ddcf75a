"""Apply settings to shapes: quantize, shard, fuse, and count equal layers and blocks."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any

from glowplug._util.files import naming
from glowplug.formats import get_format
from glowplug.models.ignoring import split_off_ignored
from glowplug.models.latent import NOT_BATCH_INVARIANT
from glowplug.models.roles import HEAD, assemble_block, with_ranks
from glowplug.models.shapes import (
    NOT_A_BLOCK,
    SETTING_NAMES,
    ModelShapes,
    Settings,
    Shape,
    features_unless_incomplete,
)
from glowplug.models.sharding import UnsupportedLayerError, needs_whole_input, sharded_fields
from glowplug.ops import SPECS, GemmSpec, LatentAttentionSpec, Spec
from glowplug.ops.block import BlockFeatures, BlockSpec
from glowplug.ops.limits import Limits
from glowplug.ops.spec import WeightedSpec
from glowplug.ops.torch_ops import TorchOpsSpec

# What reports call the group of a batch-invariant model's `TorchOpsSpec`.
TORCH_OPS = "norms, routers and dense layers"


@dataclass(frozen=True)
class LayerGroup:
    """`count` layers that have the same spec. `names` are their names within their blocks."""

    names: tuple[str, ...]
    spec: Spec
    count: int


@dataclass(frozen=True)
class BlockGroup:
    """`count` decoder blocks that have the same spec. Their layers are in `LayerGroup`s too."""

    spec: BlockSpec
    count: int


@dataclass(frozen=True)
class ModelSpecs:
    """One rank's layers, and the decoder blocks that they make up.

    Attributes:
        unsupported: For each part of the model that is not among the layers, the reason.
        blocks: The blocks to fuse. A back end may still refuse one.
        unfused: For each reason that keeps blocks out of `blocks`, how many they are.
        tied_head: The checkpoint's head has the embedding's weight.
        norm_bytes: The weights of the norms, as far as the blocks' features are known.
        ignored: The layers that the setting `ignore` leaves to torch. They are not in `layers`.
        kept: For each part that is left out on purpose, such as a vision tower, the reason.
        shared_attention: For each block that reads an earlier one's KV cache, that one's spec.
    """

    name: str
    layers: tuple[LayerGroup, ...]
    unsupported: dict[str, str]
    limits: Limits
    blocks: tuple[BlockGroup, ...] = ()
    unfused: dict[str, int] = field(default_factory=dict)
    tied_head: bool = False
    norm_bytes: int = 0
    ignored: tuple[LayerGroup, ...] = ()
    kept: dict[str, str] = field(default_factory=dict)
    shared_attention: tuple[Spec, ...] = ()


def to_specs(model: ModelShapes, settings: Settings) -> ModelSpecs:
    """Return the layers that one rank runs. Settings that do not fit raise `ValueError`."""
    _check_head(model, settings)
    all_layers, all_ignored = _LayerTally(), _LayerTally()
    # Each block's spec, or the reason why it has none.
    blocks: Counter[BlockSpec | str] = Counter()
    unsupported = dict(model.unsupported)
    entries = zip(
        model.blocks, model.features, split_off_ignored(model, settings.ignore), strict=True
    )
    for (repeats, _), features, (shapes, ignored) in entries:
        with naming(model.source or model.name):
            layers, left_out = block_layers(shapes, settings)
            dense_layers, _ = block_layers(ignored, settings)
        for name, reason in left_out.items():
            _add_reason(unsupported, name, reason)
        all_layers.add(layers, repeats)
        all_ignored.add(dense_layers, repeats)
        if features != NOT_A_BLOCK:
            missing = left_out | {shape.name: "the setting ignore names it" for shape in ignored}
            block = _block_spec(features_unless_incomplete(features, missing), layers)
            if settings.tp > 1 and any(map(needs_whole_input, shapes)):
                block = "with act-order, ranks gather the inputs of its o_proj or down_proj"
            blocks[_with_ranks(block, shapes, settings)] += repeats

    if settings.batch_invariant and all_layers.groups():
        all_layers.add([(TORCH_OPS, TorchOpsSpec(dtype=settings.dtype))], repeats=1)

    known = tuple(BlockGroup(key, n) for key, n in blocks.items() if isinstance(key, BlockSpec))
    unfused = {key: n for key, n in blocks.items() if isinstance(key, str)}
    if known and not settings.fuse:
        unfused["the setting fuse is off"] = sum(group.count for group in known)
    shared_attention, _ = block_layers(model.shared_attention, settings)
    return ModelSpecs(
        name=model.name,
        layers=all_layers.groups(),
        unsupported=unsupported,
        limits=model.limits,
        blocks=known if settings.fuse else (),
        unfused=unfused,
        tied_head=model.tied_head,
        norm_bytes=_norm_bytes(known),
        ignored=all_ignored.groups(),
        kept=model.kept,
        shared_attention=tuple(spec for _, spec in shared_attention),
    )


class _LayerTally:
    """Counts the layers that have equal specs, and keeps their names."""

    def __init__(self) -> None:
        self._counts: Counter[Spec] = Counter()
        self._names: defaultdict[Spec, list[str]] = defaultdict(list)

    def add(self, layers: list[tuple[str, Spec]], repeats: int) -> None:
        for name, spec in layers:
            self._counts[spec] += repeats
            if name not in self._names[spec]:
                self._names[spec].append(name)

    def groups(self) -> tuple[LayerGroup, ...]:
        counts = self._counts.items()
        return tuple(LayerGroup(tuple(self._names[spec]), spec, count) for spec, count in counts)


def block_layers(
    shapes: list[Shape], settings: Settings
) -> tuple[list[tuple[str, Spec]], dict[str, str]]:
    """Return a block's layers by name, and the reason for each that the settings leave out."""
    layers = []
    left_out: dict[str, str] = {}
    for shape in shapes:
        try:
            layers.append((shape, _to_spec(shape, replace(settings, **shape.settings))))
        except UnsupportedLayerError as reason:
            _add_reason(left_out, shape.name, str(reason))
        except (OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"{shape.name}: {error}") from error
    if settings.fuse_projections:
        return list(_fuse_projections(layers)), left_out
    return [(shape.name, spec) for shape, spec in layers], left_out


def _block_spec(features: BlockFeatures | str, layers: list[tuple[str, Spec]]) -> BlockSpec | str:
    if isinstance(features, str):
        return features
    try:
        return assemble_block(features, layers)
    except (UnsupportedLayerError, ValueError) as error:
        return str(error)


def _with_ranks(block: BlockSpec | str, shapes: list[Shape], settings: Settings) -> BlockSpec | str:
    """Say over how many ranks each half of a block sums its result."""
    if isinstance(block, str):
        return block
    ranks = {
        shape.name: replace(settings, **shape.settings).tp
        for shape in shapes
        if shape.shard == "k" or shape.op == "moe"
    }
    return with_ranks(block, ranks)


def _norm_bytes(groups: tuple[BlockGroup, ...]) -> int:
    """Count the norms of these blocks, and the one that follows the last block."""
    if not groups:
        return 0
    total = groups[-1].spec.hidden_size * groups[-1].spec.dtype.itemsize
    for group in groups:
        block = group.spec
        values = (4 if block.features.post_norms else 2) * block.hidden_size
        if block.features.qk_norm:
            values += 2 * block.attention.head_dim
        total += group.count * values * block.dtype.itemsize
    return total


def _check_head(model: ModelShapes, settings: Settings) -> None:
    """Raise if `quantize_head` has no head to act on."""
    shapes = [shape for _, block in model.blocks for shape in block]
    if settings.quantize_head is None or any(shape.name == HEAD for shape in shapes):
        return
    # A profile of saved misses fixes the settings of every layer, and takes none from outside.
    if not all(shape.settings for shape in shapes):
        reason = model.unsupported.get(HEAD, f"no layer is named {HEAD}")
        raise ValueError(f"{model.source or model.name}: cannot quantize the head: {reason}")


def _add_reason(unsupported: dict[str, str], name: str, reason: str) -> None:
    if name not in unsupported:
        unsupported[name] = reason
    elif reason not in unsupported[name]:
        unsupported[name] += f"; {reason}"


def _to_spec(shape: Shape, settings: Settings) -> Spec:
    spec_type = SPECS[shape.op]
    if settings.batch_invariant and spec_type is LatentAttentionSpec:
        raise UnsupportedLayerError(NOT_BATCH_INVARIANT)
    spec = spec_type(**shape.fields, **_fields_from_settings(spec_type, settings))

    changes: dict[str, Any] = {}
    format = _format_to_give(shape, settings)
    if isinstance(spec, WeightedSpec) and format is not None:
        if get_format(spec.format).quantized and spec.format != format:
            raise ValueError(f"cannot quantize to {format}: it is already {spec.format}")
        changes["format"] = format
    changes |= sharded_fields(shape, spec, settings, format=changes.get("format"))
    if isinstance(spec, GemmSpec) and format is None and _stays_in_torch(shape, spec):
        # It is no layer of Glowplug's. The kernels of `TorchOpsSpec` make it batch invariant.
        changes["batch_invariant"] = False
    try:
        return replace(spec, **changes)
    except ValueError as error:
        # The layer is valid as the file has it, so it is the settings that it cannot take.
        raise UnsupportedLayerError(str(error)) from error


def _stays_in_torch(shape: Shape, spec: GemmSpec) -> bool:
    """Whether a transformers model keeps this layer as it is, as it does a dense head."""
    has_own_setting = "batch_invariant" in shape.settings
    return shape.keep and not get_format(spec.format).quantized and not has_own_setting


def _format_to_give(shape: Shape, settings: Settings) -> str | None:
    if shape.name == HEAD and settings.quantize_head is not None:
        return settings.quantize_head
    return None if shape.keep else settings.quantize


def _fields_from_settings(spec_type: type[Spec], settings: Settings) -> dict[str, Any]:
    """Return the settings that are fields of this spec too, such as `dtype` and `page_size`."""
    names = [each.name for each in fields(spec_type) if each.name in SETTING_NAMES]
    return {name: getattr(settings, name) for name in names}


def _fuse_projections(layers: list[tuple[Shape, Spec]]) -> Iterator[tuple[str, Spec]]:
    """Yield a block's layers by name. GEMMs with the same `fuse` become one, if they can."""
    groups: defaultdict[str | None, list[GemmSpec]] = defaultdict(list)
    for shape, spec in layers:
        if isinstance(spec, GemmSpec):
            groups[shape.fuse].append(spec)

    fused: set[str] = set()
    for shape, spec in layers:
        if shape.fuse is None or not _can_join(groups[shape.fuse]):
            yield shape.name, spec
        elif shape.fuse not in fused:
            fused.add(shape.fuse)
            yield shape.fuse, _join(groups[shape.fuse], stored_format=shape.fields.get("format"))


def _can_join(parts: list[GemmSpec]) -> bool:
    """Whether there are several parts, which differ only in their rows."""
    without_rows = {replace(part, n=1, row_scales=False) for part in parts}
    return len(parts) > 1 and len(without_rows) == 1


def _join(parts: list[GemmSpec], stored_format: str | None) -> GemmSpec:
    """Return the spec of the weight that `QuantizedWeight.cat` makes of these parts.

    `stored_format` is their format in the checkpoint, or None if they are unquantized there.
    """
    first = parts[0]
    block_rows = get_format(first.format).block[0]
    ends_inside_a_block = any(part.n % block_rows for part in parts[:-1])
    # Parts that `quantize` makes share one global scale. Parts from a checkpoint may not.
    stored_with_mixed_scales = (
        stored_format is not None and get_format(stored_format).exported_with_mixed_scales
    )
    return replace(
        first,
        n=sum(part.n for part in parts),
        row_scales=ends_inside_a_block or any(part.row_scales for part in parts),
        mixed_scales=first.mixed_scales or stored_with_mixed_scales,
    )
