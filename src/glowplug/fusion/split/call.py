"""What a call of the op `glowplug::all_reduce_norm` does, and how a graph spells that."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from typing import Any

from glowplug.layers.custom_ops import parse_key
from glowplug.ops import GemmSpec
from glowplug.selection import BackendChoice


@dataclass(frozen=True)
class SumCall:
    """The constants of a call. None depends on the rank's number, so cached code suits any rank.

    Attributes:
        exchange: The key of the ranks' `Exchange`, which has the size of their group in it.
        norm: The options of the RMS norm. Without one, the op only adds.
        readers: The keys of the `Linear` layers that take the normalized rows. Without any, the op
            returns the rows.
        quantizes: Whether the norm's kernel writes the readers' operands.
        leading_layer: The key of the layer whose back end decides what writes 16-bit rows.
        splits_tokens: Above the threshold, a rank adds and normalizes only its own tokens. The
            sum that the op returns then has those in its first rows, and nothing in the others.
        residual_is_split: The residual is such a sum.
        overlaps: Above the threshold, the product and the readers run in chunks.
        product: The name of the op that computes this rank's term, and then that op's keys. It is
            empty if the op is given the term itself.
    """

    exchange: str
    norm: dict[str, Any] | None = None
    readers: tuple[str, ...] = ()
    quantizes: bool = False
    leading_layer: str | None = None
    splits_tokens: bool = False
    residual_is_split: bool = False
    overlaps: bool = False
    product: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """The op's `key`, since a custom op takes only tensors and plain values."""
        return json.dumps(asdict(self))

    @property
    def reduce_scatters(self) -> bool:
        """Whether a reduce-scatter takes the place of the all-reduce, above the threshold."""
        return self.splits_tokens or self.residual_is_split

    @cached_property
    def reader_layers(self) -> list[tuple[GemmSpec, BackendChoice, list[str]]]:
        """Each reader's spec, back end and buffer names."""
        return [parse_key(key) for key in self.readers]


@cache
def parse_sum_key(key: str) -> SumCall:
    call = SumCall(**json.loads(key))
    return replace(call, readers=tuple(call.readers), product=tuple(call.product))
