"""Run one call as several, each on a slice of the batch, and join their outputs."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from typing import Any, Self

import torch
from torch import Tensor

from glowplug._util.checks import MAX_COUNT, check_count
from glowplug.blocks.names import Names, check_names
from glowplug.blocks.trees import map_leaves, tensors_in

# An argument's position or keyword.
_ArgumentKey = int | str

_POSITIONAL_KINDS = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class ChunkOptions:
    """The checked arguments of `chunk_mbs_forward`. No indices and no names mean all arguments."""

    chunk_size: int
    batch_dim: int
    indices: tuple[int, ...]
    names: tuple[str, ...]

    @classmethod
    def from_arguments(
        cls,
        *,
        chunk_mbs: int,
        batch_dim: int,
        chunk_arg_indexs: Sequence[int] | int | None,
        chunk_kwarg_names: Names | None,
    ) -> Self:
        chunk_size = check_count("chunk_mbs", chunk_mbs)
        batch_dim = check_count("batch_dim", batch_dim, minimum=-MAX_COUNT)

        given_indices: Sequence[Any]
        if chunk_arg_indexs is None:
            given_indices = []
        elif isinstance(chunk_arg_indexs, list | tuple | range):
            given_indices = chunk_arg_indexs
        else:
            given_indices = [chunk_arg_indexs]
        indices = [
            check_count("an entry of chunk_arg_indexs", index, minimum=-MAX_COUNT)
            for index in given_indices
        ]

        names = []
        if chunk_kwarg_names is not None:
            names = check_names("chunk_kwarg_names", chunk_kwarg_names)

        is_either_given = chunk_arg_indexs is not None or chunk_kwarg_names is not None
        if is_either_given and not indices and not names:
            raise ValueError("chunk_arg_indexs and chunk_kwarg_names name no argument")
        return cls(chunk_size, batch_dim, tuple(indices), tuple(names))


class BatchSlicer:
    """Applies `ChunkOptions` to the calls of one function.

    Dynamo traces `__call__` where it lies within a compiled block, so it and the methods that it
    uses keep to plain Python.

    Args:
        options: What to slice.
        function: Only its signature is read.
        label: The function's name in error messages.
        is_bound: The signature has no `self`, whatever its first parameter is called.

    Attributes:
        takes_self: The function's first parameter is `self` or `cls`. The caller binds that.
    """

    def __init__(
        self,
        options: ChunkOptions,
        function: Callable[..., Any],
        label: str,
        *,
        is_bound: bool = False,
    ) -> None:
        self._options = options
        self._label = label
        parameters = _parameters_of(function)
        self.takes_self = not is_bound and _starts_with_self(parameters, function)
        if self.takes_self:
            parameters = parameters[1:]
        self._positional_names = [p.name for p in parameters if p.kind in _POSITIONAL_KINDS]
        self._check_parameters_exist(parameters)

    def _check_parameters_exist(self, parameters: list[Parameter]) -> None:
        kinds = {parameter.kind for parameter in parameters}
        if Parameter.VAR_POSITIONAL not in kinds:
            count = len(self._positional_names)
            for index in self._options.indices:
                if not -count <= index < count:
                    raise ValueError(
                        f"chunk_arg_indexs has {index}, but the positional parameters of "
                        f"{self._label} are {self._positional_names}"
                    )
        if Parameter.VAR_KEYWORD not in kinds:
            known = [p.name for p in parameters if p.kind != Parameter.VAR_POSITIONAL]
            for name in self._options.names:
                if name not in known:
                    raise ValueError(
                        f"chunk_kwarg_names has {name!r}, but {self._label} takes {known}"
                    )

    def __call__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Call `function` for each chunk. It is bound: neither it nor `args` has a `self`."""
        chunk_size = self._options.chunk_size
        selected = self._select_arguments(args, kwargs)
        batch_size = self._batch_size(selected)
        if batch_size <= chunk_size:
            return function(*args, **kwargs)

        # Slicing copies containers, which would lose what the function writes to them. So an
        # argument with nothing to slice is passed as it is.
        batched = {}
        for key, value in selected.items():
            if any(map(self._has_batch, tensors_in(value))):
                batched[key] = value

        # Looping over a count of chunks lets one graph serve all batch sizes with that count.
        lengths = [chunk_size for _ in range((batch_size - 1) // chunk_size)]
        lengths.append(batch_size - chunk_size * len(lengths))
        outputs = []
        for index, length in enumerate(lengths):
            chunk = map_leaves(partial(self._slice, index * chunk_size, length), batched)
            chunk_args = [chunk.get(position, value) for position, value in enumerate(args)]
            chunk_kwargs = {name: chunk.get(name, value) for name, value in kwargs.items()}
            outputs.append(function(*chunk_args, **chunk_kwargs))
        return map_leaves(partial(self._join, lengths, (args, kwargs)), *outputs)

    def _select_arguments(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> dict[_ArgumentKey, Any]:
        """Return the arguments that the options name, whether passed by position or by keyword."""
        options = self._options
        select_all = not options.indices and not options.names
        num_positional = max(len(args), len(self._positional_names))
        indices = [index + num_positional if index < 0 else index for index in options.indices]
        names = list(options.names)
        for index, name in enumerate(self._positional_names):
            if index in indices or name in names:
                indices.append(index)
                names.append(name)

        selected: dict[_ArgumentKey, Any] = {}
        for index, value in enumerate(args):
            if select_all or index in indices:
                selected[index] = value
        for name, value in kwargs.items():
            if select_all or name in names:
                selected[name] = value
        return selected

    def _batch_size(self, selected: dict[_ArgumentKey, Any]) -> int:
        """Return the batch size that the selected tensors agree on. A size of 1 broadcasts."""
        dim = self._options.batch_dim
        sizes = []
        for key, value in selected.items():
            for tensor in tensors_in(value):
                if _has_dim(tensor, dim):
                    sizes.append((key, tensor.shape[dim]))
                elif tensor.ndim > 0:
                    raise ValueError(
                        f"{self._argument_name(key)} of {self._label} is {list(tensor.shape)}, "
                        f"which has no batch_dim {dim}"
                    )
        if not sizes:
            raise ValueError(
                f"none of the arguments of {self._label} that are to be sliced has a batch"
            )

        sizes = [(key, size) for key, size in sizes if size != 1]
        if not sizes:
            return 1
        first_key, batch_size = sizes[0]
        for key, size in sizes[1:]:
            if size != batch_size:
                raise ValueError(
                    f"the batch sizes in a call of {self._label} differ: "
                    f"{self._argument_name(first_key)} has {batch_size} and "
                    f"{self._argument_name(key)} has {size}"
                )
        return batch_size

    def _argument_name(self, key: _ArgumentKey) -> str:
        if isinstance(key, str):
            return key
        if key < len(self._positional_names):
            return self._positional_names[key]
        return f"argument {key}"

    def _has_batch(self, leaf: Any) -> bool:
        if not isinstance(leaf, Tensor) or leaf.ndim == 0:
            return False
        return leaf.shape[self._options.batch_dim] != 1

    def _slice(self, start: int, length: int, leaf: Any) -> Any:
        if self._has_batch(leaf):
            return leaf.narrow(self._options.batch_dim, start, length)
        return leaf

    def _join(self, lengths: list[int], inputs: Any, *leaves: Any) -> Any:
        """Join one output of all chunks. `leaves` has its value for each of them."""
        first = leaves[0]
        if not all(isinstance(leaf, Tensor) for leaf in leaves):
            self._check_all_equal(leaves)
            return first
        if all(leaf is first for leaf in leaves):
            is_parameter = isinstance(first, torch.nn.Parameter)
            if is_parameter or any(tensor is first for tensor in tensors_in(inputs)):
                return first
            raise ValueError(
                f"{self._label} returns one and the same tensor for every chunk, so that each may "
                "have overwritten the last; return a new one"
            )

        dim = self._options.batch_dim
        if not _sizes_follow_lengths(leaves, lengths, dim):
            raise ValueError(
                f"an output of {self._label} has no batch in dimension {dim}: it is "
                f"{list(first.shape)} for a chunk of {lengths[0]} and {list(leaves[-1].shape)} for "
                f"one of {lengths[-1]}"
            )
        return torch.cat(leaves, dim)

    def _check_all_equal(self, leaves: Sequence[Any]) -> None:
        first = leaves[0]
        for leaf in leaves[1:]:
            if leaf is first:
                continue
            # `==` on an array gives an array, which does not count as equal.
            if type(leaf) is not type(first) or (leaf == first) is not True:
                raise ValueError(
                    f"an output of {self._label} is {first!r:.60} for one chunk and {leaf!r:.60} "
                    "for another; only tensors can be joined"
                )


def _parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        # Most of torch's own functions have no signature.
        return [
            Parameter("args", Parameter.VAR_POSITIONAL),
            Parameter("kwargs", Parameter.VAR_KEYWORD),
        ]


def _starts_with_self(parameters: list[Parameter], function: Callable[..., Any]) -> bool:
    if not parameters:
        return False
    if parameters[0].name == "cls":
        # Outside a class, `cls` is an ordinary name, as for a class token.
        scope, _, _ = getattr(function, "__qualname__", "").rpartition(".")
        # A scope such as "f.<locals>" is a function's.
        return scope != "" and not scope.endswith(">")
    return parameters[0].name == "self"


def _has_dim(tensor: Tensor, dim: int) -> bool:
    return -tensor.ndim <= dim < tensor.ndim


def _sizes_follow_lengths(outputs: Sequence[Tensor], lengths: list[int], dim: int) -> bool:
    """Whether each output's size in `dim` is the same multiple of its chunk's length.

    The multiple is above 1 for a batch that has been flattened into the next dimension.
    """
    if not all(_has_dim(output, dim) for output in outputs):
        return False
    multiple = outputs[0].shape[dim] // lengths[0]
    for output, length in zip(outputs, lengths, strict=True):
        if output.shape[dim] != multiple * length:
            return False
    return True
