"""Read and write profiles: a model's shapes and serving sizes in TOML.

A layer may be of any op in `ops.SPECS`. `profile_schema.py` has the keys.
"""

from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from glowplug._util.checks import check_choice
from glowplug._util.files import check_version, data_folder, naming, read_mapping, replacing
from glowplug._util.schema import convert
from glowplug._util.text import lower_if_text
from glowplug.models.shapes import (
    MAX_LAYERS,
    MAX_SIZE,
    NOT_A_BLOCK,
    SETTING_NAMES,
    ModelShapes,
    Settings,
    Shape,
)
from glowplug.ops import SPECS, Spec
from glowplug.ops.limits import Limits

T = TypeVar("T")

VERSION = 1
# These are lengths of a sequence, not sizes of a weight, so `MAX_SIZE` does not apply.
_UNLIMITED_KEYS = ("window",)


def built_in_profiles() -> dict[str, Path]:
    """Return the profiles that ship with Glowplug, by name."""
    return {path.stem: path for path in sorted(data_folder("warmup").glob("*.toml"))}


def read_profile(path: Path) -> ModelShapes:
    """Read a profile. Any fault in it raises a `ValueError` that names the file."""
    from glowplug.models.profile_schema import Profile

    data = read_mapping(path)
    check_version(str(path), data.get("version"), VERSION)
    profile = convert(path, data, Profile)
    with naming(path):
        if sum(len(block.layers) for block in profile.blocks) > MAX_LAYERS:
            raise ValueError(f"more than the limit of {MAX_LAYERS} layers")
        model = ModelShapes(
            name=path.stem,
            settings=_construct(Settings, "settings", profile.settings),
            limits=_construct(Limits, "limits", profile.limits),
            source=str(path),
        )
        for block in profile.blocks:
            model.blocks.append((block.count, [_read_layer(table) for table in block.layers]))
            model.features.append(NOT_A_BLOCK)
    return model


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


def write_profile(path: Path, specs: Sequence[Spec], limits: Limits) -> None:
    """Write a profile that gives exactly these specs, whatever settings it is read with."""
    import tomlkit

    if len(specs) > MAX_LAYERS:
        raise ValueError(f"a profile cannot hold more than {MAX_LAYERS} layers")
    layers = tomlkit.array().multiline(True)
    for spec in specs:
        # An array turns a dict into an inline table, which puts each layer on one line.
        layers.append(_layer_table(spec))
    document = {"version": VERSION, "limits": asdict(limits), "blocks": [{"layers": layers}]}
    with replacing(path) as draft:
        draft.write_text(tomlkit.dumps(document), encoding="utf-8")


def _layer_table(spec: Spec) -> dict[str, Any]:
    """The spec is already as one rank runs it, so fix every setting that could change it again."""
    # TOML has no null. A key that is left out takes its default.
    values = {name: value for name, value in spec.to_dict().items() if value is not None}
    settings = {name: values.pop(name) for name in SETTING_NAMES if name in values}
    return {"op": spec.op, **values, "keep": True, "settings": {**settings, "tp": 1}}
