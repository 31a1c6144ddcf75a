"""Find the modules of a model that are its repeated blocks."""

import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import nn

from glowplug._util.messages import give_warning
from glowplug.blocks.modules import has_forward, is_container, unwrap, unwrapped_children
from glowplug.blocks.names import Names, check_names

# The attributes with which a model declares its blocks. The first two hold paths, and the last two
# hold the names of classes.
_BLOCK_PATHS = "_layerwise_offload_blocks_attrs"
_DEPRECATED_BLOCK_PATHS = "_layerwise_offload_blocks_attr"
_REPEATED_BLOCKS = "_repeated_blocks"
_NO_SPLIT_MODULES = "_no_split_modules"

# The order in which they are tried. Each inner tuple holds the spellings of one declaration.
_SearchOrder = tuple[tuple[str, ...], ...]
_PATHS_FIRST = ((_BLOCK_PATHS, _DEPRECATED_BLOCK_PATHS), (_REPEATED_BLOCKS,), (_NO_SPLIT_MODULES,))
_CLASSES_FIRST = (
    (_REPEATED_BLOCKS,),
    (_BLOCK_PATHS, _DEPRECATED_BLOCK_PATHS),
    (_NO_SPLIT_MODULES,),
)


class Blocks(NamedTuple):
    """The result of a search. If `modules` is empty, `why_empty` says why."""

    paths: list[str]
    modules: list[nn.Module]
    why_empty: str

    def check_not_empty(self) -> None:
        if not self.modules:
            raise ValueError(f"there are no blocks: {self.why_empty}")


class _Declaration(NamedTuple):
    """The names in one of the attributes. `source` says where it is set, for error messages."""

    attribute: str
    names: list[str]
    source: str


def get_blocks_attr_names(model: nn.Module) -> list[str]:
    """Return the dotted paths at which a model keeps its blocks.

    A model declares its blocks by path in `_layerwise_offload_blocks_attrs`, or by class in
    `_repeated_blocks` or `_no_split_modules`. If it has none of these, its children are asked.

    Args:
        model: The model, which may be wrapped by FSDP, DDP or `torch.compile`.

    Returns:
        The paths of containers or of single blocks. The list is empty if nothing is declared.

    Raises:
        ValueError: A declared path or class does not exist.
    """
    return find_blocks(model, None).paths


def set_blocks_attr_names(model: nn.Module, names: Names) -> None:
    """Declare the paths of the blocks, for this one instance of a model.

    Args:
        model: The model.
        names: The dotted path of a `ModuleList`, `ModuleDict`, `Sequential` or single block, or
            several such paths.

    Raises:
        TypeError: `names` are not strings, or one leads to something that is no module.
        ValueError: A path does not exist.
    """
    model = unwrap(model)
    paths = check_names("names", names)
    # Only to raise for a bad path.
    _find_by_path(model, paths, source="set_blocks_attr_names")
    vars(model)[_BLOCK_PATHS] = paths


def get_blocks_from_dit(
    model: nn.Module, block_attrs: Names | None = None
) -> tuple[list[str], list[nn.Module]]:
    """Return the blocks of a model, such as a diffusion transformer (DiT), and their paths.

    Args:
        model: The model.
        block_attrs: Dotted paths of containers or of single blocks. By default they are those of
            `get_blocks_attr_names`.

    Returns:
        The paths, and the blocks in order. Each block is unwrapped and listed once, and a block
        within another is left out.

    Raises:
        ValueError: There are no blocks, or a path or a declared class does not exist.
    """
    blocks = find_blocks(model, block_attrs)
    blocks.check_not_empty()
    return blocks.paths, blocks.modules


def find_blocks(
    model: nn.Module, block_attrs: Names | None, *, prefer_classes: bool = False
) -> Blocks:
    """Return the blocks at `block_attrs`, or else those that the model declares.

    Call this directly from a public function: Python shows a `DeprecationWarning` only if it points
    at the user's code, which is taken to be that function's caller.

    prefer_classes: use `_repeated_blocks` if a model declares both that and paths.
    """
    model = unwrap(model)
    if block_attrs is not None:
        paths = check_names("block_attrs", block_attrs)
        blocks = _find_by_path(model, paths, source="block_attrs")
    else:
        deprecated_sources: list[str] = []
        order = _CLASSES_FIRST if prefer_classes else _PATHS_FIRST
        blocks = _find_declared(model, order, deprecated_sources)
        for source in deprecated_sources:
            message = f"{source} is deprecated; use {_BLOCK_PATHS}"
            give_warning(message, DeprecationWarning, stacklevel=3)
    return blocks._replace(modules=_outermost(blocks.modules))


def _outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Drop repeats, and modules that lie within one of the others."""
    distinct = list(dict.fromkeys(modules))
    nested: set[nn.Module] = set()
    for outer in distinct:
        nested.update(inner for inner in outer.modules() if inner is not outer)
    return [module for module in distinct if module not in nested]


def _find_declared(model: nn.Module, order: _SearchOrder, deprecated_sources: list[str]) -> Blocks:
    """Follow the model's declaration, or if it has none, those of its children."""
    for spellings in order:
        declaration = _read_declaration(model, spellings, deprecated_sources)
        if declaration is None:
            continue
        if declaration.attribute in (_REPEATED_BLOCKS, _NO_SPLIT_MODULES):
            return _find_by_class(model, declaration)
        return _find_by_path(model, declaration.names, declaration.source)

    paths = []
    modules = []
    for name, child in unwrapped_children(model):
        child_blocks = _find_declared(child, order, deprecated_sources)
        paths += [f"{name}.{path}" for path in child_blocks.paths]
        modules += child_blocks.modules
    why_empty = (
        f"{type(model).__name__} names none in {_REPEATED_BLOCKS}, {_BLOCK_PATHS} or "
        f"{_NO_SPLIT_MODULES}, and block_attrs is not given"
    )
    return Blocks(paths, modules, why_empty)


def _read_declaration(
    model: nn.Module, spellings: tuple[str, ...], deprecated_sources: list[str]
) -> _Declaration | None:
    """Return the declaration that is in force, and note any use of the deprecated spelling.

    The instance overrides its class, and a class its bases, whichever spelling each one uses.
    """
    for owner in (model, *type(model).__mro__):
        is_declared_empty = False
        for attribute in spellings:
            if attribute not in vars(owner):
                continue
            value = getattr(model, attribute)
            if value is None:
                continue
            if isinstance(owner, type):
                source = f"{owner.__name__}.{attribute}"
            else:
                source = f"{attribute} of this {type(model).__name__} instance"
            if attribute == _DEPRECATED_BLOCK_PATHS:
                deprecated_sources.append(source)
            names = check_names(source, value)
            if names:
                return _Declaration(attribute, names, source)
            is_declared_empty = True
        if is_declared_empty:
            # An empty list overrides the base classes too.
            return None
    return None


def _find_by_path(model: nn.Module, paths: list[str], source: str) -> Blocks:
    modules: list[nn.Module] = []
    for path in paths:
        module = _module_at(model, path, source)
        if module is not None:
            modules += _blocks_in(module)
    return Blocks(paths, modules, f"{source} names {paths}, where there are no modules")


def _module_at(model: nn.Module, path: str, source: str) -> nn.Module | None:
    """Return None if an attribute on the path is None, as for a part that a config turns off."""
    module = model
    for name in path.split("."):
        if name in module._modules:
            child = module._modules[name]
        elif hasattr(module, name):
            child = getattr(module, name)
        else:
            raise ValueError(
                f"{source} names {path!r}, but {type(module).__name__} has no attribute {name!r}"
            )
        if child is None:
            return None
        if not isinstance(child, nn.Module):
            raise TypeError(
                f"{source} names {path!r}, but {name!r} is a {type(child).__name__}, not a module"
            )
        module = unwrap(child)
    return module


def _blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of a container, or the module itself if it is no container."""
    if not is_container(module):
        yield module
        return
    for _, child in unwrapped_children(module):
        # A `Sequential` within a container can be called, and so is one block.
        if has_forward(child):
            yield child
        else:
            yield from _blocks_in(child)


def _find_by_class(model: nn.Module, declaration: _Declaration) -> Blocks:
    """Return the modules of the classes that the model declares as its blocks.

    A list that holds nothing but blocks gives one path for all of them.
    """
    # Only `_repeated_blocks` must name classes that exist. The other attribute that may declare
    # blocks, `_no_split_modules`, often names classes that this model does not use.
    if declaration.attribute == _REPEATED_BLOCKS:
        _check_classes_exist(model, declaration)
    paths = []
    modules = []
    for path, instances in _find_instances(model, "", set(declaration.names)):
        paths.append(path)
        modules += instances
    why_empty = f"{declaration.source} names {declaration.names}, and the model holds none of them"
    return Blocks(paths, modules, why_empty)


def _check_classes_exist(model: nn.Module, declaration: _Declaration) -> None:
    """Raise for a declared name that is probably misspelt."""
    known_names: set[str] = set()
    for module in model.modules():
        known_names |= _class_names(module)
    # A class that is defined beside the model exists, even if this configuration has no instance.
    python_modules = [sys.modules.get(cls.__module__) for cls in type(model).__mro__]
    for name in declaration.names:
        if name in known_names:
            continue
        if not any(isinstance(getattr(each, name, None), type) for each in python_modules):
            raise ValueError(
                f"{declaration.source} names {name!r}, but no module of the model has that class"
            )


def _find_instances(
    parent: nn.Module, parent_path: str, class_names: set[str]
) -> Iterator[tuple[str, list[nn.Module]]]:
    """Yield the outermost instances. A container that holds nothing else gives them one path."""

    def is_instance(module: nn.Module) -> bool:
        return not class_names.isdisjoint(_class_names(module))

    for path, child in unwrapped_children(parent, parent_path):
        members = [member for _, member in unwrapped_children(child)]
        if is_instance(child):
            yield path, [child]
        elif members and is_container(child) and all(map(is_instance, members)):
            yield path, members
        else:
            yield from _find_instances(child, path, class_names)


def _class_names(module: nn.Module) -> set[str]:
    """Base classes count, since `fully_shard` and parametrizations give a module a new subclass."""
    return {cls.__name__ for cls in type(module).__mro__}
