"""Which of a model's shapes the setting `ignore` leaves to torch, by the rules of `hf.load`.

Where a config cannot tell, a layer counts as not ignored, so that it is still warmed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from glowplug._util.messages import give_warning
from glowplug._util.module_patterns import first_match, matches
from glowplug.models.roles import HEAD, ROUTER
from glowplug.models.shapes import ModelShapes, Shape, is_attention

_FORMAT_FIELDS = (
    "format",
    "calibrated",
    "weight_only",
    "mixed_scales",
    "row_scales",
    "group_size",
    "zero_points",
    "act_order",
)


class SplitBlock(NamedTuple):
    """A block's shapes: those that count as its layers, and those that are left to torch."""

    layers: list[Shape]
    ignored: list[Shape]


def split_off_ignored(model: ModelShapes, patterns: Sequence[str]) -> Iterator[SplitBlock]:
    """Split each entry of `model.blocks`. What the patterns match is unquantized from here on."""
    attentions = [each for _, shapes in model.blocks for each in shapes if is_attention(each)]
    # One cache serves the whole model, so either all of its attention is paged or none.
    names_all_attention = all(_is_named(shape, patterns) for shape in attentions)
    for _, shapes in model.blocks:
        block = SplitBlock([], [])
        for shape in shapes:
            is_named = names_all_attention if is_attention(shape) else _is_named(shape, patterns)
            if is_named and shape.name in (HEAD, ROUTER):
                # These are torch's whenever they are dense, and a fused block takes such a router.
                block.layers.append(as_dense(shape))
            elif is_named and not shape.keep:
                block.ignored.append(_as_ignored(shape))
            else:
                block.layers.append(shape)
        yield block


def warn_of_unused_patterns(model: ModelShapes, patterns: Sequence[str]) -> None:
    paths = [path for _, shapes in model.blocks for shape in shapes for path in _paths(shape)]
    for pattern in patterns:
        if not any(matches(path, pattern) for path in paths):
            message = (
                f"the ignore pattern {pattern!r:.200} matches none of the linear, attention and "
                f"expert layers of {model.name}"
            )
            give_warning(message, UserWarning, stacklevel=3)


def _is_named(shape: Shape, patterns: Sequence[str]) -> bool:
    """Whether the patterns match the layer, wherever it may be in the model."""
    return bool(patterns) and all(first_match(path, patterns) for path in _paths(shape))


def as_dense(shape: Shape) -> Shape:
    """Return a shape as torch holds it, whatever format the checkpoint or the settings give it."""
    fields = {name: value for name, value in shape.fields.items() if name not in _FORMAT_FIELDS}
    settings = {**shape.settings, "quantize": None, "quantize_head": None}
    return replace(shape, fields=fields, settings=settings)


def _as_ignored(shape: Shape) -> Shape:
    """Ranks split torch's linear layers and attention too, but only Glowplug's experts."""
    dense = as_dense(shape)
    return replace(dense, settings={**dense.settings, "tp": 1}) if shape.op == "moe" else dense


def _paths(shape: Shape) -> tuple[str, ...]:
    return shape.paths or (shape.name,)
