"""Apply settings to shapes: quantize, shard, fuse, and count equal layers."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from glowplug.formats import get_format
from glowplug.formats.base import ceil_div
from glowplug.models.shapes import ModelShapes, Settings, Shape, lower
from glowplug.ops import SPECS, GemmSpec, Spec
from glowplug.ops.limits import Limits


@dataclass(frozen=True)
class LayerGroup:
    """`count` layers of one spec, which go by `names` within their blocks."""

    names: tuple[str, ...]
    spec: Spec
    count: int


@dataclass(frozen=True)
class ModelSpecs:
    """One rank's layers. `unsupported` maps what is not among them to the reason."""

    name: str
    layers: tuple[LayerGroup, ...]
    unsupported: dict[str, str]
    limits: Limits


class _Unsupported(Exception):
    pass


def to_specs(model: ModelShapes, settings: Settings) -> ModelSpecs:
    counts: Counter[Spec] = Counter()
    names: dict[Spec, dict[str, None]] = {}
    unsupported = dict(model.unsupported)
    for repeats, shapes in model.blocks:
        block = []
        for shape in shapes:
            try:
                block.append((shape, _spec(shape, replace(settings, **shape.settings))))
            except _Unsupported as reason:
                if str(reason) not in (known := unsupported.get(shape.name, "")):
                    unsupported[shape.name] = f"{known}; {reason}".removeprefix("; ")
            except (OverflowError, TypeError, ValueError) as error:
                raise ValueError(f"{model.source or model.name}: {shape.name}: {error}") from error
        named = (
            _fused(block) if settings.fuse_projections else ((s.name, spec) for s, spec in block)
        )
        for name, spec in named:
            counts[spec] += repeats
            names.setdefault(spec, {})[name] = None
    layers = tuple(LayerGroup(tuple(names[spec]), spec, count) for spec, count in counts.items())
    return ModelSpecs(model.name, layers, unsupported, model.limits)


def _share(name: str, size: int, ranks: int) -> int:
    if size % ranks:
        raise ValueError(f"tp={ranks} does not divide {name}={size}")
    return size // ranks


def _kv_ranks(kv_heads: int, tp: int) -> int:
    """Return how many ranks hold different KV heads."""
    if kv_heads % tp and tp % kv_heads:
        raise ValueError(f"tp={tp} neither divides nor is a multiple of the {kv_heads} KV heads")
    return min(kv_heads, tp)


def _spec(shape: Shape, settings: Settings) -> Spec:
    tp = settings.tp
    spec: Any = SPECS[shape.op](**shape.fields, dtype=settings.dtype)
    if shape.op == "attention":
        return replace(
            spec,
            num_heads=_share("num_heads", spec.num_heads, tp),
            num_kv_heads=spec.num_kv_heads // _kv_ranks(spec.num_kv_heads, tp),
            page_size=settings.page_size,
            kv_dtype=settings.kv_dtype,
        )
    form = get_format(spec.format)
    if settings.quantize and not shape.keep:
        if form.quantized and form.name != settings.quantize:
            raise ValueError(f"cannot quantize to {settings.quantize}: it is already {form.name}")
        form = get_format(settings.quantize)
    changes: dict[str, Any] = {"format": form.name, "activations": settings.activations}
    if tp > 1 and shape.shard == "n":
        # A vocabulary that the ranks do not divide is padded.
        parts = shape.parts or [(spec.n, shape.kv_heads)]
        shares = [ceil_div(n, _kv_ranks(heads, tp) if heads else tp) for n, heads in parts]
        changes["n"] = sum(shares)
        cuts_blocks = changes["n"] < spec.n and any(n % form.block[0] for n in shares)
        changes["row_scales"] = spec.row_scales or cuts_blocks
    elif tp > 1 and shape.op == "moe" and settings.expert_parallel:
        changes["num_experts"] = _share("num_experts", spec.num_experts, tp)
        changes["global_experts"] = spec.global_experts or spec.num_experts
    elif tp > 1 and (shape.shard == "k" or shape.op == "moe"):
        name = "intermediate_size" if shape.op == "moe" else "k"
        size = changes[name] = _share(name, getattr(spec, name), tp)
        if size % form.block[1]:
            raise _Unsupported(
                f"tp={tp} leaves {name}={size}, which cuts {form.name}'s blocks of {form.block[1]}"
            )
    try:
        return replace(spec, **changes)
    except ValueError as error:
        raise _Unsupported(str(error)) from error


def _fused(block: list[tuple[Shape, Spec]]) -> Iterator[tuple[str, Spec]]:
    """Join the GEMMs of each `fuse` group, unless they differ in more than `n`."""
    for shape, spec in block:
        parts = [s for other, s in block if other.fuse == shape.fuse and isinstance(s, GemmSpec)]
        alike = {replace(part, n=1, row_scales=False) for part in parts}
        if shape.fuse is None or len(parts) < 2 or len(alike) != 1:
            yield shape.name, spec
        elif spec is parts[0]:
            rows = get_format(parts[0].format).block[0]
            ragged = any(p.row_scales for p in parts) or any(p.n % rows for p in parts[:-1])
            # Exporters give such parts one NVFP4 scale, but each its own in FP8. `quantize` shares.
            stored = lower(shape.fields.get("format"))
            mixed = parts[0].mixed_scales or stored == "fp8_tensor"
            n = sum(part.n for part in parts)
            yield shape.fuse, replace(parts[0], n=n, row_scales=ragged, mixed_scales=mixed)
