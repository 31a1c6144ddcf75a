"""Variant tables: `kernels/sm<arch>.toml`. `docs/kernels.md` describes the format."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any

from glowplug.checks import check_count, check_flag
from glowplug.files import check_table, check_version, data_folder, read_mapping
from glowplug.ops import SPECS

VERSION = 1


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
    up_to: int | None = None
    down: "Variant | None" = None


@dataclass(frozen=True)
class Family:
    """The variants of one op and format. `auto` quantizes activations above `quantize_above`."""

    a16: tuple[Variant, ...]
    quantized: tuple[Variant, ...] = ()
    quantize_above: int = 0


@dataclass(frozen=True)
class Table:
    measured: bool
    families: Mapping[tuple[str, str], Family]
    decode: tuple[Variant, ...]
    prefill: tuple[Variant, ...]


def _variant(name: str, row: Any) -> Variant:
    values = dict(check_table(name, row, [field.name for field in fields(Variant)]))
    down = values.pop("down", None)
    for key, value in values.items():
        (check_flag if key in ("swap", "split_k") else check_count)(f"{name}.{key}", value)
    variant = Variant(**values)
    if down is None:
        return variant
    return replace(variant, down=_variant(f"{name}.down", values | down))


def _variants(name: str, rows: Any) -> tuple[Variant, ...]:
    return tuple(_variant(f"{name}[{index}]", row) for index, row in enumerate(rows))


def _read(name: str) -> dict[str, Any]:
    """Read a file, taking each section that it leaves out from the table that it `extends`."""
    path = data_folder("kernels") / f"{name}.toml"
    data = read_mapping(path)
    check_version(str(path), data.get("version"), VERSION)
    check_table(str(path), data, ("version", "measured", "extends", *SPECS))
    if "extends" not in data:
        return data
    base = _read(data["extends"])
    return data | {op: base[op] | data.get(op, {}) for op in SPECS}


def architectures() -> list[int]:
    return sorted(int(path.stem[2:]) for path in data_folder("kernels").glob("sm*.toml"))


@cache
def load_table(arch: int) -> Table:
    data = _read(f"sm{arch}")
    families = {
        (op, form): Family(
            _variants(f"{op}.{form}.a16", entry["a16"]),
            _variants(f"{op}.{form}.quantized", entry.get("quantized", ())),
            entry.get("quantize_above", 0),
        )
        for op in ("gemm", "moe")
        for form, entry in data[op].items()
    }
    decode, prefill = (_variants(kind, data["attention"][kind]) for kind in ("decode", "prefill"))
    return Table(data["measured"], families, decode, prefill)
