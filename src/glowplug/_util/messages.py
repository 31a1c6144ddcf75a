"""Warnings, log records and errors in which users' text stays text.

A message may quote the name of a module, a tensor or a file, and a name may hold control characters
that a terminal would obey. They are spelled out here, so that no message has to see to it.
"""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import ParamSpec, TypeVar

from glowplug._util.text import printable, printable_lines

P = ParamSpec("P")
R = TypeVar("R")


def give_warning(message: str, category: type[Warning], *, stacklevel: int) -> None:
    """Give a warning of one line. The arguments are those of `warnings.warn`."""
    # The caller of a function with `with_printable_errors` is one frame further up.
    with suppress(ValueError):
        if sys._getframe(stacklevel).f_globals is globals():
            stacklevel += 1
    warnings.warn(printable(message), category, stacklevel=stacklevel + 1)  # noqa: TID251


class PrintableRecords(logging.NullHandler):
    """The handler of the package's logger. It writes nothing, but edits records on their way up.

    A filter could not do this, since a logger's filters do not see its children's records.
    """

    def handle(self, record: logging.LogRecord) -> bool:
        try:
            message = record.getMessage()
        except Exception:
            # The handler that writes the record will report this.
            return True
        escaped = printable_lines(message)
        if escaped != message:
            record.msg, record.args = escaped, ()
        if record.exc_info:
            _make_printable(record.exc_info[1])
        return True


@contextmanager
def printable_errors() -> Iterator[None]:
    """Spell out control characters in any error that leaves the block. It keeps its type."""
    try:
        yield
    except Exception as error:
        _make_printable(error)
        raise


def with_printable_errors(function: Callable[P, R]) -> Callable[P, R]:
    """Run a function within `printable_errors`. It is for entry points, and not for hot paths."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        with printable_errors():
            return function(*args, **kwargs)

    return wrapper


def _make_printable(error: BaseException | None) -> None:
    """A traceback also shows the errors that led to this one."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        # Some errors, such as a KeyError, show their arguments through `repr` already.
        message = str(error)
        if printable_lines(message) != message:
            error.args = tuple(
                printable_lines(each) if isinstance(each, str) else each for each in error.args
            )
        error = error.__cause__ or error.__context__
