"""The combinations that value tests cover."""

import torch

from glowplug.backends.units import Limits
from tests.conftest import INTERPRETING
from tests.support import BF16, FP16, TARGETS, pairwise

# A GPU is one target, whatever the parameter says.
VALUE_TARGETS = TARGETS if INTERPRETING or not torch.cuda.is_available() else ("gpu",)
# "calibrated" is `auto` with a stored input scale, and "static" is `quantized` with one.
RECIPES = (
    "bf16/auto",
    "fp8_block/a16",
    "fp8_block/quantized",
    "fp8_block/auto",
    "nvfp4/a16",
    "nvfp4/quantized",
    "nvfp4/calibrated",
    "nvfp4/static",
    "fp8_tensor/calibrated",
    "fp8_channel/a16",
    "fp8_channel/quantized",
    "mxfp8/a16",
    "mxfp8/quantized",
    "mxfp4/auto",
    "mxfp4/quantized",
)
# The other targets have the layouts and most of the tiles of these two.
WEIGHTED = pairwise(
    VALUE_TARGETS,
    RECIPES,
    (BF16, FP16),
    quick=lambda target, *_: target in ("sm90", "sm120", "gpu"),
)


def parse(recipe):
    """Return the format, `activations`, and whether the weights carry an input scale."""
    form, mode = recipe.split("/")
    activations = {"calibrated": "auto", "static": "quantized"}.get(mode, mode)
    return form, activations, mode in ("calibrated", "static")


def declared(layer):
    return set(layer.selection.plan.binaries(Limits(2**30)))
