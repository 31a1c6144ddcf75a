"""From a config file or a profile to the specs of a model's layers."""

from glowplug.models.resolve import DEFAULT_PROFILE, UnknownModelError, read_model
from glowplug.models.shapes import Settings
from glowplug.models.specs import LayerGroup, ModelSpecs

__all__ = [
    "DEFAULT_PROFILE",
    "LayerGroup",
    "ModelSpecs",
    "Settings",
    "UnknownModelError",
    "read_model",
]
