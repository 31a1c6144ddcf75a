"""The combinations that value tests cover."""

import pytest
import torch

from glowplug.ops.limits import Limits
from tests.support import BF16, FP16, INTERPRETING, TARGETS, pairwise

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
# These only choose between the binaries of the other recipes.
_MIXED_RECIPES = ("fp8_block/auto", "nvfp4/calibrated")


def on_default_target(target, *_):
    """A `quick` for `pairwise`, in tests whose other targets matter only once compiled."""
    return target in ("sm120", "gpu")


def marked(cases, *, variants=lambda *case: True, simulated=()):
    """Add the marks that choose cases for the simulator.

    variants: tells whether a case is needed to launch every variant.
    simulated: the cases of the quick subset.
    """
    result = []
    for case in cases:
        marks = list(case.marks)
        if variants(*case.values):
            marks.append(pytest.mark.variants)
        if tuple(case.values) in simulated:
            marks.append(pytest.mark.simulated)
        result.append(pytest.param(*case.values, marks=marks, id=case.id))
    return result


def weighted_cases(simulated):
    """Every target, recipe and dtype."""
    # The other targets have the layouts and most of the tiles of these two.
    cases = pairwise(
        VALUE_TARGETS,
        RECIPES,
        (BF16, FP16),
        quick=lambda target, *_: target in ("sm90", "sm120", "gpu"),
    )
    return marked(
        cases, variants=lambda _, recipe, __: recipe not in _MIXED_RECIPES, simulated=simulated
    )


def pipeline_cases(simulated):
    """Every target, with each recipe that has a main loop of its own. All of them are `full`."""
    recipes = [
        recipe
        for recipe in RECIPES
        if recipe not in (*_MIXED_RECIPES, "nvfp4/static", "fp8_tensor/calibrated")
    ]
    return marked(pairwise(VALUE_TARGETS, recipes, quick=lambda *_: False), simulated=simulated)


def skip_if_interpreting():
    if INTERPRETING:
        pytest.skip("the interpreter has no pipeline, and these sizes take it too long")


def parse(recipe):
    """Return the format, `activations`, and whether the weights carry an input scale."""
    form, mode = recipe.split("/")
    activations = {"calibrated": "auto", "static": "quantized"}.get(mode, mode)
    return form, activations, mode in ("calibrated", "static")


def declared(layer):
    return set(layer.selection.plan.binaries(Limits(2**30)))
