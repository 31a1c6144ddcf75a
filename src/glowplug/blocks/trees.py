"""torch's pytrees, extended to the dataclasses, dicts and lists that nobody has registered."""

import copy
from collections import UserDict
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree


def tensors_in(tree: Any) -> list[Tensor]:
    """Return the tensors at any depth of `tree`."""
    tensors = []
    for leaf in pytree.tree_leaves(tree):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            continue
        contents = _contents_of(leaf)
        if contents is not None:
            tensors += tensors_in(contents)
    return tensors


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Return a tree like the first, in which each leaf is `function` of that leaf of all trees."""

    def visit(*leaves: Any) -> Any:
        contents = [_contents_of(leaf) for leaf in leaves]
        if any(each is None for each in contents):
            return function(*leaves)
        return _with_contents(leaves[0], map_leaves(function, *contents))

    first_leaves, structure = pytree.tree_flatten(trees[0])
    leaves_by_tree = [first_leaves]
    for tree in trees[1:]:
        leaves, other_structure = pytree.tree_flatten(tree)
        if other_structure != structure:
            raise ValueError(
                f"the outputs differ in structure: {pytree.treespec_pprint(structure)} and "
                f"{pytree.treespec_pprint(other_structure)}"
            )
        leaves_by_tree.append(leaves)
    results = [visit(*leaves) for leaves in zip(*leaves_by_tree, strict=True)]
    return pytree.tree_unflatten(results, structure)


def _contents_of(leaf: Any) -> dict[Any, Any] | list[Any] | None:
    """Return the contents of a container that torch took for a leaf, or None for a true leaf."""
    if isinstance(leaf, (Tensor, nn.Module, type)):
        return None
    if isinstance(leaf, (dict, UserDict)):
        return dict(leaf)
    if isinstance(leaf, list):
        return list(leaf)
    if is_dataclass(leaf):
        names = [field.name for field in fields(leaf)]
        return {name: getattr(leaf, name) for name in names if hasattr(leaf, name)}
    return None


def _with_contents(container: Any, contents: dict[Any, Any] | list[Any]) -> Any:
    """Return a copy of `container` with other contents."""
    # A copy skips `__init__`, which may take other arguments or change the values.
    result = copy.copy(container)
    if isinstance(contents, list):
        for index, item in enumerate(contents):
            result[index] = item
    elif isinstance(result, (dict, UserDict)):
        for key, item in contents.items():
            result[key] = item
    else:
        for name, item in contents.items():
            # The dataclass may be frozen.
            object.__setattr__(result, name, item)
    return result
