"""Read and write profiles: a model's shapes and serving sizes in TOML.

A layer may be of any op in `ops.SPECS`. `profile_schema.py` has the keys.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from glowplug._util.checks import check_choice
from glowplug._util.drafts import replacing
from glowplug._util.files import check_version, data_folder, naming, read_mapping
from glowplug._util.schema import convert
from glowplug._util.text import lower_if_text
from glowplug.models.roles import assemble_block, name_layers, ranks_of_layers
from glowplug.models.shapes import (
    MAX_LAYERS,
    MAX_SIZE,
    NOT_A_BLOCK,
    SETTING_NAMES,
    ModelShapes,
    Settings,
    Shape,
)
from glowplug.models.sharding import UnsupportedLayerError
from glowplug.models.specs import block_layers
from glowplug.ops import SPECS, AttentionSpec, Spec
from glowplug.ops.block import BlockFeatures, BlockSpec
from glowplug.ops.limits import Limits

T = TypeVar("T")

# Version 2 adds a block's `features`, and `tied_head`. A new setting needs no new version: it is
# optional, and a release that lacks it refuses the file and names the key.
VERSIONS = (1, 2)
# These are lengths of a sequence, not sizes of a weight, so `MAX_SIZE` does not apply.
_UNLIMITED_KEYS = ("window",)


def built_in_profiles() -> dict[str, Path]:
    """Return the profiles that ship with Glowplug, by name."""
    return {path.stem: path for path in sorted(data_folder("warmup").glob("*.toml"))}


def read_profile(path: Path) -> ModelShapes:
    """Read a profile. Any fault in it raises a `ValueError` that names the file."""
    from glowplug.models.profile_schema import Profile

    data = read_mapping(path)
    check_version(str(path), data.get("version"), *VERSIONS)
    profile = convert(path, data, Profile)
    with naming(path):
        if sum(len(block.layers) for block in profile.blocks) > MAX_LAYERS:
            raise ValueError(f"more than the limit of {MAX_LAYERS} layers")
        has_features = any(block.features is not None for block in profile.blocks)
        if profile.version == 1 and (has_features or profile.tied_head is not None):
            raise ValueError(f"{'features' if has_features else 'tied_head'} needs version = 2")
        settings = _construct(Settings, "settings", profile.settings)
        model = ModelShapes(
            name=path.stem,
            settings=replace(settings, expert_parallel=profile.settings.get("expert_parallel")),
            limits=_construct(Limits, "limits", profile.limits),
            source=str(path),
            tied_head=bool(profile.tied_head),
        )
        if len(model.settings.ignore) > MAX_LAYERS:
            raise ValueError(f"ignore has more than the limit of {MAX_LAYERS} patterns")
        for index, block in enumerate(profile.blocks):
            shapes = [_read_layer(table) for table in block.layers]
            model.blocks.append((block.count, shapes))
            with naming(f"blocks[{index}]"):
                model.features.append(_read_features(block.features, shapes))
    return model


def _read_features(table: dict[str, Any] | None, shapes: list[Shape]) -> BlockFeatures | str:
    """Return a block's features, once it is certain that its layers make up such a block."""
    if table is None:
        has_attention = any(shape.op == AttentionSpec.op for shape in shapes)
        return "the profile states no features" if has_attention else NOT_A_BLOCK
    values = {key: lower_if_text(value) for key, value in table.items()}
    features = _construct(BlockFeatures, "features", values)
    for fuse_projections in False, True:
        layers, left_out = block_layers(shapes, Settings(fuse_projections=fuse_projections))
        # What is only unsupported is no fault of the file's. `to_specs` reports it.
        with suppress(UnsupportedLayerError):
            if not left_out:
                assemble_block(features, layers)
    return features


def _construct(cls: type[T], name: str, table: dict[str, Any]) -> T:
    """Build a dataclass from the table `name`, whose keys must be fields of it."""
    from glowplug.models.profile_schema import arguments_schema

    convert(name, table, arguments_schema(cls))
    return cls(**table)


def _read_layer(table: dict[str, Any]) -> Shape:
    from glowplug.models.profile_schema import GemmLayer, layer_schema

    op = check_choice("op", lower_if_text(table.get("op")), SPECS)
    name = str(table.get("name", op))
    short_name = f"{name:.60}"
    layer = convert(short_name, table, layer_schema(SPECS[op]))
    for key, value in table.items():
        if isinstance(value, int) and value > MAX_SIZE and key not in _UNLIMITED_KEYS:
            raise ValueError(f"{short_name}: {key} is above the limit of {MAX_SIZE}")
    if "ignore" in layer.settings:
        raise ValueError(f"{short_name}: ignore belongs in the model's [settings]; see also keep")
    # Only to check them. They are applied on top of the model's settings later.
    _construct(Settings, f"{short_name}: settings", layer.settings)

    field_names = {field.name for field in fields(SPECS[op])}
    spec_fields = {key: value for key, value in table.items() if key in field_names}
    shape = Shape(name, op, spec_fields, keep=layer.keep, settings=layer.settings)
    if not isinstance(layer, GemmLayer):
        return shape
    shard = None if layer.shard is None else check_choice("shard", layer.shard.lower(), ("n", "k"))
    fuse = None if layer.fuse is None else str(layer.fuse)
    return replace(shape, shard=shard, kv_heads=layer.kv_heads, fuse=fuse)


def write_profile(path: Path, specs: Sequence[Spec | BlockSpec], limits: Limits) -> None:
    """Write a profile that gives exactly these layers and blocks, with the blocks' layers.

    No setting changes them, except that `fuse=False` leaves only the layers, and that
    `batch_invariant=True` gives their invariant forms. Without a block the file is of version 1,
    which older releases read too.
    """
    import tomlkit

    blocks = [spec for spec in specs if isinstance(spec, BlockSpec)]
    in_blocks = {layer for block in blocks for layer in block.layers}
    layers = [spec for spec in specs if isinstance(spec, Spec) and spec not in in_blocks]
    if len(layers) + sum(len(block.layers) for block in blocks) > MAX_LAYERS:
        raise ValueError(f"a profile cannot hold more than {MAX_LAYERS} layers")

    tables = [_block_table(block) for block in blocks]
    if layers or not blocks:
        tables.append({"layers": _one_per_line(map(_layer_table, layers))})
    document = {"version": 2 if blocks else 1, "limits": asdict(limits), "blocks": tables}
    with replacing(path) as draft:
        draft.write_text(tomlkit.dumps(document), encoding="utf-8")


def _block_table(block: BlockSpec) -> dict[str, Any]:
    ranks = ranks_of_layers(block)
    layers = [
        {"name": name, **_summed_over(_layer_table(spec), ranks.get(name, 1))}
        for name, spec in name_layers(block)
    ]
    return {"layers": _one_per_line(layers), "features": _without_none(asdict(block.features))}


def _summed_over(table: dict[str, Any], ranks: int) -> dict[str, Any]:
    """Return the table of the whole layer that `ranks` ranks split into this one.

    That is how a profile says that a block adds up the layer's result over ranks.
    """
    if ranks == 1:
        return table
    settings = table["settings"] | {"tp": ranks}
    if table["op"] == "gemm":
        return table | {"k": table["k"] * ranks, "shard": "k", "settings": settings}
    settings["expert_parallel"] = "global_experts" in table
    size = "num_experts" if settings["expert_parallel"] else "intermediate_size"
    return table | {size: table[size] * ranks, "settings": settings}


def _one_per_line(tables: Iterable[dict[str, Any]]) -> Any:
    import tomlkit

    array = tomlkit.array().multiline(True)
    for table in tables:
        # An array turns a dict into an inline table.
        array.append(table)
    return array


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    """TOML has no null. A key that is left out takes its default."""
    return {name: value for name, value in values.items() if value is not None}


def _layer_table(spec: Spec) -> dict[str, Any]:
    """The spec is already as one rank runs it, so fix every setting that could change it again."""
    values = _without_none(spec.to_dict())
    settings = {name: values.pop(name) for name in SETTING_NAMES if name in values}
    return {"op": spec.op, **values, "keep": True, "settings": {**settings, "tp": 1}}
