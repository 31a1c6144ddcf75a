"""Micro-batching, for a function or for a model's modules."""

from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial, wraps
from types import MethodType
from typing import Any, TypeVar, cast

from torch import nn

from glowplug.blocks.discovery import Names, check_names, children, has_forward, unwrap
from glowplug.blocks.forward import CHUNKED, Chunked, Forward
from glowplug.blocks.slicing import Slicer, Slicing

F = TypeVar("F", bound=Callable[..., Any])
M = TypeVar("M", bound=nn.Module)


def chunk_mbs_forward(
    chunk_mbs: int = 1,
    batch_dim: int = 0,
    chunk_arg_indexs: Sequence[int] | int | None = None,
    chunk_kwarg_names: Names | None = None,
) -> Callable[[F], F]:
    """Make a function run at most `chunk_mbs` rows of its batch at a time, and join the outputs.

    chunk_arg_indexs: the positional parameters to slice, not counting `self`.
    chunk_kwarg_names: the names of parameters to slice. With neither, all are sliced.
    """
    slicing = Slicing(chunk_mbs, batch_dim, chunk_arg_indexs, chunk_kwarg_names)

    def decorate(function: F) -> F:
        if isinstance(function, nn.Module) or not callable(function):
            raise TypeError(
                f"chunk_mbs_forward takes a function, got {type(function).__name__}; "
                "chunk_modules takes modules"
            )
        label = getattr(function, "__qualname__", "the function")
        if isinstance(function, MethodType):
            # A deep copy of the owner binds a method to the copy, which it cannot do for a closure.
            slicer = Slicer(slicing, function, label, bound=True)
            return cast(F, MethodType(_chunked(function.__func__, slicer, True), function.__self__))
        slicer = Slicer(slicing, function, label)
        return cast(F, _chunked(function, slicer, slicer.is_method))

    return decorate


def _chunked(function: Callable[..., Any], slicer: Slicer, is_method: bool) -> Callable[..., Any]:
    @wraps(function)
    def chunked(*args: Any, **kwargs: Any) -> Any:
        if is_method and args:
            return slicer(partial(function, args[0]), args[1:], kwargs)
        return slicer(function, args, kwargs)

    vars(chunked)[CHUNKED] = Chunked(chunked, function, slicer)
    return chunked


def _matches(module: nn.Module, path: str, pattern: str) -> Iterator[nn.Module]:
    if has_forward(module) and (path or not pattern) and fnmatchcase(path, pattern):
        yield module
    else:
        for name, child in children(module, path):
            yield from _matches(child, name, pattern)


def chunk_modules(
    model: M,
    patterns: Names,
    chunk_mbs: int = 1,
    batch_dim: int = 0,
    chunk_arg_indexs: Sequence[int] | int | None = None,
    chunk_kwarg_names: Names | None = None,
) -> M:
    """Apply `chunk_mbs_forward` in place to the outermost modules that each wildcard matches.

    It takes the place of any earlier chunking of those modules. Returns the model.
    """
    root = unwrap(model)
    slicing = Slicing(chunk_mbs, batch_dim, chunk_arg_indexs, chunk_kwarg_names)
    found: dict[nn.Module, Forward] = {}
    if not (wanted := check_names("patterns", patterns)):
        raise ValueError("patterns is empty")
    for pattern in wanted:
        if not (matches := list(_matches(root, "", pattern))):
            raise ValueError(
                f"the pattern {pattern!r} matches no module of {type(root).__name__} that has a "
                "forward method"
            )
        found |= {module: Forward.of(module) for module in matches}
    slicers = [
        Slicer(slicing, f, f"{type(m).__name__}.forward", bound=True) for m, f in found.items()
    ]
    for forward, slicer in zip(found.values(), slicers, strict=True):
        forward.slicer = slicer
        forward.install()
    return model
