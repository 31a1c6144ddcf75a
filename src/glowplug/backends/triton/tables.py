"""Variant tables: which tiles each kernel uses for each size, on one architecture.

The built-in tables are `kernels/sm<arch>.toml`, and `GLOWPLUG_TABLES` points to a user's own.
`docs/kernels.md` describes the format, and `table_schema.py` checks it.
"""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glowplug._util.checks import check_choice
from glowplug._util.files import check_table, check_version, data_folder, read_mapping
from glowplug._util.schema import convert
from glowplug.formats import FORMATS

if TYPE_CHECKING:
    from tomlkit.items import InlineTable
    from tomlkit.items import Table as TomlTable

    from glowplug.backends.triton.table_schema import TableFile

logger = logging.getLogger(__name__)

VERSION = 1
TABLES_VARIABLE = "GLOWPLUG_TABLES"

_TILE_SIZES = (16, 32, 64, 128, 256)
# A tile of weights lies within one 128 x 128 tile of the layout, and FP4 needs 64 along K.
_WEIGHT_TILES = {"block_m": (8, *_TILE_SIZES), "block_n": (16, 32, 64, 128), "block_k": (64, 128)}
_LAUNCH = {"warps": (1, 2, 4, 8, 16), "stages": tuple(range(1, 10))}
_PROGRAMS_PER_SM = (1, 2, 3, 4, 6, 8, 12, 16)
_FLAG = (False, True)
# Per op, the keys of a variant and the values that each may take. The tuner searches these.
CHOICES: dict[str, dict[str, tuple[int, ...]]] = {
    "gemm": {
        **_WEIGHT_TILES,
        # A step of GEMM may also take two tiles.
        "block_k": (64, 128, 256),
        **_LAUNCH,
        "swap": _FLAG,
        "split_k": _FLAG,
        "programs_per_sm": _PROGRAMS_PER_SM,
    },
    "moe": {**_WEIGHT_TILES, **_LAUNCH, "swap": _FLAG},
    "attention": {
        "block_m": _TILE_SIZES,
        "block_n": _TILE_SIZES,
        **_LAUNCH,
        "programs_per_sm": _PROGRAMS_PER_SM,
    },
}


@dataclass(frozen=True)
class Variant:
    """One way to tile a kernel.

    Attributes:
        block_m, block_n, block_k: A tile's tokens, outputs and inputs. For attention, `block_m`
            counts rows of queries and `block_n` keys.
        warps: The warps of one program.
        stages: The depth of the pipeline that loads tiles ahead.
        swap: Make the weights the left operand of the product.
        split_k: Split K between programs when there are too few tiles to fill the GPU.
        programs_per_sm: How many programs for each SM a split of K or of the keys aims for.
        up_to: The largest size that takes this variant, or None for no limit. A size is the token
            count for GEMM, the mean tokens per expert for MoE, and the head size for attention.
        down: The variant of MoE's second product, if it differs.
    """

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

    @property
    def for_down(self) -> "Variant":
        """The variant that MoE's second product runs with."""
        return self if self.down is None else self.down

    def __str__(self) -> str:
        """Return this variant as it stands in a table's file."""
        return _variant_as_toml(self).as_string()


def variant_at(variants: Sequence[Variant], size: int) -> Variant:
    """Return the variant of a list that serves `size`, without its `up_to`."""
    for variant in variants:
        if variant.up_to is None or size <= variant.up_to:
            return replace(variant, up_to=None)
    raise AssertionError("the last variant of a list has no upper end")


@dataclass(frozen=True)
class Section:
    """The variants of one op and format.

    Attributes:
        lists: Variants by rising `up_to`. The keys are `a16` and, where tensor cores take the
            format, `quantized`. For attention they are `decode` and `prefill`.
        quantize_above: The size above which `activations="auto"` quantizes.
        measured_on: What the variants were timed on, or None if they are a guess.
    """

    lists: Mapping[str, tuple[Variant, ...]]
    quantize_above: int = 0
    measured_on: str | None = None


@dataclass(frozen=True)
class Table:
    """One architecture's sections, by name: `gemm.<format>`, `moe.<format>` and `attention`.

    Attributes:
        by_tokens: For one tuned GEMM or MoE spec, variants that take the place of its section's.
            Their `up_to` is a token count. No file holds them.
    """

    arch: int
    sections: Mapping[str, Section]
    by_tokens: tuple[Variant, ...] = ()

    @property
    def measured(self) -> bool:
        return all(section.measured_on for section in self.sections.values())

    def with_section(self, name: str, section: Section) -> "Table":
        return replace(self, sections={**self.sections, name: section})

    def to_toml(self) -> str:
        """Return the text that `read_table` reads back as this table."""
        import tomlkit

        document: dict[str, Any] = {
            "version": VERSION,
            "arch": self.arch,
            "measured": self.measured,
        }
        for name, section in self.sections.items():
            op, _, format = name.partition(".")
            if format:
                document.setdefault(op, {})[format] = _section_as_toml(section)
            else:
                document[op] = _section_as_toml(section)
        return tomlkit.dumps(document)


def _section_as_toml(section: Section) -> "TomlTable":
    import tomlkit

    table = tomlkit.table()
    if section.measured_on:
        table["measured_on"] = section.measured_on
    if section.quantize_above:
        table["quantize_above"] = section.quantize_above
    for kind, variants in section.lists.items():
        rows = tomlkit.array()
        rows.extend(_variant_as_toml(variant) for variant in variants)
        table[kind] = rows.multiline(True)
    return table


def _variant_as_toml(variant: Variant, parent: Variant | None = None) -> "InlineTable":
    """Leave out the defaults, or for a `down` variant the values that it shares with `parent`."""
    import tomlkit

    if parent is None:
        implied = {each.name: each.default for each in fields(Variant)}
    else:
        implied = vars(parent)
    row = tomlkit.inline_table()
    if variant.up_to is not None:
        row["up_to"] = variant.up_to
    for key, value in vars(variant).items():
        if key not in ("up_to", "down") and value != implied[key]:
            row[key] = value
    if variant.down is not None:
        row["down"] = _variant_as_toml(variant.down, parent=variant)
    return row


def read_table(path: Path) -> Table:
    """Read one table's file. A fault in it raises `ValueError`, which names the file and field."""
    data = read_mapping(path)
    check_version(str(path), data.get("version"), VERSION)
    try:
        return _parse_table(data)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _parse_table(data: Mapping[str, Any]) -> Table:
    from glowplug.backends.triton.table_schema import TableFile

    file = convert("the table", data, TableFile)
    sections = {name: _parse_section(name, entry) for name, entry in _weighted_entries(file)}
    if "attention" in data:
        sections["attention"] = _parse_section("attention", file.attention)
    if file.measured:
        for name, section in sections.items():
            if not section.measured_on:
                raise ValueError(f"measured is true, but {name} has no measured_on")
    if isinstance(file.extends, str):
        sections = _inherited_sections(file.extends, file.arch) | sections
    return Table(file.arch, sections)


def _weighted_entries(file: "TableFile") -> Iterator[tuple[str, Any]]:
    """Yield the name and the keys of each section of GEMM and MoE, with its `like` resolved."""
    for op, entries in ("gemm", file.gemm), ("moe", file.moe):
        check_table(op, entries, FORMATS)
        for format, entry in entries.items():
            name = f"{op}.{format}"
            if isinstance(entry, dict) and "like" in entry:
                like = check_choice(f"{name}.like", entry["like"], entries)
                other = check_table(f"{op}.{like}", entries[like])
                if "like" in other:
                    raise ValueError(f"{name}.like names {op}.{like}, which has a like of its own")
                entry = {**other, **entry}
                del entry["like"]
            yield name, entry


def _inherited_sections(extends: str, arch: int) -> dict[str, Section]:
    """Return the sections that a table for `arch` gets from the built-in one that it extends."""
    known = {f"sm{each}": each for each in architectures()}
    base = built_in_table(known[check_choice("table", extends, known)])
    if base.arch == arch:
        return dict(base.sections)
    # What was measured on another architecture is a guess for this one.
    return {name: replace(section, measured_on=None) for name, section in base.sections.items()}


def _parse_section(name: str, entry: Any) -> Section:
    import msgspec

    from glowplug.backends.triton.table_schema import SECTIONS

    op, _, _ = name.partition(".")
    checked = msgspec.to_builtins(convert(name, entry, SECTIONS[op]))
    measured_on = checked.pop("measured_on")
    quantize_above = checked.pop("quantize_above", 0)
    # The other keys are the lists of variants.
    lists = {kind: _parse_variants(f"{name}.{kind}", rows, op) for kind, rows in checked.items()}
    return Section(lists, quantize_above, measured_on)


def _parse_variants(name: str, rows: list[dict[str, Any]], op: str) -> tuple[Variant, ...]:
    variants = tuple(_parse_variant(f"{name}[{index}]", row, op) for index, row in enumerate(rows))
    limits = [variant.up_to for variant in variants if variant.up_to is not None]
    only_last_is_open = variants[-1].up_to is None and len(limits) == len(variants) - 1
    rises = all(lower < higher for lower, higher in pairwise(limits))
    if not (only_last_is_open and rises):
        raise ValueError(f"{name}: up_to must rise, and only the last variant goes without it")
    return variants


def _parse_variant(name: str, row: Mapping[str, Any], op: str) -> Variant:
    settings = dict(row)
    up_to = settings.pop("up_to", None)
    down_changes = settings.pop("down", None)
    _check_choices(name, settings, op)
    down = None
    if down_changes is not None:
        _check_choices(f"{name}.down", down_changes, op)
        down = Variant(**(settings | down_changes))
    return Variant(**settings, up_to=up_to, down=down)


def _check_choices(name: str, settings: Mapping[str, int], op: str) -> None:
    for key, value in settings.items():
        choices = CHOICES[op][key]
        if value not in choices:
            allowed = ", ".join(map(str, choices))
            raise ValueError(f"{name}.{key} must be one of {allowed}, got {value!r:.40}")


@cache
def architectures() -> list[int]:
    """Return the architectures that have a built-in table, such as 90 for `sm90.toml`."""
    files = data_folder("kernels").glob("sm*.toml")
    return sorted(int(file.stem.removeprefix("sm")) for file in files)


@cache
def built_in_table(arch: int) -> Table:
    return read_table(data_folder("kernels") / f"sm{arch}.toml")


def is_measured_by_user(table: Table, name: str) -> bool:
    """Whether the section `name` comes from other measurements than the built-in one does."""
    built_in = built_in_table(table.arch).sections[name]
    return table.sections[name].measured_on not in (None, built_in.measured_on)


def chosen_tables() -> str:
    """Return the file or folder that the user points to, or an empty string."""
    return os.environ.get(TABLES_VARIABLE, "")


@cache
def _user_tables(place: str) -> dict[int, Table]:
    """Read the file or folder `place`, and return its tables by architecture."""
    path = Path(os.path.expanduser(place))
    files = [path]
    if os.path.isdir(path):
        files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".toml")
    tables = [read_table(file) for file in files]
    by_arch = {table.arch: table for table in tables}
    if not tables or len(by_arch) != len(tables):
        raise ValueError(f"{path} must hold variant tables, at most one for each architecture")
    logger.debug("read variant tables for the architectures %s from %s", sorted(by_arch), path)
    return by_arch


def load_table(arch: int) -> Table:
    """Return the user's table for `arch`, else the built-in one. A file is read only once."""
    place = chosen_tables()
    if not place:
        return built_in_table(arch)
    table = _user_tables(place).get(arch)
    if table is None:
        return built_in_table(arch)
    return with_built_in_defaults(table, place)


def with_built_in_defaults(table: Table, source: str) -> Table:
    """Fill in, from the built-in table, each section and list that a user's table leaves out.

    `source` is what error messages call the user's table.
    """
    sections = dict(built_in_table(table.arch).sections)
    for name, own in table.sections.items():
        if name not in sections:
            raise ValueError(f"{source}: SM{table.arch} has no kernel for {name}")
        base = sections[name]
        for kind in own.lists:
            if kind not in base.lists:
                raise ValueError(f"{source}: SM{table.arch} cannot run {name}.{kind} natively")
        # `quantize_above` comes from whichever table supplies the `quantized` list.
        quantize_above = own.quantize_above if "quantized" in own.lists else base.quantize_above
        lists = {**base.lists, **own.lists}
        sections[name] = replace(own, lists=lists, quantize_above=quantize_above)
    return replace(table, sections=sections)
