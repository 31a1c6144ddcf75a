"""Which modules of a model are its blocks."""

import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Set
from typing import Any, NamedTuple

from torch import nn

_CONTAINERS, _OLD_CONTAINERS = "_layerwise_offload_blocks_attrs", "_layerwise_offload_blocks_attr"
_CLASSES, _UNSPLIT = "_repeated_blocks", "_no_split_modules"
# What torch.compile, FSDP and activation checkpointing call the module that they wrap.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

Names = str | Collection[str]


class Blocks(NamedTuple):
    """`why_none` explains an empty `modules`."""

    names: list[str]
    modules: list[nn.Module]
    why_none: str


class _Declaration(NamedTuple):
    attribute: str
    names: list[str]
    place: str


def unwrap(model: Any) -> nn.Module:
    """Return the module within any FSDP, DDP, checkpoint and compile wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, got {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    return next((unwrap(model._modules[n]) for n in _WRAPPED if n in model._modules), model)


def children(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each child's path and the child, both without wrappers."""
    for name, child in module._modules.items():
        if child is not None:
            yield f"{path}.{name}" if path else name, unwrap(child)


def _class_forward(module: nn.Module) -> Any:
    """That of a TorchScript module cannot be read from its class."""
    return getattr(type(module), "forward", None)


def has_forward(module: nn.Module) -> bool:
    return _class_forward(module) is not nn.Module.forward or "forward" in vars(module)


def check_names(what: str, value: Any) -> list[str]:
    """Return a new list, without repeats. A bare string is one name."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple | Set) or not all(isinstance(n, str) for n in names):
        raise TypeError(f"{what} must be a string or a list of strings, got {value!r:.60}")
    return sorted(names) if isinstance(names, Set) else list(dict.fromkeys(names))


def _declaration(model: nn.Module, *attributes: str) -> _Declaration | None:
    """The instance overrides its class, and a class its bases, whichever spelling each uses."""
    for owner in (model, *type(model).__mro__):
        declared = False
        for attribute in (each for each in attributes if each in vars(owner)):
            if (value := getattr(model, attribute)) is None:
                continue
            place = f"{getattr(owner, '__name__', '')}.{attribute}"
            if owner is model:
                place = f"{attribute} of this {type(model).__name__} instance"
            if attribute == _OLD_CONTAINERS:
                warnings.warn(
                    f"{place} is deprecated; use {_CONTAINERS}",
                    DeprecationWarning,
                    stacklevel=_own_frames() + 1,
                )
            if names := check_names(place, value):
                return _Declaration(attribute, names, place)
            declared = True
        if declared:
            break
    return None


def _own_frames() -> int:
    """Python shows a DeprecationWarning only if it points at the user's code."""
    depth = 0
    while sys._getframe(depth + 1).f_globals.get("__package__") == __package__:
        depth += 1
    return depth


def _is_container(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return _class_forward(module) is nn.Module.forward
    return _class_forward(module) is nn.Sequential.forward


def _members(module: nn.Module) -> Iterator[nn.Module]:
    """A `Sequential` within a container can be called, and so is a block."""
    if not _is_container(module):
        yield module
        return
    for _, child in children(module):
        yield from [child] if has_forward(child) else _members(child)


def _at_path(model: nn.Module, path: str, place: str) -> list[nn.Module]:
    module = model
    for part in path.split("."):
        if part not in module._modules and not hasattr(module, part):
            raise ValueError(
                f"{place} names {path!r}, but {type(module).__name__} has no attribute {part!r}"
            )
        found = module._modules[part] if part in module._modules else getattr(module, part)
        if found is None:
            return []
        if not isinstance(found, nn.Module):
            raise TypeError(
                f"{place} names {path!r}, but {part!r} is a {type(found).__name__}, not a module"
            )
        module = unwrap(found)
    return list(_members(module))


def _by_path(model: nn.Module, paths: list[str], place: str) -> Blocks:
    modules = [module for path in paths for module in _at_path(model, path, place)]
    return Blocks(paths, modules, f"{place} names {paths}, where there are no modules")


def _class_names(module: nn.Module) -> set[str]:
    """Bases count, since `fully_shard` and parametrizations give a module a new subclass."""
    return {kind.__name__ for kind in type(module).__mro__}


def _instances(
    parent: nn.Module, path: str, classes: set[str]
) -> Iterator[tuple[str, list[nn.Module]]]:
    """Yield the outermost instances, under their container's path if it holds nothing else."""
    for name, child in children(parent, path):
        inner = [module for _, module in children(child)]
        if classes & _class_names(child):
            yield name, [child]
        elif inner and _is_container(child) and all(classes & _class_names(m) for m in inner):
            yield name, inner
        else:
            yield from _instances(child, name, classes)


def _by_class(model: nn.Module, declared: _Declaration) -> Blocks:
    # `_no_split_modules` is written for another purpose, and lists what a model may hold.
    if declared.attribute == _CLASSES:
        present = set().union(*map(_class_names, model.modules()))
        # A class that is defined beside the model exists, even if this configuration has none.
        homes = [sys.modules.get(kind.__module__) for kind in type(model).__mro__]
        for name in (name for name in declared.names if name not in present):
            if not any(isinstance(getattr(home, name, None), type) for home in homes):
                raise ValueError(
                    f"{declared.place} names {name!r}, but no module of the model has that class"
                )
    found = dict(_instances(model, "", set(declared.names)))
    modules = [module for group in found.values() for module in group]
    why_none = f"{declared.place} names {declared.names}, and the model holds none of them"
    return Blocks(list(found), modules, why_none)


def _declared(model: nn.Module, classes_first: bool) -> Blocks:
    kinds = [(_CONTAINERS, _OLD_CONTAINERS), (_CLASSES,)]
    for attributes in (*(kinds[::-1] if classes_first else kinds), (_UNSPLIT,)):
        if declared := _declaration(model, *attributes):
            if declared.attribute in (_CLASSES, _UNSPLIT):
                return _by_class(model, declared)
            return _by_path(model, declared.names, declared.place)
    parts = [(name, _declared(child, classes_first)) for name, child in children(model)]
    return Blocks(
        [f"{name}.{path}" for name, part in parts for path in part.names],
        [module for _, part in parts for module in part.modules],
        f"{type(model).__name__} names none in {_CLASSES}, {_CONTAINERS} or {_UNSPLIT}, and "
        "block_attrs is not given",
    )


def _outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    distinct = list(dict.fromkeys(modules))
    nested = {inner for outer in distinct for inner in outer.modules() if inner is not outer}
    return [module for module in distinct if module not in nested]


def find_blocks(model: nn.Module, block_attrs: Names | None, classes_first: bool = False) -> Blocks:
    """`classes_first` decides for a model that declares both classes and containers."""
    model = unwrap(model)
    if block_attrs is None:
        found = _declared(model, classes_first)
    else:
        found = _by_path(model, check_names("block_attrs", block_attrs), "block_attrs")
    return found._replace(modules=_outermost(found.modules))


def get_blocks_attr_names(model: nn.Module) -> list[str]:
    """Return the dotted paths at which the model keeps its blocks. The list may be empty."""
    return find_blocks(model, None).names


def set_blocks_attr_names(model: nn.Module, names: Names) -> None:
    """Declare the paths of the blocks for this one instance."""
    model, paths = unwrap(model), check_names("names", names)
    _by_path(model, paths, "set_blocks_attr_names")
    vars(model)[_CONTAINERS] = paths


def get_blocks_from_dit(
    model: nn.Module, block_attrs: Names | None = None
) -> tuple[list[str], list[nn.Module]]:
    """Return the paths, and the blocks in their order: each once, unwrapped, and none nested.

    block_attrs: dotted paths of containers or single blocks, in place of what the model declares.
    """
    found = find_blocks(model, block_attrs)
    if not found.modules:
        raise ValueError(f"there are no blocks: {found.why_none}")
    return found.names, found.modules
