"""One call as several, each on a slice of the batch."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import MAX_COUNT, check_count
from glowplug.blocks.discovery import Names, check_names
from glowplug.blocks.trees import map_leaves, tensors_in

# An argument's position or keyword.
Key = int | str


class Slicing:
    """The checked arguments of `chunk_mbs_forward`."""

    def __init__(
        self, size: int, dim: int, indices: Sequence[int] | int | None, names: Names | None
    ) -> None:
        self.size = check_count("chunk_mbs", size)
        self.dim = check_count("batch_dim", dim, -MAX_COUNT)
        self.everything = indices is None and names is None
        given = indices if isinstance(indices, list | tuple | range) else [indices]
        self.indices = [
            check_count("an entry of chunk_arg_indexs", index, -MAX_COUNT)
            for index in (() if indices is None else given)
        ]
        self.names = [] if names is None else check_names("chunk_kwarg_names", names)
        if not (self.everything or self.indices or self.names):
            raise ValueError("chunk_arg_indexs and chunk_kwarg_names name no argument")


def _is_owner(first_parameter: str, function: Callable[..., Any]) -> bool:
    """Outside a class, `cls` is an ordinary name, as for a class token."""
    scope = getattr(function, "__qualname__", "").rpartition(".")[0]
    in_class = bool(scope) and not scope.endswith(">")
    return first_parameter == "self" or (first_parameter == "cls" and in_class)


class Slicer:
    """A `Slicing` of one function's parameters.

    Dynamo traces the calls where they lie within a compiled block, so they keep to plain Python.
    """

    def __init__(
        self, slicing: Slicing, function: Callable[..., Any], label: str, bound: bool = False
    ) -> None:
        self._slicing, self._label = slicing, label
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:
            # Most of torch's own functions have no signature.
            parameters = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        self.is_method = not bound and bool(parameters) and _is_owner(parameters[0].name, function)
        parameters = parameters[self.is_method :]
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        count = len(self._positional)
        if not any(p.kind is p.VAR_POSITIONAL for p in parameters):
            for index in (index for index in slicing.indices if not -count <= index < count):
                raise ValueError(
                    f"chunk_arg_indexs has {index}, but the positional parameters of {label} "
                    f"are {self._positional}"
                )
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            known = [p.name for p in parameters if p.kind is not p.VAR_POSITIONAL]
            for name in (name for name in slicing.names if name not in known):
                raise ValueError(f"chunk_kwarg_names has {name!r}, but {label} takes {known}")

    def _keys(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Key]:
        """Return where this call has the declared arguments."""
        slicing, positional = self._slicing, self._positional
        if slicing.everything:
            return [*range(len(args)), *kwargs]
        count = max(len(args), len(positional))
        indices = [index + count if index < 0 else index for index in slicing.indices]
        indices += [i for i, name in enumerate(positional) if name in slicing.names]
        names = [*slicing.names, *[name for i, name in enumerate(positional) if i in indices]]
        return [*[i for i in range(len(args)) if i in indices], *[n for n in kwargs if n in names]]

    def _name(self, key: Key) -> str:
        if isinstance(key, str):
            return key
        return self._positional[key] if key < len(self._positional) else f"argument {key}"

    def _batch_size(self, declared: dict[Key, Any]) -> int:
        dim, label = self._slicing.dim, self._label
        sizes = []
        for key, value in declared.items():
            for tensor in tensors_in(value):
                if -tensor.ndim <= dim < tensor.ndim:
                    sizes.append((key, tensor.shape[dim]))
                elif tensor.ndim:
                    raise ValueError(
                        f"{self._name(key)} of {label} is {list(tensor.shape)}, which has no "
                        f"batch_dim {dim}"
                    )
        if not sizes:
            raise ValueError(f"none of the arguments of {label} that are to be sliced has a batch")
        sizes = [(key, size) for key, size in sizes if size != 1] or sizes
        for key, size in sizes[1:]:
            if size != sizes[0][1]:
                raise ValueError(
                    f"the batch sizes in a call of {label} differ: {self._name(sizes[0][0])} has "
                    f"{sizes[0][1]} and {self._name(key)} has {size}"
                )
        return sizes[0][1]

    def __call__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """`function` is bound: neither it nor `args` has a `self`."""
        keys, size = self._keys(args, kwargs), self._slicing.size
        declared = {key: args[key] if isinstance(key, int) else kwargs[key] for key in keys}
        batch = self._batch_size(declared)
        if batch <= size:
            return function(*args, **kwargs)
        # Slicing copies containers, which would lose what the function writes to them.
        declared = {k: v for k, v in declared.items() if any(map(self._has_batch, tensors_in(v)))}
        outputs = []
        # Counting chunks lets one graph serve all batch sizes that have the same count.
        lengths = [size for _ in range((batch - 1) // size)]
        lengths.append(batch - size * len(lengths))
        for index, length in enumerate(lengths):
            piece = map_leaves(partial(self._cut, index * size, length), declared)
            outputs.append(
                function(
                    *[piece.get(position, value) for position, value in enumerate(args)],
                    **{name: piece.get(name, value) for name, value in kwargs.items()},
                )
            )
        return map_leaves(partial(self._join, lengths, (args, kwargs)), *outputs)

    def _has_batch(self, leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.ndim > 0 and leaf.shape[self._slicing.dim] != 1

    def _cut(self, start: int, length: int, leaf: Any) -> Any:
        return leaf.narrow(self._slicing.dim, start, length) if self._has_batch(leaf) else leaf

    def _join(self, lengths: list[int], inputs: Any, *leaves: Any) -> Any:
        first, dim, label = leaves[0], self._slicing.dim, self._label
        if not all(isinstance(leaf, Tensor) for leaf in leaves):
            for leaf in leaves[1:]:
                if leaf is not first and not (
                    type(leaf) is type(first) and (leaf == first) is True
                ):
                    raise ValueError(
                        f"an output of {label} is {first!r:.60} for one chunk and {leaf!r:.60} "
                        "for another; only tensors can be joined"
                    )
            return first
        if all(leaf is first for leaf in leaves):
            if isinstance(first, torch.nn.Parameter) or any(t is first for t in tensors_in(inputs)):
                return first
            raise ValueError(
                f"{label} returns one and the same tensor for every chunk, so that each may have "
                "overwritten the last; return a new one"
            )
        # A whole multiple allows for a batch that has been flattened into the next dimension.
        if not all(-leaf.ndim <= dim < leaf.ndim for leaf in leaves) or any(
            leaf.shape[dim] != first.shape[dim] // lengths[0] * length
            for leaf, length in zip(leaves, lengths, strict=True)
        ):
            raise ValueError(
                f"an output of {label} has no batch in dimension {dim}: it is {list(first.shape)} "
                f"for a chunk of {lengths[0]} and {list(leaves[-1].shape)} for one of {lengths[-1]}"
            )
        return torch.cat(leaves, dim)
