"""Apply settings to shapes: quantize, shard, fuse, and count equal layers."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from glowplug.formats import get_format
from glowplug.models.shapes import SETTING_NAMES, ModelShapes, Settings, Shape
from glowplug.models.sharding import UnsupportedLayerError, sharded_fields
from glowplug.ops import SPECS, GemmSpec, Spec
from glowplug.ops.limits import Limits
from glowplug.ops.spec import WeightedSpec


@dataclass(frozen=True)
class LayerGroup:
    """`count` layers that have the same spec. `names` are their names within their blocks."""

    names: tuple[str, ...]
    spec: Spec
    count: int


@dataclass(frozen=True)
class ModelSpecs:
    """One rank's layers. `unsupported` gives the reason for each part that is not among them."""

    name: str
    layers: tuple[LayerGroup, ...]
    unsupported: dict[str, str]
    limits: Limits


def to_specs(model: ModelShapes, settings: Settings) -> ModelSpecs:
    """Return the layers that one rank runs. Settings that do not fit raise `ValueError`."""
    counts: Counter[Spec] = Counter()
    names: defaultdict[Spec, list[str]] = defaultdict(list)
    unsupported = dict(model.unsupported)
    for repeats, shapes in model.blocks:
        layers = []
        for shape in shapes:
            try:
                layers.append((shape, _to_spec(shape, replace(settings, **shape.settings))))
            except UnsupportedLayerError as reason:
                _add_reason(unsupported, shape.name, str(reason))
            except (OverflowError, TypeError, ValueError) as error:
                raise ValueError(f"{model.source or model.name}: {shape.name}: {error}") from error

        if settings.fuse_projections:
            named_specs = list(_fuse_projections(layers))
        else:
            named_specs = [(shape.name, spec) for shape, spec in layers]
        for name, spec in named_specs:
            counts[spec] += repeats
            if name not in names[spec]:
                names[spec].append(name)
    groups = tuple(LayerGroup(tuple(names[spec]), spec, count) for spec, count in counts.items())
    return ModelSpecs(model.name, groups, unsupported, model.limits)


def _add_reason(unsupported: dict[str, str], name: str, reason: str) -> None:
    if name not in unsupported:
        unsupported[name] = reason
    elif reason not in unsupported[name]:
        unsupported[name] += f"; {reason}"


def _to_spec(shape: Shape, settings: Settings) -> Spec:
    spec_type = SPECS[shape.op]
    spec = spec_type(**shape.fields, **_fields_from_settings(spec_type, settings))

    changes: dict[str, Any] = {}
    if isinstance(spec, WeightedSpec) and settings.quantize and not shape.keep:
        if get_format(spec.format).quantized and spec.format != settings.quantize:
            raise ValueError(f"cannot quantize to {settings.quantize}: it is already {spec.format}")
        changes["format"] = settings.quantize
    changes |= sharded_fields(shape, spec, settings, format=changes.get("format"))
    try:
        return replace(spec, **changes)
    except ValueError as error:
        # The layer is valid as the file has it, so it is the settings that it cannot take.
        raise UnsupportedLayerError(str(error)) from error


def _fields_from_settings(spec_type: type[Spec], settings: Settings) -> dict[str, Any]:
    """Return the settings that are fields of this spec too, such as `dtype` and `page_size`."""
    names = [field.name for field in fields(spec_type) if field.name in SETTING_NAMES]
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
