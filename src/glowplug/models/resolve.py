"""Find and read what a MODEL argument names: a folder, a file, a built-in profile or a hub id."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from glowplug._util.messages import with_printable_errors
from glowplug.models.ignoring import warn_of_unused_patterns
from glowplug.models.profiles import built_in_profiles, read_profile
from glowplug.models.shapes import SETTING_NAMES, ModelShapes
from glowplug.models.specs import ModelSpecs, to_specs

logger = logging.getLogger(__name__)

DEFAULT_PROFILE = "qwen3-30b-a3b-fp8"
# "owner/name", unless it ends as the name of a config or a profile does.
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)(?<!\.toml)", re.IGNORECASE)


class UnknownModelError(ValueError):
    """A MODEL argument names nothing."""


@with_printable_errors
def read_model(model: str | os.PathLike[str], **settings: Any) -> ModelSpecs:
    """Return the specs of a model's layers, without reading its weights.

    Args:
        model: A folder with a `config.json`, a config file, a `.toml` profile, the name of a
            built-in profile, or a Hugging Face hub id. They are tried in that order.
        **settings: Fields of `Settings`. One that is None keeps the model's default.

    Raises:
        UnknownModelError: `model` is none of those.
        ValueError: The file is malformed, or a setting is unknown or does not fit the model.
    """
    for name in settings:
        if name not in SETTING_NAMES:
            known = ", ".join(SETTING_NAMES)
            raise ValueError(f"settings: unknown key {name!r:.60}; known: {known}")
    shapes = _read_shapes(model)
    logger.debug("Read the shapes of %s from %s", shapes.name, shapes.source)
    chosen = {name: value for name, value in settings.items() if value is not None}
    chosen_settings = replace(shapes.settings, **chosen)
    # Not in `to_specs`: `hf.load` has the modules, and so knows of more than a config does.
    warn_of_unused_patterns(shapes, chosen_settings.ignore)
    return to_specs(shapes, chosen_settings)


def _read_shapes(model: str | os.PathLike[str]) -> ModelShapes:
    text = os.fspath(model)
    path = Path(os.path.expanduser(text))
    # As a path, the empty string would be the current folder.
    is_folder, is_file = bool(text) and os.path.isdir(path), os.path.isfile(path)
    profiles = built_in_profiles()
    if is_file and path.suffix.lower() == ".toml":
        return read_profile(path)
    if not (is_folder or is_file) and text.lower() in profiles:
        return read_profile(profiles[text.lower()])

    # Imported only now, since the model families would slow down `import glowplug`.
    from glowplug.models import config_files

    if is_file:
        return config_files.read_file(path)
    if is_folder:
        shapes, _ = config_files.read_folder(path.resolve().name, path)
        return shapes
    if isinstance(model, str) and is_hub_id(text):
        shapes, _ = config_files.read_config_file(text, config_files.download_config(text))
        return shapes
    raise UnknownModelError(
        f"{text!r:.200} is no file, folder or built-in profile; "
        f"the profiles are {', '.join(profiles)}"
    )


def is_hub_id(text: str) -> bool:
    """Whether `text` looks like "owner/name", and there is no local folder named "owner"."""
    return _HUB_ID.fullmatch(text) is not None and not os.path.isdir(Path(text).parent)
