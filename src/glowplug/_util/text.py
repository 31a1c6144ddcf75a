"""Text that comes from users or their files."""

from typing import Any

_MAX_LINE_CHARS = 300
_ELLIPSIS = "..."


def printable(text: object) -> str:
    """Return one line for a terminal, in which control characters are spelled out, as in `\\n`."""
    return "".join(char if char.isprintable() else _escape(char) for char in str(text))


def printable_lines(text: str) -> str:
    """As `printable`, for a message whose line breaks and tabs are meant."""
    return "".join(char if char.isprintable() or char in "\n\t" else _escape(char) for char in text)


def _escape(char: str) -> str:
    return char.encode("unicode_escape").decode()


def one_line(text: str) -> str:
    """Join the lines of a message, and cut it short if it is long."""
    line = " ".join(text.split())
    if len(line) > _MAX_LINE_CHARS:
        return line[: _MAX_LINE_CHARS - len(_ELLIPSIS)] + _ELLIPSIS
    return line


def describe_error(error: BaseException) -> str:
    """Return one short line with the type and the message of any library's exception."""
    return one_line(f"{type(error).__name__}: {error}")


def lower_if_text(value: Any) -> Any:
    """Return a string in lower case. Anything else is left for a later check to refuse."""
    return value.lower() if isinstance(value, str) else value
