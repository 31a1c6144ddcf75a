"""The variants next to a given one. `glowplug tune` and tuning at warmup both search these."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from glowplug.backends.triton.tables import CHOICES, Variant
from glowplug.jit.instructions import WARP_SIZE

# The keys of a variant that may be changed, and the values that each may take, in order.
_Keys = Mapping[str, tuple[int, ...]]

# A larger accumulator is sure to spill, and slow to compile.
_MAX_SUMS_PER_THREAD = 128


def neighbours(op: str, kind: str, variant: Variant) -> list[Variant]:
    """Return the variants that differ from this one by one step of one key.

    `kind` names the variant's list in its section of a table, such as "a16" or "decode".
    """
    if op == "moe":
        return [step for step in dict.fromkeys(_moe_steps(variant)) if _both_products_fit(step)]
    keys = dict(CHOICES[op])
    if kind == "decode":
        # The number of heads decides it.
        del keys["block_m"]
    elif not variant.split_k:
        # It only decides the number of splits.
        keys.pop("programs_per_sm", None)
    return [step for step in _single_steps(variant, keys) if _fits_in_registers(step, matrices=1)]


def height_suits(variant: Variant, size: int) -> bool:
    """Whether a product's tile is near enough to `size` rows to be worth timing there.

    That is within a factor of 4. But 16 rows suit any small size, and 64 any large one.
    """
    shortest = min(size // 4, 64)
    tallest = max(size * 4, 16)
    return shortest <= variant.block_m <= tallest


def _moe_steps(variant: Variant) -> Iterator[Variant]:
    """A variant tiles the gate and up products. Its `down`, if it has one, tiles the last."""
    # Both products run on the same tiles of routes, so they share `block_m`.
    keys = dict(CHOICES["moe"])
    for step in _single_steps(variant, keys):
        down = None if variant.down is None else replace(variant.down, block_m=step.block_m)
        yield _with_down(step, down)
    del keys["block_m"]
    for down in _single_steps(variant.for_down, keys):
        yield _with_down(variant, down)


def _single_steps(variant: Variant, keys: _Keys) -> Iterator[Variant]:
    """Yield `variant` with each key in turn set to its previous value, and to its next."""
    for key, values in keys.items():
        position = values.index(getattr(variant, key))
        for next_to_it in (position - 1, position + 1):
            if 0 <= next_to_it < len(values):
                change: dict[str, Any] = {key: values[next_to_it]}
                yield replace(variant, **change)


def _with_down(variant: Variant, down: Variant | None) -> Variant:
    """Set `down`, unless it says the same as the variant itself."""
    without_down = replace(variant, down=None)
    return without_down if down == without_down else replace(variant, down=down)


def _both_products_fit(variant: Variant) -> bool:
    gate_and_up_fit = _fits_in_registers(variant, matrices=2)
    return gate_and_up_fit and _fits_in_registers(variant.for_down, matrices=1)


def _fits_in_registers(tile: Variant, matrices: int) -> bool:
    sums = matrices * tile.block_m * tile.block_n
    return sums <= _MAX_SUMS_PER_THREAD * WARP_SIZE * tile.warps
