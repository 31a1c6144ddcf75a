"""Bring the less usual ways in which exporters store scales to the form that `reading.py` takes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from glowplug._util.messages import give_warning
from glowplug.checkpoints.suffixes import (
    DOTTED_OF_FLAT,
    FIELD_OF_SUFFIX,
    INPUT_SCALES,
    QWEIGHT,
    VALUES,
)
from glowplug.layers.staging.reading import ModuleWeights
from glowplug.layers.storage import CheckpointModule, Part

# The parts of an expert that have the same input, and so are calibrated together.
_PARTNER = {"gate": "up", "up": "gate"}


def with_dotted_suffixes(module: CheckpointModule) -> CheckpointModule:
    """Read stacked experts that are parameters, such as `up_proj` and `up_proj_scale_inv`."""
    # transformers may have renamed a module's `weight` to such a parameter, but not its scales.
    suffixes = module.tensors.keys()
    has_dotted_scales = "" in suffixes and not suffixes.isdisjoint(FIELD_OF_SUFFIX)
    if suffixes.isdisjoint(DOTTED_OF_FLAT) and not has_dotted_scales:
        return module
    tensors = {}
    for suffix, tensor in module.tensors.items():
        dotted = DOTTED_OF_FLAT.get(suffix, suffix) or ".weight"
        if dotted in tensors:
            raise ValueError(f"{module.name(suffix)} gives what another name has given already")
        tensors[dotted] = tensor
    return replace(module, tensors=tensors)


def split_scales_of_parts(module: CheckpointModule, num_parts: int) -> list[CheckpointModule]:
    """Take apart a fused matrix's scales, if it has one for each part: `[..., num_parts]`.

    Returns the whole module once for each part, with that part's scales. If no scale is stored in
    this way, or the parts' scales are equal, the list has just one module.
    """
    values = _values_of(module)
    if num_parts < 2 or values is None or values.ndim < 2 or values.shape[-2] == num_parts:
        return [module]
    per_part = {
        suffix: tensor
        for suffix, tensor in module.tensors.items()
        if FIELD_OF_SUFFIX.get(suffix, "values") != "values"
        and tensor.shape == (*values.shape[:-2], num_parts)
    }
    parts_are_alike = all(_has_equal_columns(scales) for scales in per_part.values())
    modules = []
    for index in range(1 if parts_are_alike else num_parts):
        own_scales = {suffix: scales[..., index] for suffix, scales in per_part.items()}
        modules.append(replace(module, tensors=module.tensors | own_scales))
    return modules


def _has_equal_columns(scales: Tensor) -> bool:
    return scales.is_meta or bool((scales.float() == scales[..., :1].float()).all())


def with_zeros_for_idle_experts(
    modules: Mapping[Part, CheckpointModule], experts: Sequence[int]
) -> dict[Part, CheckpointModule]:
    """Give an input scale of zero to each of `experts` that has none, where others have one.

    Some exporters write no scale for an expert that calibration never reached, and others zero.
    A source with only some of the experts is left alone: those keep the scales that they have.
    """
    filled = dict(modules)
    suffix_of = {part: _input_scale_suffix(module) for part, module in modules.items()}
    examples = {part.name: (part, suffix) for part, suffix in suffix_of.items() if suffix}
    for name, (example, suffix) in examples.items():
        parts = [Part(name, expert) for expert in experts]
        if not all(part in modules and _values_of(modules[part]) is not None for part in parts):
            continue
        zero = torch.zeros_like(modules[example].tensors[suffix])
        for part in parts:
            # A gate with a scale shows that tokens did reach the expert, so one of its up is lost.
            partner = Part(_PARTNER.get(name, name), part.expert)
            if suffix_of[part] is None and suffix_of.get(partner) is None:
                tensors = modules[part].tensors | {suffix: zero}
                filled[part] = replace(modules[part], tensors=tensors)
    return filled


def without_unset_input_scale(name: str, data: ModuleWeights) -> ModuleWeights:
    """Drop the zero of an idle expert that is a `Linear`, with no other expert's scale to take."""
    if data.weight is None or "values" not in data.fields:
        return data
    scale = data.weight.input_scale
    if scale is None or scale.is_meta or scale.any():
        return data
    message = f"{name}: the input scale is zero, so the layer is read as not calibrated"
    give_warning(message, RuntimeWarning, stacklevel=2)
    weight = replace(data.weight, input_scale=None)
    return replace(data, weight=weight, fields=data.fields - {"input_scale"})


def without_placeholder_bias(module: CheckpointModule) -> CheckpointModule:
    """AutoGPTQ stores a bias of zeros for each module that has none."""
    bias = module.tensors.get(".bias")
    if QWEIGHT not in module.tensors or bias is None or bias.is_meta or bias.any():
        return module
    return replace(module, tensors={s: t for s, t in module.tensors.items() if s != ".bias"})


def _values_of(module: CheckpointModule) -> Tensor | None:
    return next((module.tensors[suffix] for suffix in VALUES if suffix in module.tensors), None)


def _input_scale_suffix(module: CheckpointModule) -> str | None:
    return next((suffix for suffix in module.tensors if suffix in INPUT_SCALES), None)
