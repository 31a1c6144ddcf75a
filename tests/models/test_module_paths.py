"""The paths that `ignore` matches in a config are those of the modules that transformers builds."""

import pytest
import torch

from glowplug.checkpoints.schemes import Quantization
from glowplug.models.config import read_config
from tests.models.test_configs import CASES, DENSE, build, their_config, transformers

_RENAMED_FAMILIES = ("mixtral", "granitemoe")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        pytest.param(
            kind, changes, id=kind, marks=() if kind in _RENAMED_FAMILIES else pytest.mark.full
        )
        for kind, changes in CASES
    ],
)
def test_every_layer_is_at_its_path(kind, changes):
    values = DENSE | changes | {"model_type": kind}
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    with torch.device("meta"):
        modules = dict(build(their_config(values)).named_modules(prefix="model"))
    *blocks, _ = read_config(kind, values, Quantization()).blocks
    for _, shapes in blocks:
        for shape in shapes:
            (path,) = shape.paths
            module = modules[path]
            if shape.op == "gemm":
                assert module.weight.shape == (shape.fields["n"], shape.fields["k"])
            else:
                kinds = {"moe": "Experts", "delta_net": "DeltaNet"}
                assert kinds.get(shape.op, "Attention") in type(module).__name__
