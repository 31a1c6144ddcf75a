"""Warmup profiles: a model's shapes and serving sizes in TOML. See `docs/models.md`."""

import json
from collections.abc import Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from glowplug._util.checks import check_choice, check_count, check_flag
from glowplug._util.files import check_table, check_version, data_folder, read_mapping, replacing
from glowplug.models.shapes import MAX_LAYERS, MAX_SIZE, ModelShapes, Settings, Shape, lower
from glowplug.ops import SPECS, Spec
from glowplug.ops.limits import Limits

VERSION = 1
_GEMM_HINTS = ("shard", "kv_heads", "fuse")


def built_in_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(data_folder("warmup").glob("*.toml"))}


def _names(kind: type) -> list[str]:
    return [each.name for each in fields(kind)]


def _list(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list) or not 0 < len(value) <= MAX_LAYERS:
        raise ValueError(f"{name} must be a list of 1 to {MAX_LAYERS} tables")
    return value


def _shape(entry: Any) -> Shape:
    op = check_choice("op", lower(check_table("a layer", entry).get("op")), SPECS)
    name = str(entry.get("name", op))
    own = [each for each in fields(SPECS[op]) if each.name not in _names(Settings)]
    hints = ("name", "op", "keep", "settings", *(_GEMM_HINTS if op == "gemm" else ()))
    check_table(name, entry, [*hints, *(each.name for each in own)])
    if missing := [f.name for f in own if f.default is MISSING and f.name not in entry]:
        raise ValueError(f"{name} lacks {missing[0]}")
    for key, value in entry.items():
        if type(value) is int and value > MAX_SIZE and key != "window":
            raise ValueError(f"{name:.60}: {key} is above the limit of {MAX_SIZE}")
    shard = lower(entry.get("shard"))
    settings = dict(
        check_table(f"{name:.60}: settings", entry.get("settings", {}), _names(Settings))
    )
    Settings(**settings)
    return Shape(
        name,
        op,
        {key: value for key, value in entry.items() if key not in hints},
        shard=None if shard is None else check_choice("shard", shard, ("n", "k")),
        kv_heads=check_count("kv_heads", entry["kv_heads"]) if "kv_heads" in entry else None,
        fuse=str(entry["fuse"]) if "fuse" in entry else None,
        keep=check_flag("keep", entry.get("keep", False)),
        settings=settings,
    )


def read_profile(path: Path) -> ModelShapes:
    data = read_mapping(path)
    check_version(str(path), data.get("version"), VERSION)
    try:
        check_table("the profile", data, ("version", "settings", "limits", "blocks"))
        settings = Settings(**check_table("settings", data.get("settings", {}), _names(Settings)))
        limits = Limits(**check_table("limits", data.get("limits", {}), _names(Limits)))
        blocks = []
        for block in _list("blocks", data.get("blocks")):
            check_table("a block", block, ("count", "layers"))
            shapes = [_shape(entry) for entry in _list("layers", block.get("layers"))]
            blocks.append((check_count("count", block.get("count", 1), 1, MAX_SIZE), shapes))
        if sum(len(shapes) for _, shapes in blocks) > MAX_LAYERS:
            raise ValueError(f"more than the limit of {MAX_LAYERS} layers")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
    return ModelShapes(path.stem, blocks, settings=settings, limits=limits, source=str(path))


def _toml(value: Any) -> str:
    if not isinstance(value, dict):
        return json.dumps(value)
    return "{ " + ", ".join(f"{k} = {_toml(v)}" for k, v in value.items() if v is not None) + " }"


def write_profile(path: Path, specs: Sequence[Spec], limits: Limits) -> None:
    """Write layers that no setting changes, since they are as one rank has run them."""
    if len(specs) > MAX_LAYERS:
        raise ValueError(f"a profile cannot hold more than {MAX_LAYERS} layers")
    lines = [f"version = {VERSION}", "", "[limits]"]
    lines += [f"{name} = {_toml(size)}" for name, size in vars(limits).items()]
    lines += ["", "[[blocks]]", "layers = ["]
    for spec in specs:
        values = spec.to_dict()
        settings = {name: values.pop(name) for name in _names(Settings) if name in values}
        layer = {"op": spec.op, **values, "keep": True, "settings": settings | {"tp": 1}}
        lines.append(f"  {_toml(layer)},")
    with replacing(path) as draft:
        draft.write_text("\n".join([*lines, "]", ""]))
