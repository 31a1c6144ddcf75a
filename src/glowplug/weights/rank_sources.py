"""A source that every rank of a split model has for itself."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from glowplug.checkpoints.sources import Outline, Source, outline_of, outline_of_tensor
from glowplug.parallel.ranks import RankGroup


def all_ranks_have(source: Any, ranks: RankGroup, src: int) -> bool:
    """Whether every rank gives a source, and not just the rank `src`. Anything else is refused."""
    has_source = ranks.gather(source is not None)
    givers = [rank for rank, has_one in enumerate(has_source) if has_one]
    if givers != [src] and not all(has_source):
        raise ValueError(
            f"rank {has_source.index(False)} gives no weights; give them on every rank, or only "
            f"on the rank src, which is {src}"
        )
    return all(has_source)


class RankSource:
    """This rank's copy of a source. All ranks must read the same names in the same order.

    A read that fails on one rank raises on all.

    Args:
        ranks: The ranks.
        given: The source as the caller gave it. It must be like those of the other ranks.
        source: What is read: `given`, perhaps with some tensors converted.

    Raises:
        ValueError: The ranks' sources differ in a name, a shape, a dtype or their config.
    """

    def __init__(self, ranks: RankGroup, given: Source, source: Source) -> None:
        self.names, self.config = source.names, source.config
        self._ranks = ranks
        self._source = source
        with ranks.together():
            outline = outline_of(given)
        ranks.check_same({"quantization config in their sources": self.config})
        self.in_memory = all(ranks.gather(source.in_memory))
        # Some sources make their tensors only on request. Those are compared as they are read.
        self._compares_reads = any(ranks.gather(None in outline.values()))
        check_same_outline(ranks, dict.fromkeys(outline) if self._compares_reads else outline)

    def read(self, names: Sequence[str], for_validation: bool = False) -> dict[str, Tensor]:
        with self._ranks.together():
            tensors = self._source.read(names, for_validation=for_validation)
        if self._compares_reads:
            check_same_outline(self._ranks, {n: outline_of_tensor(t) for n, t in tensors.items()})
        return tensors


def check_same_outline(ranks: RankGroup, outline: Outline) -> None:
    """Raise `ValueError` on all ranks unless they give the same tensors."""
    # An outline may have megabytes, so it travels only to tell what differs.
    digest = hashlib.sha256(json.dumps(outline, sort_keys=True).encode()).hexdigest()
    if len(set(ranks.gather(digest))) == 1:
        return
    first, *others = ranks.gather(outline)
    rank, other = next((rank, each) for rank, each in enumerate(others, start=1) if each != first)
    name = next(n for n in first | other if _entry(first, n) != _entry(other, n))
    raise ValueError(
        f"all ranks must give the same tensors: {name!r:.200} is {_entry(first, name)} on rank 0, "
        f"and {_entry(other, name)} on rank {rank}"
    )


def _entry(outline: Mapping[str, str | None], name: str) -> str:
    return outline.get(name, "missing") or "present"
