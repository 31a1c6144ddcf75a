"""Give a model's tensors the names of its published checkpoints, by transformers' own rules.

transformers renames tensors as it loads them, and joins some, such as the experts of an MoE block.
It can undo both for dense tensors. Quantized modules need only the names.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    PrefixChange,
    WeightConverter,
    revert_weight_conversion,
)

_WEIGHT = ".weight"
# How a conversion names one projection of every expert, such as `.experts.*.w1.weight`.
_EACH_EXPERT = re.compile(r"(?P<group>.*)\.\*\.(?P<projection>\w+)\.weight")


class PublishedNames:
    """Maps the names of `model` to those in a checkpoint. Without `enabled`, they are the same."""

    def __init__(self, model: PreTrainedModel, *, enabled: bool = True) -> None:
        self._model = model
        self._conversions = _conversions_of(model) if enabled else []
        self._renamings: list[Any] = []
        # Each converter with its inverse.
        self._converters: list[tuple[Any, Any]] = []
        for conversion in reversed(self._conversions):
            if isinstance(conversion, WeightConverter):
                self._converters.append((conversion, conversion.reverse_transform()))
            else:
                self._renamings.append(conversion.reverse_transform())

    def tensor(self, name: str) -> str:
        """Rename a tensor that is stored as it is."""
        for renaming in self._renamings:
            name, _ = renaming.rename_source_key(name)
        return name

    def module(self, path: str) -> str:
        """Rename a module that has a `weight`."""
        name = self.tensor(path + _WEIGHT)
        return name.removesuffix(_WEIGHT) if name.endswith(_WEIGHT) else path

    def quantized_linear(self, path: str) -> str:
        """Rename a quantized layer. It stays a module of its own, even if published as a part.

        Raises:
            ValueError: transformers would rearrange a weight of that name as it loads it.
        """
        for converter, _ in self._converters:
            if _matches(converter, path + _WEIGHT):
                raise ValueError(
                    f"cannot save {path}: transformers rearranges its weight on loading, which "
                    "packed values do not allow; leave it unquantized with `ignore`"
                )
        return self.module(path)

    def experts(
        self, path: str, parameter: str, roles: Sequence[str], count: int
    ) -> list[list[str]]:
        """Name the modules that a parameter of stacked experts is stored as, by role and expert.

        Experts that are published stacked get compressed-tensors' names, such as `0.up_proj`.
        """
        group, projections = path, [f"{role}_proj" for role in roles]
        for converter, inverse in self._converters:
            first_name, pattern = inverse.rename_source_key(f"{path}.{parameter}")
            if pattern is None or not isinstance(converter.operations[0], MergeModulelist):
                continue
            first = _EACH_EXPERT.fullmatch(first_name)
            targets = [_EACH_EXPERT.fullmatch(target) for target in inverse.target_patterns]
            found = [target["projection"] for target in targets if target is not None]
            if first is not None and len(found) == len(roles):
                group, projections = first["group"], found
            break
        return [
            [self.module(f"{group}.{expert}.{projection}") for expert in range(count)]
            for projection in projections
        ]

    def dense(self, tensors: dict[str, Tensor], quantized: Collection[str]) -> dict[str, Tensor]:
        """Rename and rearrange dense tensors, but join none that a `quantized` layer belongs to."""
        names = [path + suffix for path in quantized for suffix in (_WEIGHT, ".bias")]
        blocked = {
            id(converter)
            for converter, inverse in self._converters
            if any(_matches(inverse, name) for name in names)
        }
        conversions = [each for each in self._conversions if id(each) not in blocked]
        if not conversions:
            return tensors
        stand_in: Any = object.__new__(type(self._model))
        vars(stand_in).update(vars(self._model), _weight_conversions=conversions)
        # Some conversions look up a parameter's shape, and the model no longer has its experts'.
        vars(stand_in)["get_parameter"] = tensors.__getitem__
        return revert_weight_conversion(stand_in, tensors)


def _matches(conversion: Any, name: str) -> bool:
    _, pattern = conversion.rename_source_key(name)
    return pattern is not None


def _conversions_of(model: PreTrainedModel) -> list[Any]:
    """Return the family's conversions.

    Only some of a family's checkpoints have certain prefixes. Such a one is restored if the model's
    own checkpoint had it, whether Glowplug or transformers has read that.
    """
    used = vars(model).get("glowplug_renamings") or vars(model).get("_weight_conversions") or ()
    used_prefixes = [_identity(each) for each in used if isinstance(each, PrefixChange)]
    return [
        conversion
        for conversion in get_model_conversion_mapping(model, add_legacy=False)
        if not isinstance(conversion, PrefixChange) or _identity(conversion) in used_prefixes
    ]


def _identity(conversion: Any) -> tuple[object, ...]:
    return conversion.source_patterns, conversion.scope_prefix
