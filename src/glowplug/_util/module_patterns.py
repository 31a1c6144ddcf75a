"""Glob patterns that pick modules by their paths, as `ignore=` takes them."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import accumulate


def check_patterns(name: str, value: object) -> tuple[str, ...]:
    """Return the patterns of the argument `name`, which may be None, one pattern or several."""
    if value is None:
        return ()
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, list | tuple | set | frozenset):
        raise TypeError(f"{name} must be a list of patterns, got {type(value).__name__}")
    for pattern in value:
        if not isinstance(pattern, str):
            raise TypeError(f"{name} must hold strings, got {type(pattern).__name__}")
        if not pattern:
            raise ValueError(f"{name} holds an empty pattern")
    return tuple(sorted(value) if isinstance(value, set | frozenset) else value)


def matches(path: str, pattern: str) -> bool:
    """Whether `pattern` names the module at `path`, or a module that contains it.

    A `*` also spans dots. A leading `*.` may stand for nothing, so `*.head` matches `head`.
    """
    enclosing_paths = accumulate(path.split("."), lambda parent, child: f"{parent}.{child}")
    return any(
        fnmatchcase(enclosing, pattern) or fnmatchcase(f".{enclosing}", pattern)
        for enclosing in enclosing_paths
    )


def first_match(path: str, patterns: Iterable[str]) -> str | None:
    """Return the first of `patterns` that matches `path`."""
    return next((pattern for pattern in patterns if matches(path, pattern)), None)
