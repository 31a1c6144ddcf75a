"""Map a checkpoint's tensor names to a transformers model's, by transformers' own rules.

Those rules know only dense weights. A tensor that comes with a quantized weight, such as its
scale, goes wherever the dense weight of its module would.
"""

import copy
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    GroupWeightRename,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from glowplug.checkpoints.sources import Source
from glowplug.checkpoints.suffixes import DOTTED_OF_FLAT, SUFFIXES
from glowplug.hf.config_check import check_same_computation, read_stored_config
from glowplug.hf.converted_source import Conversion, ConvertedSource, ModelRecipe
from glowplug.layers import Linear, MoE
from glowplug.weights.expert_stacks import PROJECTIONS_OF_STACK

_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)[0-9]+(?=\.)")

# What exports need beyond transformers' rules, as pairs of a pattern and its replacement. Each is
# tried only for a name that those rules do not place.
_EXPORT_RENAMES = (
    # A text-only model can load the text decoder of a multimodal checkpoint.
    (re.compile(r"(^|(?<=\.))language_model\."), ""),
    # An export may keep a block's experts one module deeper than transformers does.
    (re.compile(r"\.\w+\.experts\."), ".experts."),
)
# The rest of such a multimodal checkpoint.
_OTHER_MEDIA = r"^(model\.)?(visual|vision_model|vision_tower|audio_tower|multi_modal_projector)\."


class Match(NamedTuple):
    """What the rules make of one name of a checkpoint.

    Attributes:
        name: What the model calls the tensor.
        is_placed: The model has the tensor, or the weight that it comes with.
        conversion: How transformers would turn the dense weight into the model's, if that takes
            more than a new name.
    """

    name: str
    is_placed: bool
    conversion: Conversion | None = None


class Renamer:
    """The `rename` function that `WeightManager` uses for a transformers model.

    Args:
        model: The model, before or after its modules have been replaced.
        transforms: transformers' renamings and converters for it.
        folder: Where it was loaded from, if that is known.
    """

    def __init__(self, model: Any, transforms: Sequence[Any], folder: Path | None = None) -> None:
        self._original_config = {} if folder is None else read_stored_config(folder)
        self._rules = _Rules(model, transforms)
        self._skip_patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), _OTHER_MEDIA]
        self._skipped_names: set[str] = set()
        self._moe_paths = {
            path.removesuffix(".moe")
            for path, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, MoE)
        }
        self._recipe = ModelRecipe.of(model)

    @classmethod
    def for_model(cls, model: Any) -> Self:
        origin = model.config.name_or_path
        folder = Path(origin) if os.path.isdir(origin) else None
        return cls(model, get_model_conversion_mapping(model), folder)

    def __call__(self, name: str) -> str | None:
        """Return the model's name for a tensor of a checkpoint, or None to skip the tensor."""
        if name in self._rules.own_names:
            return name
        if name in self._skipped_names:
            return None
        match = self._rules.match(name)
        if not match.is_placed:
            for pattern in self._skip_patterns:
                if re.search(pattern, name) or re.search(pattern, match.name):
                    return None
        return match.name

    def skip(self, names: Iterable[str]) -> None:
        """Skip these names from now on. The model was loaded without them."""
        self._skipped_names.update(names)

    def used_renamings(self) -> list[Any]:
        """Return those of transformers' renamings that have matched a name so far."""
        return self._rules.used_renamings()

    def is_own_name(self, name: str) -> bool:
        """Whether the model, were it dense, would have a tensor of this name."""
        return name in self._rules.own_names

    def check_config(self, folder: Path) -> None:
        """Raise `ValueError` if the folder's config is of a model that computes differently."""
        check_same_computation(folder, self._recipe.config, self._original_config)

    def depends_on_other_names(self, name: str) -> bool:
        """Whether `convert_source` may change the tensor or its name. A stream holds those back."""
        conversion = self._rules.match(name).conversion
        if conversion is not None:
            return not self._is_for_moe_layer(conversion)
        return self._rules.is_in_group_of_renamings(name)

    def _is_for_moe_layer(self, conversion: Conversion) -> bool:
        """Whether it only stacks experts, which a `MoE` takes one by one."""
        is_on_glowplug = conversion.target.rpartition(".")[0] in self._moe_paths
        return is_on_glowplug and _stacks_experts(conversion)

    def convert_source(self, source: Source, *, stack_experts: bool = True) -> Source:
        """Return `source`, with the tensors that need more than this function's names converted.

        Args:
            source: A checkpoint, or a trainer's weights.
            stack_experts: Also stack the experts that no `MoE` takes one by one.
        """
        rules = self._rules.restarted()
        # A state dict has the model's names already, although the rules might rename some again.
        is_state_dict = all(name in rules.own_names for name in source.names)
        conversions: dict[str, Conversion] = {}
        aliases: dict[str, str] = {}
        # Some of transformers' renamings depend on the names that came before, in this order.
        for name in sorted(source.names, key=dot_natural_key):
            if name in self._skipped_names:
                continue
            match = rules.match(name)
            conversion = match.conversion
            if conversion is not None:
                is_left_apart = not stack_experts and _stacks_experts(conversion)
                if not (is_left_apart or self._is_for_moe_layer(conversion)):
                    conversions[name] = conversion
            elif match.is_placed and not is_state_dict and self(name) not in (match.name, None):
                aliases[match.name] = name
        if not conversions and not aliases:
            return source
        return ConvertedSource(source, conversions, aliases, self._recipe)


class _Rules:
    """transformers' rules for one model. They hold no reference to it."""

    def __init__(self, model: Any, transforms: Sequence[Any]) -> None:
        # transformers takes this as a state dict, and only asks whether a value is None.
        self.own_names = dict.fromkeys(_dense_names(model), True)
        self._paths = {path for path, _ in model.named_modules(remove_duplicate=False)}
        self._prefix: str = model.base_model_prefix
        self._unused_transforms = copy.deepcopy(list(transforms))
        self._start()

    def _start(self) -> None:
        transforms = copy.deepcopy(self._unused_transforms)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        # By name, with every expert's number as 0. A large model has few such names.
        self._expert_matches: dict[str, Match] = {}

    def used_renamings(self) -> list[Any]:
        return [each for each in self._renamings if each.was_used()]

    def is_in_group_of_renamings(self, name: str) -> bool:
        """Such a group applies only if the checkpoint has the first of its names."""
        for renaming in self._renamings:
            if not isinstance(renaming, GroupWeightRename):
                name, _ = renaming.rename_source_key(name)
            elif renaming._scoped_match(name) is not None:
                return True
        return False

    def restarted(self) -> Self:
        """Return the same rules as they were before they saw any name."""
        rules = copy.copy(self)
        rules._start()
        return rules

    def match(self, name: str) -> Match:
        number = _EXPERT_NUMBER.search(name)
        if number is None:
            return self._match(name)
        first_expert = _EXPERT_NUMBER.sub("0", name, count=1)
        if first_expert not in self._expert_matches:
            self._expert_matches[first_expert] = self._match(first_expert)
        match = self._expert_matches[first_expert]
        if match.name in self.own_names or ".experts.0." not in match.name:
            # The model has a module for each expert, or sorts them by rules of its own.
            return self._match(name)
        return match._replace(name=_EXPERT_NUMBER.sub(number[0], match.name, count=1))

    def _match(self, name: str) -> Match:
        found = self._place(name, suffix=".weight" if name.endswith(".weight") else "")
        if found is None:
            module, _, leaf = name.rpartition(".")
            found = self._place(f"{module}.weight", suffix=f".{leaf}")
        for suffix in DOTTED_OF_FLAT:
            # A stack of experts is a bare parameter, whose scales follow it after an underscore.
            if found is None and name.endswith(suffix):
                found = self._place(name.removesuffix(suffix), suffix=suffix)
        return found or self._match_export(name)

    def _place(self, dense_name: str, *, suffix: str) -> Match | None:
        """Apply transformers' rules. `suffix` is what the stored name has instead of `.weight`."""
        target, pattern = rename_source_key(
            dense_name, self._renamings, self._converters, self._prefix, self.own_names
        )
        if target not in self.own_names:
            if dense_name not in self.own_names:
                return None
            target, pattern = dense_name, None

        is_dense = suffix in ("", ".weight")
        name = target if is_dense else target.removesuffix(".weight") + suffix
        if pattern is None:
            # A bare parameter, such as a stack of experts, is a module once it is quantized.
            return Match(name, is_placed=True)
        if not is_dense and suffix not in SUFFIXES:
            return None

        converter = next(each for each in self._converters if pattern in each.source_patterns)
        conversion = Conversion(converter, pattern, target, suffix)
        if _stacks_experts(conversion):
            experts, _, stack = target.rpartition(".")
            projection = PROJECTIONS_OF_STACK[stack][converter.source_patterns.index(pattern)]
            name = f"{experts}.{dense_name.split('.')[-3]}.{projection}{suffix}"
        return Match(name, is_placed=True, conversion=conversion)

    def _match_export(self, name: str) -> Match:
        """Return the spelling that leads deepest into the model. `WeightManager` does the rest."""
        renamed, _ = rename_source_key(name, self._renamings, [])
        spellings = [renamed, name, f"{self._prefix}.{renamed}"]
        spellings.append(renamed.removeprefix(f"{self._prefix}."))
        for pattern, replacement in _EXPORT_RENAMES:
            spellings += [pattern.sub(replacement, each, count=1) for each in spellings]
        best = max(spellings, key=self._depth)
        if best != name and self._depth(best) > self._depth(name):
            # The rules may know the rest of the name, now that its start is right.
            return self._match(best)
        return Match(best, is_placed=False)

    def _depth(self, name: str) -> int:
        """Return how many of the name's leading parts are modules of the model."""
        parents = accumulate(name.split(".")[:-1], lambda parent, child: f"{parent}.{child}")
        return sum(parent in self._paths for parent in parents)


def _dense_names(model: nn.Module) -> Iterator[str]:
    """Yield the names in the state dict that the model has, or had, without Glowplug's layers."""
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Linear):
            leaves = ["weight"] if module.bias is None else ["weight", "bias"]
        else:
            # A parameter that a layer has taken over is still listed, as None.
            has_layer = any(hasattr(module, child) for child in ("moe", "paged"))
            tensors = {**module._parameters, **module._buffers}
            leaves = [
                leaf
                for leaf, tensor in tensors.items()
                if (tensor is not None or has_layer)
                and leaf not in module._non_persistent_buffers_set
            ]
        for leaf in leaves:
            yield f"{path}.{leaf}".removeprefix(".")


def _stacks_experts(conversion: Conversion) -> bool:
    """Whether the converter only stacks one projection, or gate and up, of all experts."""
    converter = conversion.converter
    projections = PROJECTIONS_OF_STACK.get(conversion.target.rpartition(".")[2], ())
    operations = [type(operation) for operation in converter.operations]
    expected = [MergeModulelist, Concatenate][: len(projections)]
    return len(projections) == len(converter.source_patterns) and operations == expected
