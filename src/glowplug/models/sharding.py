"""What one rank holds of a layer under tensor parallelism or expert parallelism."""

from typing import Any, NamedTuple

from glowplug._util.integers import ceil_div
from glowplug.formats import Format, get_format
from glowplug.models.shapes import Part, Settings, Shape
from glowplug.ops import AttentionSpec, GemmSpec, LatentAttentionSpec, MoeSpec, Spec
from glowplug.ops.spec import WeightedSpec
from glowplug.parallel.shards import RowSplit


class UnsupportedLayerError(Exception):
    """A layer cannot run under these settings. It is reported, and the rest of the model kept."""


class Heads(NamedTuple):
    """The numbers of heads of one attention layer."""

    num_heads: int
    num_kv_heads: int


def sharded_fields(
    shape: Shape, spec: Spec, settings: Settings, format: str | None
) -> dict[str, Any]:
    """Return the fields of `spec` that differ on one of `settings.tp` ranks.

    `format` is the one that the layer's weights end up in, if it has any. Every rank holds the
    whole of a layer whose op has no rule here.
    """
    if settings.tp == 1:
        return {}
    if isinstance(spec, AttentionSpec):
        return split_heads(Heads(spec.num_heads, spec.num_kv_heads), settings.tp)._asdict()
    if isinstance(spec, LatentAttentionSpec):
        # Every rank keeps the whole cache, which its heads share.
        return {"num_heads": _divide("num_heads", spec.num_heads, settings.tp)}
    if isinstance(spec, GemmSpec):
        return _shard_gemm(shape, spec, settings.tp, _final_codec(spec, format))
    if isinstance(spec, MoeSpec):
        return _shard_moe(spec, settings, _final_codec(spec, format))
    return {}


def _final_codec(spec: WeightedSpec, format: str | None) -> Format:
    return spec.codec if format is None or format == spec.format else get_format(format)


def split_heads(heads: Heads, tp: int) -> Heads:
    """Return how many heads one of `tp` ranks holds."""
    return Heads(
        num_heads=_divide("num_heads", heads.num_heads, tp),
        num_kv_heads=heads.num_kv_heads // _distinct_ranks(heads.num_kv_heads, tp),
    )


def needs_whole_input(shape: Shape) -> bool:
    """Whether a GEMM whose `shard` is "k" is split by outputs instead.

    Act-order scatters a group's columns over all inputs, so no slice of those has whole groups.
    """
    return shape.shard == "k" and bool(shape.fields.get("act_order"))


def split_rows(shape: Shape, tp: int) -> RowSplit:
    """Return how `tp` ranks share the rows of a GEMM that is split by outputs."""
    parts = shape.parts or [Part(shape.fields["n"], shape.kv_heads)]
    pieces = [_distinct_ranks(part.kv_heads, tp) if part.kv_heads else tp for part in parts]
    return RowSplit(
        whole_parts=tuple(part.n for part in parts),
        # A size that the ranks do not divide, such as a vocabulary, is padded.
        own_parts=tuple(ceil_div(part.n, count) for part, count in zip(parts, pieces, strict=True)),
        pieces=tuple(pieces),
    )


def _shard_gemm(shape: Shape, spec: GemmSpec, tp: int, codec: Format) -> dict[str, Any]:
    if shape.shard is None:
        return {}
    if needs_whole_input(shape):
        # The layers before it still give each rank an equal slice.
        _divide("k", spec.k, tp)
    elif shape.shard == "k":
        return {"k": _divide_inputs("k", spec, tp, codec)}
    split = split_rows(shape, tp)
    return {"n": sum(split.own_parts), "row_scales": spec.row_scales or cuts_blocks(split, codec)}


def cuts_blocks(split: RowSplit, codec: Format) -> bool:
    """Whether a rank's rows may start or end inside a block of scales."""
    block_rows = codec.block[0]
    is_split = split.own_parts != split.whole_parts
    return is_split and any(rows % block_rows for rows in split.own_parts)


def _shard_moe(spec: MoeSpec, settings: Settings, codec: Format) -> dict[str, Any]:
    if _splits_by_expert(spec, settings, codec):
        return {
            "num_experts": _divide("num_experts", spec.num_experts, settings.tp),
            "global_experts": spec.global_experts or spec.num_experts,
        }
    size = _divide_inputs("intermediate_size", spec, settings.tp, codec)
    return {"intermediate_size": size}


def _splits_by_expert(spec: MoeSpec, settings: Settings, codec: Format) -> bool:
    """Unless the settings say, split by width where that works: all ranks then have equal work."""
    if settings.expert_parallel is not None:
        return settings.expert_parallel
    width_divides = spec.intermediate_size % (settings.tp * codec.column_step) == 0
    return (spec.act_order or not width_divides) and spec.num_experts % settings.tp == 0


def _divide(name: str, size: int, tp: int) -> int:
    if size % tp:
        raise ValueError(f"tp={tp} does not divide {name}={size}")
    return size // tp


def _divide_inputs(name: str, spec: WeightedSpec, tp: int, codec: Format) -> int:
    """Divide the K of a product, which is the field `name`. A block of scales cannot be split."""
    share = _divide(name, getattr(spec, name), tp)
    if spec.act_order:
        raise UnsupportedLayerError(
            f"tp={tp} cuts {codec.name}'s groups, which act-order scatters over all of {name}"
        )
    block_columns = codec.column_step
    if share % block_columns:
        raise UnsupportedLayerError(
            f"tp={tp} leaves {name}={share}, which cuts {codec.name}'s blocks of {block_columns}"
        )
    return share


def _distinct_ranks(kv_heads: int, tp: int) -> int:
    """Return how many ranks hold different KV heads. Any further ranks hold copies."""
    if kv_heads % tp and tp % kv_heads:
        raise ValueError(f"tp={tp} neither divides nor is a multiple of the {kv_heads} KV heads")
    return min(kv_heads, tp)
