"""Checked access to the values of a `config.json`.

There is no single schema for a config. Each family reads other keys, and a key that a family does
not read may hold anything. So each value is checked when it is read.
"""

from collections.abc import Mapping
from typing import Any

from glowplug._util.checks import check_count, check_flag, check_positive
from glowplug._util.schema import convert
from glowplug.models.shapes import MAX_LAYERS, MAX_SIZE

_MAX_LIST_LENGTH = 2 * MAX_LAYERS
# Words are cut to this length, since error messages quote them.
MAX_WORD_LENGTH = 60


class ConfigValues:
    """A config's values. The methods treat a key that is null like one that is absent."""

    def __init__(self, raw: Mapping[str, Any]) -> None:
        self.raw = raw

    def size(self, *keys: str, default: int | None = None, minimum: int = 1) -> int:
        """Return the first of `keys` that is set. Without a `default`, one of them must be."""
        for key in keys:
            value = self.raw.get(key)
            if value is not None:
                return check_count(key, value, minimum, MAX_SIZE)
        if default is None:
            raise ValueError(f"the config lacks {' or '.join(keys)}")
        return default

    def count(self, key: str) -> int:
        """Return a size that may be 0, which it also is if it is not set."""
        return self.size(key, default=0, minimum=0)

    def sliding_window(self) -> int | None:
        """Return the attention window, or None if there is none. Some configs write that as 0."""
        value = self.raw.get("sliding_window")
        if value is None:
            return None
        window = check_count("sliding_window", value, minimum=0)
        return window if window > 0 else None

    def number(self, key: str) -> float | None:
        """Return a positive, finite number, or None if it is not set."""
        value = self.raw.get(key)
        if value is None:
            return None
        try:
            return check_positive(key, value)
        except OverflowError:
            raise ValueError(f"{key} is too large") from None

    def flag(self, key: str) -> bool:
        """Return a boolean, which is false if it is not set."""
        value = self.raw.get(key)
        return value is not None and check_flag(key, value)

    def word(self, *keys: str) -> str:
        """Return the first of `keys` that is set, in lower case, or else the empty string."""
        for key in keys:
            value = self.raw.get(key)
            if value is not None:
                return convert(key, value, str).strip().lower()[:MAX_WORD_LENGTH]
        return ""

    def entries(self, key: str) -> list[Any]:
        """Return a list, which is empty if it is not set."""
        value = self.raw.get(key)
        if value is None:
            return []
        entries = convert(key, value, list)
        if len(entries) > _MAX_LIST_LENGTH:
            raise ValueError(f"{key} has more than the limit of {_MAX_LIST_LENGTH} entries")
        return entries

    def layer_entry(self, key: str, index: int) -> str | None:
        """Return one layer's entry of a list, in lower case, or None if there is no such list."""
        entries = self.entries(key)
        if not entries:
            return None
        if index >= len(entries):
            raise ValueError(f"{key} has {len(entries)} entries, fewer than there are layers")
        return str(entries[index]).lower()[:MAX_WORD_LENGTH]
