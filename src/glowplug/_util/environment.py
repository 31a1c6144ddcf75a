"""Switches in environment variables."""

import os

_OFF_VALUES = ("0", "false", "no", "off")


def is_switched_off(variable: str) -> bool:
    """Whether the variable is 0, false, no or off, in any letter case."""
    value = os.environ.get(variable)
    return value is not None and value.strip().lower() in _OFF_VALUES
