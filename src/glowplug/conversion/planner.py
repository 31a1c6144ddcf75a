"""Decide which linear layers of any torch model are replaced, and in which formats."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from glowplug._util.checks import FLOAT_DTYPES, dtype_name
from glowplug._util.messages import give_warning
from glowplug._util.module_patterns import check_patterns, matches
from glowplug._util.modules import own_tensors
from glowplug.conversion import adapters
from glowplug.conversion.offload import has_only_device_hooks
from glowplug.conversion.places import Place, find_places
from glowplug.conversion.report import ModuleReport, first_level_outside_libraries
from glowplug.conversion.weight_readers import modules_asked_for_parameters, reads_weight
from glowplug.formats import get_format
from glowplug.layers import Linear
from glowplug.layers.storage import join_names

# One format for all layers, or a format for each pattern. None keeps what a pattern names dense.
FormatChoice = str | Mapping[str, str | None]

# A subclass of `nn.Linear` that defines no methods but these computes the same.
_HARMLESS_METHODS = frozenset({"__init__", "reset_parameters", "extra_repr", "__repr__"})
# Their own fast paths read the weights of their layers. `disable_fast_path` turns those off.
_WITH_FAST_PATH = (nn.TransformerEncoderLayer, nn.TransformerEncoder)


@dataclass(frozen=True)
class Candidate:
    """A dense layer, its places in the model, and the format that it is to get."""

    module: nn.Linear
    places: Sequence[Place]
    format: str

    @property
    def path(self) -> str:
        return adapters.without_wrappers(self.places[0].path)


def check_formats(name: str, value: object) -> dict[str, str | None]:
    """Return a `FormatChoice` as a format for each pattern."""
    if isinstance(value, str):
        value = {"*": value}
    if not isinstance(value, Mapping):
        raise TypeError(
            f"{name} must be a format or a dict from patterns to formats, "
            f"got {type(value).__name__}"
        )
    if not value:
        raise ValueError(f"{name} is an empty dict")
    check_patterns(name, list(value))
    return {
        pattern: None if format_name is None else get_format(format_name).name
        for pattern, format_name in value.items()
    }


class LinearPlanner:
    """Plans the conversion of one model, and notes in `report` why any other layer stays.

    Args:
        model: The model. Planning does not change it.
        formats: A format for each pattern. The first pattern that matches a layer counts.
        ignore: Patterns of the modules that stay as they are.
    """

    def __init__(
        self, model: nn.Module, formats: Mapping[str, str | None], ignore: Sequence[str]
    ) -> None:
        self.report = ModuleReport()
        self._model = model
        self._formats = formats
        self._ignore = ignore

    def plan(
        self, decided: Mapping[str, str] = {}, kept: Mapping[str, str] = {}
    ) -> list[Candidate]:
        """Return the layers to replace.

        Args:
            decided: By path, formats that win over the patterns', but not over `ignore`.
            kept: By path, the caller's reasons to keep layers dense on purpose.
        """
        candidates = []
        for module, places in find_places(self._model, _is_linear).items():
            assert isinstance(module, nn.Linear)
            path = adapters.without_wrappers(places[0].path)
            format_name = decided.get(path) or self._format_for(places)
            if reason := self._why_kept(module, places) or kept.get(path):
                self._keep(module, path, reason)
            elif format_name is None:
                self._keep(module, path, "no pattern gives it a format")
            elif reason := _why_unsupported(module, places, format_name):
                self.report.add_unsupported(path, reason)
            elif isinstance(module, Linear):
                self.report.converted.append(path)
            else:
                candidates.append(Candidate(module, places, format_name))
        candidates = self._without_tied_weights(candidates)
        candidates = self._without_last_parameters(candidates)
        self.report.converted += [candidate.path for candidate in candidates]
        return candidates

    def warn_of_unused_patterns(self) -> None:
        paths = [path for path, _ in self._model.named_modules(remove_duplicate=False)]
        for kind, patterns in (("ignore", self._ignore), ("format", self._formats)):
            for pattern in patterns:
                if _first_match(paths, [pattern]) is None:
                    message = f"the {kind} pattern {pattern!r} matches no module"
                    give_warning(message, UserWarning, stacklevel=first_level_outside_libraries())

    def _keep(self, module: nn.Module, path: str, reason: str) -> None:
        if isinstance(module, Linear):
            self.report.converted.append(path)
        else:
            self.report.kept[path] = reason

    def _format_for(self, places: Sequence[Place]) -> str | None:
        pattern = _first_match([place.path for place in places], self._formats)
        return None if pattern is None else self._formats[pattern]

    def _why_kept(self, module: nn.Linear, places: Sequence[Place]) -> str | None:
        pattern = _first_match([place.path for place in places], self._ignore)
        if pattern is not None:
            return f"it matches the ignore pattern {pattern!r}"
        weight = module._parameters.get("weight")
        is_float32 = weight is not None and weight.dtype == torch.float32
        for place in places:
            for depth, ancestor in enumerate(place.ancestors):
                names = place.names[depth:]
                if adapters.is_adapter_wrapper(ancestor) and names[0] != adapters.BASE_LAYER:
                    return adapters.PART_OF_AN_ADAPTER
                float32_names = getattr(ancestor, "_keep_in_fp32_modules", None) or ()
                if is_float32 and any(name in names for name in float32_names):
                    return f"{type(ancestor).__name__} keeps it in float32"
        return None

    def _without_tied_weights(self, candidates: list[Candidate]) -> list[Candidate]:
        """A packed copy of a weight that stays dense elsewhere would only take more memory."""
        replaced = {candidate.module for candidate in candidates}
        staying: dict[int, str] = {}
        for path, module in self._model.named_modules():
            if module not in replaced:
                staying |= {id(t): join_names(path, name) for name, t in own_tensors(module)}
        remaining = []
        for candidate in candidates:
            other = staying.get(id(candidate.module.weight))
            if other is None:
                remaining.append(candidate)
            else:
                self.report.kept[candidate.path] = f"its weight is also {other}, which stays dense"
        return remaining

    def _without_last_parameters(self, candidates: list[Candidate]) -> list[Candidate]:
        """Leave one layer to a module that is asked for a parameter, and would have none."""
        remaining = {candidate.module: candidate for candidate in candidates}
        asked_by = defaultdict(list)
        for owner in self._model.modules():
            for module in modules_asked_for_parameters(owner):
                asked_by[module].append(type(owner).__name__)
        for module, owners in asked_by.items():
            holders = [each for each in module.modules() if list(each.parameters(recurse=False))]
            if holders and all(holder in remaining for holder in holders):
                first = remaining.pop(holders[0])  # type: ignore[call-overload]
                reason = f"{owners[0]} asks for a parameter, and would find none without it"
                self.report.add_unsupported(first.path, reason)
        return list(remaining.values())


def disable_fast_path(module: nn.Module) -> None:
    """Make torch's encoders call their layers, as they do in training."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear)


def _first_match(paths: Iterable[str], patterns: Iterable[str]) -> str | None:
    spellings = {each for path in paths for each in adapters.spellings(path)}
    for pattern in patterns:
        if any(matches(path, pattern) for path in spellings):
            return pattern
    return None


def _why_unsupported(module: nn.Linear, places: Sequence[Place], format_name: str) -> str | None:
    if isinstance(module, Linear):
        if module.spec.format == format_name:
            return None
        return f"it is already {module.spec.format}, and is not quantized again to {format_name}"
    reason = _why_not_plain(module)
    if reason is not None:
        return reason
    for place in places:
        reason = _why_owner_needs_weight(place)
        if reason is not None:
            return reason
    try:
        get_format(format_name).check_k(module.weight.shape[1])
    except ValueError as error:
        return str(error)
    return None


def _why_not_plain(module: nn.Linear) -> str | None:
    """Return why the module may compute more than `x @ weight.T + bias` from ordinary tensors."""
    if parametrize.is_parametrized(module) or "weight" not in module._parameters:
        return "its weight is computed from other tensors"
    for cls in type(module).__mro__:
        if cls in nn.Linear.__mro__:
            continue
        for name, member in vars(cls).items():
            is_code = callable(member) or isinstance(member, property)
            if is_code and name not in _HARMLESS_METHODS:
                return f"{type(module).__name__} is a subclass with its own {name}"
    if "forward" in vars(module) and not has_only_device_hooks(module):
        return "its forward has been replaced"
    tensors = dict(own_tensors(module))
    if module._modules or not tensors.keys() <= {"weight", "bias"}:
        return "it holds more than a weight and a bias"
    for name, tensor in tensors.items():
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            return f"its {name} is no plain, dense tensor"
        if tensor.dtype not in FLOAT_DTYPES.values():
            return f"its {name} is {dtype_name(tensor.dtype)}"
    if module.weight.ndim != 2 or module.weight.numel() == 0:
        return f"its weight has the shape {list(module.weight.shape)}"
    return None


def _why_owner_needs_weight(place: Place) -> str | None:
    for depth, ancestor in enumerate(place.ancestors):
        names = [name for name in place.names[depth:] if name != adapters.BASE_LAYER]
        if adapters.is_adapter_wrapper(ancestor):
            reason = adapters.why_base_stays_dense(ancestor)
            if reason is not None:
                return reason
        elif type(ancestor).forward in (cls.forward for cls in _WITH_FAST_PATH):
            continue
        elif names and reads_weight(ancestor, names):
            return f"{type(ancestor).__name__} reads its weight directly"
    return None
