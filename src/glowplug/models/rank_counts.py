"""Refuse a number of ranks that a model cannot be split over, and name those that would work."""

from collections.abc import Mapping
from dataclasses import replace

from glowplug.models.shapes import Settings, Shape
from glowplug.models.sharding import Heads, split_heads
from glowplug.models.specs import block_layers

# The largest number of ranks that a refusal suggests.
_MAX_RANKS = 128


def check_can_split(layers: Mapping[str, Shape | Heads], settings: Settings) -> None:
    """Raise `ValueError` unless all layers, given by path, split over `settings.tp` ranks."""
    distinct: dict[str, tuple[str, Shape | Heads]] = {}
    for path, layer in layers.items():
        alike = replace(layer, paths=()) if isinstance(layer, Shape) else layer
        distinct.setdefault(repr(alike), (path, layer))

    def first_refusal(
        tp: int, expert_parallel: bool | None = settings.expert_parallel
    ) -> str | None:
        tried = replace(settings, tp=tp, expert_parallel=expert_parallel)
        for path, layer in distinct.values():
            reason = why_not_split(layer, tried)
            if reason is not None:
                return f"{path} cannot be split over {tp} ranks: {reason}"
        return None

    refusal = first_refusal(settings.tp)
    if refusal is None:
        return
    for expert_parallel in True, False:
        if first_refusal(settings.tp, expert_parallel) is None:
            refusal += f". It works with {expert_parallel=}"
    working = [1, *(tp for tp in range(2, _MAX_RANKS + 1) if first_refusal(tp) is None)]
    raise ValueError(f"{refusal}. Numbers of ranks that work: {', '.join(map(str, working))}")


def why_not_split(layer: Shape | Heads, settings: Settings) -> str | None:
    """Return why one of `settings.tp` ranks cannot run its share of a layer, if it cannot."""
    try:
        if isinstance(layer, Heads):
            split_heads(layer, settings.tp)
            return None
        _, left_out = block_layers([layer], settings)
    except ValueError as error:
        return str(error.__cause__ or error)
    return left_out.get(layer.name)
