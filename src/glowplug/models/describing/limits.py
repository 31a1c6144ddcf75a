"""Refuse a config that transformers would take minutes or gigabytes to build."""

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from glowplug.models.shapes import MAX_LAYERS

# The largest published models have a few thousand. This many take some seconds to build.
MAX_MODULES = 2**15
_MAX_VALUES = 2**17
_MAX_DEPTH = 16
# Configs make a list with an entry for each of these, or models loop over them.
_COUNT = re.compile(
    r"(.*_)?(layers|n_layer|depths?|blocks|stacks?|cycles|loops|repeats|codebooks|stages)(_.*)?"
)
# These are only compared with, or are a side of a meta tensor.
_UNBOUNDED = re.compile(r".*(position|length|_len$|n_ctx|theta|_base$|window|seed|vocab|token).*")
_MAX_OTHER = 2**22


class TooLargeError(ValueError):
    """A config describes more than Glowplug is willing to build."""


def check_config_limits(config: Mapping[str, Any]) -> None:
    """Raise `TooLargeError` if a number, a list or the nesting of a config is out of bounds."""
    pending: list[tuple[str, Any, int]] = [("the config", config, 0)]
    num_values = 0
    while pending:
        key, value, depth = pending.pop()
        if isinstance(value, Mapping | list | tuple):
            num_values += len(value)
            if num_values > _MAX_VALUES:
                raise TooLargeError(f"the config has more than the limit of {_MAX_VALUES} values")
            if depth == _MAX_DEPTH:
                raise TooLargeError(f"{key} is nested more than {_MAX_DEPTH} deep")
            if isinstance(value, Mapping):
                pending += [(f"{name!s:.80}", item, depth + 1) for name, item in value.items()]
            else:
                pending += [(key, item, depth + 1) for item in value]
        elif isinstance(value, int) and not _UNBOUNDED.fullmatch(key):
            limit = MAX_LAYERS if _COUNT.fullmatch(key) else _MAX_OTHER
            if abs(value) > limit:
                raise TooLargeError(f"{key} is beyond the limit of {limit}")


@contextmanager
def limiting_modules() -> Iterator[None]:
    """Raise `TooLargeError` once this thread has made `MAX_MODULES` modules within the block.

    Counts that are each within their limits can still multiply, as layers and experts do.
    """
    thread = threading.get_ident()
    num_modules = 0

    def count(parent: nn.Module, name: str, child: nn.Module) -> None:
        nonlocal num_modules
        if threading.get_ident() == thread:
            num_modules += 1
            if num_modules > MAX_MODULES:
                raise TooLargeError(f"the model has more than the limit of {MAX_MODULES} modules")

    handle = register_module_module_registration_hook(count)
    try:
        yield
    finally:
        handle.remove()
