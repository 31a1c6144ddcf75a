"""What one rank holds of a layer under tensor parallelism or expert parallelism."""

from typing import Any

from glowplug._util.integers import ceil_div
from glowplug.formats import Format, get_format
from glowplug.models.shapes import Part, Settings, Shape
from glowplug.ops import AttentionSpec, GemmSpec, MoeSpec, Spec


class UnsupportedLayerError(Exception):
    """A layer cannot run under these settings. It is reported, and the rest of the model kept."""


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
        return _shard_attention(spec, settings.tp)
    if isinstance(spec, GemmSpec):
        return _shard_gemm(shape, spec, settings.tp, get_format(format or spec.format))
    if isinstance(spec, MoeSpec):
        return _shard_moe(spec, settings, get_format(format or spec.format))
    return {}


def _shard_attention(spec: AttentionSpec, tp: int) -> dict[str, Any]:
    return {
        "num_heads": _divide("num_heads", spec.num_heads, tp),
        "num_kv_heads": spec.num_kv_heads // _distinct_ranks(spec.num_kv_heads, tp),
    }


def _shard_gemm(shape: Shape, spec: GemmSpec, tp: int, codec: Format) -> dict[str, Any]:
    if shape.shard == "k":
        return {"k": _divide_inputs("k", spec.k, tp, codec)}
    if shape.shard != "n":
        return {}
    rows_of_parts = []
    for part in shape.parts or [Part(spec.n, shape.kv_heads)]:
        pieces = _distinct_ranks(part.kv_heads, tp) if part.kv_heads else tp
        # A size that the ranks do not divide, such as a vocabulary, is padded.
        rows_of_parts.append(ceil_div(part.n, pieces))
    n = sum(rows_of_parts)
    block_rows = codec.block[0]
    cuts_blocks = n < spec.n and any(rows % block_rows for rows in rows_of_parts)
    return {"n": n, "row_scales": spec.row_scales or cuts_blocks}


def _shard_moe(spec: MoeSpec, settings: Settings, codec: Format) -> dict[str, Any]:
    if settings.expert_parallel:
        return {
            "num_experts": _divide("num_experts", spec.num_experts, settings.tp),
            "global_experts": spec.global_experts or spec.num_experts,
        }
    size = _divide_inputs("intermediate_size", spec.intermediate_size, settings.tp, codec)
    return {"intermediate_size": size}


def _divide(name: str, size: int, tp: int) -> int:
    if size % tp:
        raise ValueError(f"tp={tp} does not divide {name}={size}")
    return size // tp


def _divide_inputs(name: str, size: int, tp: int, codec: Format) -> int:
    """Divide the K of a product. A block of scales cannot be split along K."""
    share = _divide(name, size, tp)
    block_columns = codec.block[1]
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
