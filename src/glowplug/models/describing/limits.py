"""Refuse a config that transformers would take minutes or gigabytes to build."""

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from glowplug.models.shapes import MAX_LAYERS, MAX_SIZE

# The largest published models have a few thousand. This many take some seconds to build.
MAX_MODULES = 2**15
_MAX_VALUES = 2**17
MAX_DEPTH = 16
# Configs make a list with an entry for each of these, or models loop over them.
_COUNT = re.compile(
    r"(.*_)?(layers|n_layer|depths?|blocks|stacks?|cycles|loops|repeats|codebooks|stages)(_.*)?"
    r"|attention_types"
)
# A config makes two tables of this many names.
_LIMIT_OF_KEY = {"num_labels": 2**16}
# A key that is neither a count nor one of these may hold any number, such as a date.
_SIZE = re.compile(r"(.*_)?(n|num|d)_.*|.*(size|dim|width|rank|heads?|experts|groups|channels)")
# These are only compared with, or are a side of a meta tensor.
_UNBOUNDED = re.compile(r".*(position|length|_len$|n_ctx|window|vocab|token|embeddings|param).*")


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
            if depth == MAX_DEPTH:
                raise TooLargeError(f"{key} is nested more than {MAX_DEPTH} deep")
            if isinstance(value, Mapping):
                pending += [(f"{name!s:.80}", item, depth + 1) for name, item in value.items()]
            else:
                pending += [(key, item, depth + 1) for item in value]
        elif isinstance(value, int) and (limit := _limit_of(key)) and abs(value) > limit:
            raise TooLargeError(f"{key} is beyond the limit of {limit}")


def _limit_of(key: str) -> int | None:
    if _UNBOUNDED.fullmatch(key):
        return None
    if _COUNT.fullmatch(key):
        return MAX_LAYERS
    return _LIMIT_OF_KEY.get(key, MAX_SIZE) if _SIZE.fullmatch(key) else None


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
