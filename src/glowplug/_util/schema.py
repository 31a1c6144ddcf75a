"""Check parsed JSON or TOML against a typed schema."""

from typing import Any, TypeVar

T = TypeVar("T")


def convert(source: object, data: Any, schema: type[T]) -> T:
    """Return `data` as an instance of `schema`, which is any type that msgspec can check.

    A mismatch raises `ValueError` that names `source`, such as a file's path, and the field.
    """
    import msgspec

    try:
        return msgspec.convert(data, schema)
    except msgspec.ValidationError as error:
        raise ValueError(f"{source}: {error!s:.500}") from error
