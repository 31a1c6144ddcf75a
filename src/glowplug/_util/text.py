"""Text that comes from users or their files."""

from typing import Any


def printable(text: object) -> str:
    """Return one line for a terminal, in which control characters are spelled out, as in `\\n`."""
    return "".join(char if char.isprintable() else _escape(char) for char in str(text))


def _escape(char: str) -> str:
    return char.encode("unicode_escape").decode()


def lower_if_text(value: Any) -> Any:
    """Return a string in lower case. Anything else is left for a later check to refuse."""
    return value.lower() if isinstance(value, str) else value
