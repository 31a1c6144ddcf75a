"""Find the tensors of a checkpoint that the model has no use for, and transformers would skip."""

from collections.abc import Collection

from torch import nn

from glowplug.checkpoints.schemes import Quantization
from glowplug.checkpoints.sources import SOURCE_FLOATS, FileSource, Source
from glowplug.checkpoints.suffixes import FIELD_OF_SUFFIX, SHORT_SCALE
from glowplug.hf.names import Renamer
from glowplug.weights.names import DEFAULT_FUSED_NAMES, NameIndex


def find_stray_scales(source: FileSource, quantization: Quantization, rename: Renamer) -> list[str]:
    """Return the stored names that look like scales, but lie beside a dense weight.

    A script that dequantizes a checkpoint may leave them behind. If the config still names a
    format, it is not known whether they have been applied, so they are left for loading to refuse.
    """
    names = set(source.names)
    is_dense_checkpoint = not quantization.used()
    stray = []
    for stored in source.names:
        path, _, leaf = stored.rpartition(".")
        suffix, weight = f".{leaf}", f"{path}.weight"
        is_scale = FIELD_OF_SUFFIX.get(suffix, "values") != "values"
        if not is_scale or weight not in names or source.describe(weight)[0] not in SOURCE_FLOATS:
            continue
        name = rename(stored)
        if name and not rename.is_own_name(name) and (is_dense_checkpoint or suffix == SHORT_SCALE):
            stray.append(stored)
    return stray


def find_unused_names(
    model: nn.Module, source: Source, rename: Renamer, quantized_paths: Collection[str]
) -> list[str]:
    """Return the stored names that the model has no place for."""
    index = NameIndex(model, DEFAULT_FUSED_NAMES, fills_meta=True)
    model_names = {stored: name for stored in source.names if (name := rename(stored))}
    claimed = {stored for stored, _ in index.find_destinations(model_names)}
    loaded_paths = {model_names[stored].rpartition(".")[0] for stored in claimed}
    # An unknown tensor beside a quantized weight may change what its values mean.
    exact_paths = loaded_paths.intersection(quantized_paths)
    unused = []
    for stored, name in model_names.items():
        path, _, leaf = name.rpartition(".")
        has_weight = rename.is_own_name(f"{path}.weight")
        is_spare_bias = leaf == "bias" and has_weight and not rename.is_own_name(name)
        is_unknown = stored not in claimed and not index.may_ignore(name)
        if is_spare_bias or (is_unknown and path not in exact_paths):
            unused.append(stored)
    return unused
