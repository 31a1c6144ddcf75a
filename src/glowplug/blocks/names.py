"""Arguments that are one name or several."""

from collections.abc import Collection, Set
from typing import Any

Names = str | Collection[str]


def check_names(what: str, value: Any) -> list[str]:
    """Return the names as a new list without repeats. A bare string is one name."""
    names = [value] if isinstance(value, str) else value
    is_collection = isinstance(names, list | tuple | Set)
    if not is_collection or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} must be a string or a list of strings, got {value!r:.60}")
    if isinstance(names, Set):
        # A set's order changes from run to run.
        return sorted(names)
    return list(dict.fromkeys(names))
