"""Python's code objects, which list the names that a function uses."""

from collections.abc import Iterator
from types import CodeType


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, then that of each function, lambda and comprehension within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner_code(constant)
