"""The tables and keys of a profile. This imports msgspec, so import it only inside functions.

The keys of `[settings]`, `[limits]`, a block's `features` and a layer are the fields of `Settings`,
`Limits`, `BlockFeatures` and the op's spec. Those classes check the values themselves.
"""

import dataclasses
from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, defstruct

from glowplug.models.shapes import MAX_LAYERS, MAX_SIZE, SETTING_NAMES
from glowplug.ops import GemmSpec, Spec

_Count = Annotated[int, Meta(ge=1, le=MAX_SIZE)]
_Table = dict[str, Any]


class Block(Struct, forbid_unknown_fields=True):
    layers: Annotated[list[_Table], Meta(min_length=1, max_length=MAX_LAYERS)]
    count: _Count = 1
    # Since version 2.
    features: _Table | None = None


class Profile(Struct, forbid_unknown_fields=True):
    version: int
    blocks: Annotated[list[Block], Meta(min_length=1, max_length=MAX_LAYERS)]
    settings: _Table = {}
    limits: _Table = {}
    # Since version 2.
    tied_head: bool | None = None


class Layer(Struct, kw_only=True, forbid_unknown_fields=True):
    """The keys that a layer has beside the fields of its spec. `Shape` explains them."""

    op: str
    name: Any = None
    keep: bool = False
    settings: _Table = {}


class GemmLayer(Layer, kw_only=True):
    shard: str | None = None
    kv_heads: _Count | None = None
    fuse: Any = None


def layer_schema(spec_type: type[Spec]) -> type[Layer]:
    """Return the schema of a layer whose op has specs of this type."""
    keys = [_key(field) for field in _init_fields(spec_type) if field.name not in SETTING_NAMES]
    base = GemmLayer if issubclass(spec_type, GemmSpec) else Layer
    schema: Any = defstruct(f"{spec_type.__name__}Layer", keys, bases=(base,), kw_only=True)
    return schema


def arguments_schema(cls: type) -> type[Struct]:
    """Return the schema of a table that holds the arguments of a dataclass."""
    keys = [_key(field) for field in _init_fields(cls)]
    return defstruct(f"{cls.__name__}Table", keys, kw_only=True, forbid_unknown_fields=True)


def _init_fields(cls: type) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(cls) if field.init]


def _key(field: dataclasses.Field[Any]) -> Any:
    """Describe a key that takes any value, and is required if the field has no default."""
    missing = dataclasses.MISSING
    if field.default is missing and field.default_factory is missing:
        return field.name, Any
    return field.name, Any, UNSET
