"""From a config file or a profile to the specs of a model's layers.

1. `resolve.py` finds the file that a MODEL argument names.
   `config_files.py` fetches and reads those of a checkpoint.
2. `config.py` reads a `config.json`, and `profiles.py` a profile, into `ModelShapes`. For a config,
   `families.py` says how the blocks of each `model_type` are built, and `features.py` what they
   compute between their layers. `describing/` builds a model of any other family to find out.
3. `specs.py` applies the `Settings`, such as quantization and tensor parallelism, to get specs.
   `roles.py` puts those of a block together.
4. From the specs, `launches.py` counts the launches of a decode step, on the modules that
   `meta_modules.py` makes. `memory.py` counts its bytes, and the memory that the model needs.
"""

from glowplug.models.resolve import DEFAULT_PROFILE, UnknownModelError, read_model
from glowplug.models.shapes import Settings
from glowplug.models.specs import BlockGroup, LayerGroup, ModelSpecs

__all__ = [
    "DEFAULT_PROFILE",
    "BlockGroup",
    "LayerGroup",
    "ModelSpecs",
    "Settings",
    "UnknownModelError",
    "read_model",
]
