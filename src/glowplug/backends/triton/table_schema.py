"""The keys and types of a variant table's file. `tables.CHOICES` has the values that they may take.

Import this module inside a function: `import glowplug` must not import msgspec.
"""

from typing import Annotated, Any, Generic, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType, field

from glowplug._util.checks import MAX_COUNT

MAX_VARIANTS = 16

_Count = Annotated[int, Meta(ge=1, le=MAX_COUNT)]
_LIST_LENGTH = Meta(min_length=1, max_length=MAX_VARIANTS)
_Row = TypeVar("_Row")


class _Strict(Struct, forbid_unknown_fields=True):
    pass


class _VariantRow(_Strict):
    block_m: int
    block_n: int
    warps: int
    stages: int
    up_to: _Count | UnsetType = UNSET


class _GemmRow(_VariantRow):
    block_k: int | UnsetType = UNSET
    swap: bool | UnsetType = UNSET
    split_k: bool | UnsetType = UNSET
    programs_per_sm: int | UnsetType = UNSET


class _DownChanges(_Strict):
    """There is no `block_m`, because both of MoE's products run on the same tiles of routes."""

    block_n: int | UnsetType = UNSET
    block_k: int | UnsetType = UNSET
    warps: int | UnsetType = UNSET
    stages: int | UnsetType = UNSET
    swap: bool | UnsetType = UNSET


class _MoeRow(_VariantRow):
    block_k: int | UnsetType = UNSET
    swap: bool | UnsetType = UNSET
    down: _DownChanges | UnsetType = UNSET


class _AttentionRow(_VariantRow):
    programs_per_sm: int | UnsetType = UNSET


class _WeightedSection(_Strict, Generic[_Row]):
    a16: Annotated[list[_Row], _LIST_LENGTH]
    quantized: Annotated[list[_Row], _LIST_LENGTH] | UnsetType = UNSET
    quantize_above: Annotated[int, Meta(ge=0, le=MAX_COUNT)] = 0
    measured_on: str | None = None


class _AttentionSection(_Strict):
    decode: Annotated[list[_AttentionRow], _LIST_LENGTH]
    prefill: Annotated[list[_AttentionRow], _LIST_LENGTH]
    measured_on: str | None = None


# By op. A section is checked once its `like` is resolved.
SECTIONS: dict[str, type[Struct]] = {
    "gemm": _WeightedSection[_GemmRow],
    "moe": _WeightedSection[_MoeRow],
    "attention": _AttentionSection,
}


class TableFile(_Strict):
    """The top level. Sections are checked one at a time, so that an error can name its own."""

    version: int
    arch: _Count
    measured: bool = False
    extends: str | UnsetType = UNSET
    gemm: dict[str, Any] = field(default_factory=dict)
    moe: dict[str, Any] = field(default_factory=dict)
    attention: Any = UNSET
