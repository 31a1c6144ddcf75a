"""Micro-batching, for a function or for a model's modules."""

from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial, wraps
from types import MethodType
from typing import Any, TypeVar, cast

from torch import nn

from glowplug.blocks.forward import CHUNKED_ATTRIBUTE, BlockForward, ChunkedFunction
from glowplug.blocks.modules import has_forward, unwrap, unwrapped_children
from glowplug.blocks.names import Names, check_names
from glowplug.blocks.slicing import BatchSlicer, ChunkOptions

F = TypeVar("F", bound=Callable[..., Any])
M = TypeVar("M", bound=nn.Module)


def chunk_mbs_forward(
    chunk_mbs: int = 1,
    batch_dim: int = 0,
    chunk_arg_indexs: Sequence[int] | int | None = None,
    chunk_kwarg_names: Names | None = None,
) -> Callable[[F], F]:
    """Return a decorator that makes a function run its batch in micro-batches.

    The function's tensor arguments are sliced along `batch_dim`, also within tuples, lists, dicts
    and dataclasses, and its outputs are joined along it. A tensor whose batch size is 1 is passed
    whole to every call, and a batch that fits is passed straight through. The decorated function
    raises `ValueError` if the batch sizes of its inputs differ, or if its outputs cannot be joined.

    Args:
        chunk_mbs: The micro-batch size: the most rows that one call gets.
        batch_dim: The dimension of the batch, in the inputs and in the outputs.
        chunk_arg_indexs: The positions of the parameters to slice, not counting `self`. A negative
            index counts from the last positional parameter.
        chunk_kwarg_names: The names of the parameters to slice. Both this and `chunk_arg_indexs`
            find an argument however it is passed. With neither, all arguments are sliced.

    Returns:
        A decorator for a function or a method. For a module, use `chunk_modules`.

    Raises:
        ValueError: An argument is out of range. The decorator raises it too, if the function lacks
            one of the parameters.
    """
    options = ChunkOptions.from_arguments(
        chunk_mbs=chunk_mbs,
        batch_dim=batch_dim,
        chunk_arg_indexs=chunk_arg_indexs,
        chunk_kwarg_names=chunk_kwarg_names,
    )

    def decorate(function: F) -> F:
        if isinstance(function, nn.Module) or not callable(function):
            raise TypeError(
                f"chunk_mbs_forward takes a function, got {type(function).__name__}; "
                "chunk_modules takes modules"
            )
        label = getattr(function, "__qualname__", "the function")
        if isinstance(function, MethodType):
            # Return a method too: a deep copy of the owner rebinds methods, but not closures.
            slicer = BatchSlicer(options, function, label, is_bound=True)
            wrapper = _wrap(function.__func__, slicer, takes_self=True)
            return cast(F, MethodType(wrapper, function.__self__))
        slicer = BatchSlicer(options, function, label)
        return cast(F, _wrap(function, slicer, takes_self=slicer.takes_self))

    return decorate


def _wrap(
    function: Callable[..., Any], slicer: BatchSlicer, *, takes_self: bool
) -> Callable[..., Any]:
    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if takes_self and args:
            return slicer(partial(function, args[0]), args[1:], kwargs)
        return slicer(function, args, kwargs)

    vars(wrapper)[CHUNKED_ATTRIBUTE] = ChunkedFunction(wrapper, function, slicer)
    return wrapper


def chunk_modules(
    model: M,
    patterns: Names,
    chunk_mbs: int = 1,
    batch_dim: int = 0,
    chunk_arg_indexs: Sequence[int] | int | None = None,
    chunk_kwarg_names: Names | None = None,
) -> M:
    """Make some of a model's modules run their batch in micro-batches, in place.

    This replaces any earlier chunking of those modules.

    Args:
        model: The model.
        patterns: Wildcards for module paths, such as `"blocks.*.mlp"`. Each selects the outermost
            modules that it matches and that have a `forward`. `*` also matches dots, and `""` is
            the model itself.
        chunk_mbs: As for `chunk_mbs_forward`.
        batch_dim: As for `chunk_mbs_forward`.
        chunk_arg_indexs: As for `chunk_mbs_forward`.
        chunk_kwarg_names: As for `chunk_mbs_forward`.

    Returns:
        `model`.

    Raises:
        ValueError: A pattern matches nothing, or a module's `forward` lacks one of the parameters.
            The model is then unchanged.
    """
    root = unwrap(model)
    options = ChunkOptions.from_arguments(
        chunk_mbs=chunk_mbs,
        batch_dim=batch_dim,
        chunk_arg_indexs=chunk_arg_indexs,
        chunk_kwarg_names=chunk_kwarg_names,
    )
    patterns = check_names("patterns", patterns)
    if not patterns:
        raise ValueError("patterns is empty")

    forwards: dict[nn.Module, BlockForward] = {}
    for pattern in patterns:
        matches = list(_outermost_matches(root, "", pattern))
        if not matches:
            raise ValueError(
                f"the pattern {pattern!r} matches no module of {type(root).__name__} that has a "
                "forward method"
            )
        for module in matches:
            forwards[module] = BlockForward.for_module(module)

    # Making a slicer checks the parameters, so make them all before changing any module.
    slicers = {}
    for module, forward in forwards.items():
        label = f"{type(module).__name__}.forward"
        slicers[module] = BatchSlicer(options, forward, label, is_bound=True)
    for module, forward in forwards.items():
        forward.slicer = slicers[module]
        forward.install()
    return model


def _outermost_matches(module: nn.Module, path: str, pattern: str) -> Iterator[nn.Module]:
    # The model's own path is empty. "*" would match that, but is meant for its children.
    is_match = fnmatchcase(path, pattern) if path else pattern == ""
    if is_match and has_forward(module):
        yield module
        return
    for child_path, child in unwrapped_children(module, path):
        yield from _outermost_matches(child, child_path, pattern)
