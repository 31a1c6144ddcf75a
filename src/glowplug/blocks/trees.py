"""torch's pytrees, extended to the dataclasses, dicts and lists that nobody has registered."""

import copy
from collections import UserDict
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree


def _parts(leaf: Any) -> Any:
    """Return the contents of such a container as a plain one, or None for a true leaf."""
    if isinstance(leaf, (Tensor, nn.Module, type)):
        return None
    if isinstance(leaf, (dict, UserDict)):
        return dict(leaf)
    if isinstance(leaf, list):
        return list(leaf)
    if is_dataclass(leaf):
        return {f.name: getattr(leaf, f.name) for f in fields(leaf) if hasattr(leaf, f.name)}
    return None


def _with_parts(container: Any, parts: Any) -> Any:
    """A copy skips `__init__`, which may take other arguments or change the values."""
    new = copy.copy(container)
    for key, part in enumerate(parts) if isinstance(parts, list) else parts.items():
        if isinstance(new, (dict, UserDict, list)):
            new[key] = part
        else:
            object.__setattr__(new, str(key), part)
    return new


def tensors_in(tree: Any) -> list[Tensor]:
    found = []
    for leaf in pytree.tree_leaves(tree):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif (parts := _parts(leaf)) is not None:
            found += tensors_in(parts)
    return found


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Return the first tree with `function` of the corresponding leaves in each leaf's place."""

    def visit(*leaves: Any) -> Any:
        parts = [_parts(leaf) for leaf in leaves]
        if any(each is None for each in parts):
            return function(*leaves)
        return _with_parts(leaves[0], map_leaves(function, *parts))

    flat = [pytree.tree_flatten(tree) for tree in trees]
    for _, structure in flat[1:]:
        if structure != flat[0][1]:
            shapes = (pytree.treespec_pprint(each) for each in (flat[0][1], structure))
            raise ValueError(f"the outputs differ in structure: {' and '.join(shapes)}")
    columns = zip(*[leaves for leaves, _ in flat], strict=True)
    return pytree.tree_unflatten([visit(*column) for column in columns], flat[0][1])
