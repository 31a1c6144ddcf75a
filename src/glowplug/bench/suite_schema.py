"""The tables that a suite's TOML file may hold, as msgspec schemas.

A `[[cases]]` table is checked after the suite's `[defaults]` have been filled in. Which schema
it must fit depends on the suite's `measure`.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from glowplug.bench.cases import FIRST_TOKEN_PROMPTS
from glowplug.ops.samples import MAX_SAMPLE_TOKENS

MAX_CASES = 10_000

Table = dict[str, Any]
_NOT_EMPTY = Meta(min_length=1, max_length=MAX_CASES)
_MAY_BE_EMPTY = Meta(max_length=MAX_CASES)
# The op parses each item.
Sizes = Annotated[list[Any], _NOT_EMPTY]
_SmallCount = Annotated[int, Meta(ge=1, le=1024)]
_TokenCount = Annotated[int, Meta(ge=1, le=MAX_SAMPLE_TOKENS)]


class SuiteFile(Struct, forbid_unknown_fields=True):
    version: int
    cases: Annotated[list[Table], _NOT_EMPTY]
    measure: str = "device"
    defaults: Table = field(default_factory=dict)
    goals: Annotated[list[Table], _MAY_BE_EMPTY] = field(default_factory=list)


class LayersEntry(Struct, forbid_unknown_fields=True):
    """For "device", "launch" and "reload": every layer, with every set of options, at every size.

    A layer and its options together are the fields of a spec. The sizes are not listed here,
    because their key depends on the op.
    """

    op: str
    layers: Annotated[list[Table], _NOT_EMPTY]
    options: Annotated[list[Table], _MAY_BE_EMPTY] = field(default_factory=list)
    model: Any = ""


class GenerateEntry(Struct, forbid_unknown_fields=True):
    """For "generate": a `Workload`, in each of `formats`."""

    model: str
    config: Table
    formats: Annotated[list[str], _NOT_EMPTY]
    batch: int = 1
    prompt_tokens: int = 128
    new_tokens: int = 64
    first_token_prompts: Annotated[tuple[_TokenCount, ...], _NOT_EMPTY] = FIRST_TOKEN_PROMPTS


class WarmupEntry(Struct, forbid_unknown_fields=True):
    """For "warmup": the fields of a `WarmupCase`."""

    model: str
    settings: Table = field(default_factory=dict)
    repeats: Annotated[int, Meta(ge=1, le=100)] = 1
    jobs: _SmallCount | None = None
    copies: _SmallCount | None = None
    capture_sizes: _SmallCount | None = None
