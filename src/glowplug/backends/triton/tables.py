"""Variant tables: `kernels/sm<arch>.toml`, or a user's own. `docs/kernels.md` has the format."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from glowplug._util.checks import check_choice, check_count, check_flag
from glowplug._util.files import check_table, check_version, data_folder, read_mapping
from glowplug.formats import FORMATS

VERSION = 1
TABLES_VARIABLE = "GLOWPLUG_TABLES"
MAX_VARIANTS = 16

_SECTION_KEYS = ("a16", "quantized", "quantize_above", "measured_on")
_TILES = (16, 32, 64, 128, 256)
# A tile of weights lies within one 128 x 128 tile of the layout, and FP4 needs 64 along K.
_WEIGHTED = {"block_m": _TILES, "block_n": _TILES[:-1], "block_k": (64, 128)}
_LAUNCH = {"warps": (1, 2, 4, 8, 16), "stages": tuple(range(1, 10))}
_FILL = {"programs_per_sm": (1, 2, 3, 4, 6, 8, 12, 16)}
_FLAG = (False, True)
# Per op, the keys of a variant and the values that each may take.
CHOICES: dict[str, dict[str, tuple[int, ...]]] = {
    "gemm": {**_WEIGHTED, **_LAUNCH, "swap": _FLAG, "split_k": _FLAG, **_FILL},
    "moe": {**_WEIGHTED, **_LAUNCH, "swap": _FLAG},
    "attention": {"block_m": _TILES, "block_n": _TILES, **_LAUNCH, **_FILL},
}


@dataclass(frozen=True)
class Variant:
    """One way to tile a kernel, for sizes up to `up_to`. `down` tiles MoE's second product."""

    block_m: int
    block_n: int
    warps: int
    stages: int
    block_k: int = 128
    swap: bool = False
    split_k: bool = False
    programs_per_sm: int = 2
    up_to: int | None = None
    down: "Variant | None" = None

    def __str__(self) -> str:
        return _inline(self, {f.name: f.default for f in fields(self)})


@dataclass(frozen=True)
class Section:
    """`lists` is `a16` and `quantized`, or for attention `decode` and `prefill`.

    `auto` quantizes activations above `quantize_above`. `measured_on` is None for a guess.
    """

    lists: Mapping[str, tuple[Variant, ...]]
    quantize_above: int = 0
    measured_on: str | None = None


@dataclass(frozen=True)
class Table:
    """Sections by name: `gemm.<format>`, `moe.<format>` and `attention`."""

    arch: int
    sections: Mapping[str, Section]

    @property
    def measured(self) -> bool:
        return all(section.measured_on for section in self.sections.values())

    def with_section(self, name: str, section: Section) -> "Table":
        return replace(self, sections={**self.sections, name: section})

    def to_toml(self) -> str:
        lines = [f"version = {VERSION}", f"arch = {self.arch}"]
        lines.append(f"measured = {json.dumps(self.measured)}")
        for name, section in self.sections.items():
            lines += ["", f"[{name}]"]
            if section.measured_on:
                lines.append(f"measured_on = {json.dumps(section.measured_on, ensure_ascii=False)}")
            if section.quantize_above:
                lines.append(f"quantize_above = {section.quantize_above}")
            for kind, variants in section.lists.items():
                lines += [f"{kind} = [", *(f"  {variant}," for variant in variants), "]"]
        return "\n".join(lines) + "\n"


def _inline(variant: Variant, implied: Mapping[str, Any]) -> str:
    """Write a variant as a TOML inline table, leaving out the values that are `implied`."""
    values = {"up_to": variant.up_to, **vars(variant), "down": None}
    items = [f"{k} = {json.dumps(v)}" for k, v in values.items() if v not in (None, implied[k])]
    if variant.down is not None:
        items.append(f"down = {_inline(variant.down, vars(variant))}")
    return f"{{ {', '.join(items)} }}"


def _settings(name: str, row: Mapping[str, Any], op: str) -> dict[str, Any]:
    values = {key: value for key, value in row.items() if key in CHOICES[op]}
    for key, value in values.items():
        choices = CHOICES[op][key]
        if type(value) is not type(choices[0]) or value not in choices:
            allowed = ", ".join(map(json.dumps, choices))
            raise ValueError(f"{name}.{key} must be one of {allowed}, got {value!r:.40}")
    return values


def _variant(name: str, row: Any, op: str) -> Variant:
    check_table(name, row, [*CHOICES[op], "up_to", *["down"] * (op == "moe")])
    if missing := [f.name for f in fields(Variant) if f.default is MISSING and f.name not in row]:
        raise ValueError(f"{name} lacks {missing[0]}")
    variant, down = Variant(**_settings(name, row, op)), None
    if "down" in row:
        # Both products run on the same tiles of routes.
        keys = [key for key in CHOICES[op] if key != "block_m"]
        changes = check_table(f"{name}.down", row["down"], keys)
        down = replace(variant, **_settings(f"{name}.down", changes, op))
    up_to = check_count(f"{name}.up_to", row["up_to"]) if "up_to" in row else None
    return replace(variant, up_to=up_to, down=down)


def _variants(name: str, rows: Any, op: str) -> tuple[Variant, ...]:
    if not isinstance(rows, list) or not 0 < len(rows) <= MAX_VARIANTS:
        raise ValueError(f"{name} must be a list of 1 to {MAX_VARIANTS} variants")
    variants = tuple(_variant(f"{name}[{index}]", row, op) for index, row in enumerate(rows))
    ends = [variant.up_to for variant in variants[:-1]]
    if variants[-1].up_to is not None or ends != sorted({end for end in ends if end}):
        raise ValueError(f"{name}: up_to must rise, and only the last variant goes without it")
    return variants


def _section(name: str, entry: Any) -> Section:
    op = name.partition(".")[0]
    kinds = ("decode", "prefill") if op == "attention" else ("a16", "quantized")
    check_table(name, entry, [*kinds, "measured_on", *["quantize_above"] * (op != "attention")])
    wanted = [kind for kind in kinds if kind in entry or kind != "quantized"]
    measured_on = entry.get("measured_on")
    if not isinstance(measured_on, str | None):
        raise ValueError(f"{name}.measured_on must be text")
    return Section(
        {kind: _variants(f"{name}.{kind}", entry.get(kind), op) for kind in wanted},
        check_count(f"{name}.quantize_above", entry.get("quantize_above", 0), minimum=0),
        measured_on,
    )


def _entries(data: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for op in ("gemm", "moe"):
        entries = check_table(op, data.get(op, {}), FORMATS)
        for form, entry in entries.items():
            if isinstance(entry, dict) and "like" in entry:
                other = entries[check_choice(f"{op}.{form}.like", entry["like"], entries)]
                entry = {**check_table(f"{op}.{entry['like']}", other, _SECTION_KEYS), **entry}
                del entry["like"]
            yield f"{op}.{form}", entry
    if "attention" in data:
        yield "attention", data["attention"]


def read_table(path: Path) -> Table:
    data = read_mapping(path)
    check_version(str(path), data.get("version"), VERSION)
    try:
        check_table("the table", data, ("version", "arch", "measured", "extends", *CHOICES))
        arch = check_count("arch", data.get("arch"))
        sections = {name: _section(name, entry) for name, entry in _entries(data)}
        if check_flag("measured", data.get("measured", False)):
            _require_measured_on(sections)
        if "extends" in data:
            names = {f"sm{known}": known for known in architectures()}
            base = built_in_table(names[check_choice("table", data["extends"], names)])
            # What was measured on another architecture is a guess for this one.
            inherited = {
                name: section if base.arch == arch else replace(section, measured_on=None)
                for name, section in base.sections.items()
            }
            sections = inherited | sections
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
    return Table(arch, sections)


def _require_measured_on(sections: Mapping[str, Section]) -> None:
    if guesses := [name for name, section in sections.items() if not section.measured_on]:
        raise ValueError(f"measured is true, but {guesses[0]} has no measured_on")


@cache
def architectures() -> list[int]:
    return sorted(int(path.stem[2:]) for path in data_folder("kernels").glob("sm*.toml"))


@cache
def built_in_table(arch: int) -> Table:
    return read_table(data_folder("kernels") / f"sm{arch}.toml")


def chosen_tables() -> str:
    """Return the file or folder that the user points to, or an empty string."""
    return os.environ.get(TABLES_VARIABLE, "")


@cache
def _user_tables(place: str) -> dict[int, Table]:
    path = Path(os.path.expanduser(place))
    files = [path]
    if os.path.isdir(path):
        files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".toml")
    tables = [read_table(file) for file in files]
    by_arch = {table.arch: table for table in tables}
    if not tables or len(by_arch) != len(tables):
        raise ValueError(f"{path} must hold variant tables, at most one for each architecture")
    return by_arch


def load_table(arch: int) -> Table:
    """Return the user's table for `arch`, else the built-in one. A file is read only once."""
    place = chosen_tables()
    if not place:
        return built_in_table(arch)
    table = _user_tables(place).get(arch)
    return built_in_table(arch) if table is None else completed(table, place)


def completed(table: Table, source: str) -> Table:
    """Fill in, from the built-in table, each section and list that a user's leaves out."""
    sections = dict(built_in_table(table.arch).sections)
    for name, own in table.sections.items():
        base = sections[name]
        if extra := own.lists.keys() - base.lists.keys():
            raise ValueError(f"{source}: SM{table.arch} cannot run {name}.{extra.pop()} natively")
        limit = own.quantize_above if "quantized" in own.lists else base.quantize_above
        sections[name] = replace(own, lists={**base.lists, **own.lists}, quantize_above=limit)
    return replace(table, sections=sections)
