"""Keep `save_pretrained` right after `glowplug.convert`.

A library that does not know packed tensors would save a folder that loads as random weights.
"""

import importlib
from collections.abc import Iterable
from typing import Any, NoReturn

from glowplug.conversion.places import Place

# Importing one of these makes its library's `save_pretrained` fit Glowplug's layers.
_INTEGRATIONS = {"transformers": "glowplug.hf", "diffusers": "glowplug.diffusers"}


def prepare_saving(places: Iterable[Place]) -> None:
    """Have each module around these places either save its layers packed, or refuse to save.

    Any class of a library counts, since the user may convert only the blocks of one of its models.
    """
    owners = {owner for place in places for owner in place.ancestors}
    packages = {owner: _packages_of(type(owner)) for owner in owners}
    libraries = _INTEGRATIONS.keys() & set().union(*packages.values())
    # PEFT saves only adapters.
    can_save = {"peft", *filter(_import_integration, sorted(libraries))}
    for owner in owners:
        if hasattr(type(owner), "save_pretrained") and can_save.isdisjoint(packages[owner]):
            vars(owner)["save_pretrained"] = _refuse_saving


def _packages_of(cls: type) -> set[str]:
    return {base.__module__.partition(".")[0] for base in cls.__mro__}


def _import_integration(library: str) -> bool:
    """Return False if the library is too old for it, or another that it needs is missing."""
    try:
        importlib.import_module(_INTEGRATIONS[library])
    except ImportError:
        return False
    return True


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        "from_pretrained could not read this model back, since glowplug.convert has packed its "
        "weights; save its state_dict(). A transformers or diffusers model can be saved where "
        "glowplug.hf or glowplug.diffusers can be imported"
    )
