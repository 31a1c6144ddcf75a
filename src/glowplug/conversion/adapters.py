"""PEFT's wrappers. Each takes a module's place, and keeps that module as its `base_layer`.

A conversion replaces the base layer, and leaves the adapter's own layers dense. PEFT is not
imported: its wrappers are known by their attributes.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from glowplug.conversion.places import find_places, hidden

BASE_LAYER = "base_layer"
# Where a `PeftModel` keeps the model that it was made from.
_MODEL_PREFIX = "base_model.model."
PART_OF_AN_ADAPTER = "it is part of an adapter"


def is_adapter_wrapper(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def without_wrappers(path: str) -> str:
    """Return the path that a module had before PEFT wrapped it."""
    return ".".join(name for name in path.split(".") if name != BASE_LAYER)


def spellings(path: str) -> set[str]:
    """Return the paths by which a pattern may name a module: with PEFT's additions, or without."""
    unwrapped = without_wrappers(path)
    return {path, unwrapped, unwrapped.removeprefix(_MODEL_PREFIX)}


def why_base_stays_dense(wrapper: nn.Module) -> str | None:
    """Return None for plain LoRA, which only calls its base layer."""
    is_lora = hasattr(wrapper, "lora_A") and type(wrapper).__name__ == "Linear"
    if not is_lora or getattr(wrapper, "lora_variant", None):
        return "its adapter is no plain LoRA, and may need the dense weight"
    if wrapper.merged:
        return "its adapter is merged; unmerge it, or merge and unload it"
    return None


@contextmanager
def adapters_lifted(model: nn.Module) -> Iterator[dict[str, str]]:
    """Take the wrappers out of the model, and put them back around what is then in their places.

    A wrapper whose base layer must stay dense is hidden together with that layer.

    Yields:
        For the path of each such wrapper that has weights to convert, the reason.
    """
    places = find_places(model, is_adapter_wrapper)
    reasons = {}
    lifted = []
    for wrapper, wrapper_places in places.items():
        if isinstance(wrapper._modules.get(BASE_LAYER), nn.Embedding | None):
            continue
        reason = why_base_stays_dense(wrapper)
        if reason is None:
            lifted.append(wrapper)
        else:
            reasons[wrapper_places[0].path] = reason

    with hidden({wrapper: each for wrapper, each in places.items() if wrapper not in lifted}):
        try:
            for wrapper in lifted:
                for place in places[wrapper]:
                    place.put(wrapper.get_submodule(BASE_LAYER))
                # Or the wrapper would keep the dense weight alive.
                wrapper._modules[BASE_LAYER] = None

            yield reasons
        finally:
            for wrapper in lifted:
                wrapper._modules[BASE_LAYER] = places[wrapper][0].get()
                for place in places[wrapper]:
                    place.put(wrapper)
