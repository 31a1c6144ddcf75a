"""Tell whether a module runs the code that its library shipped, or somebody's replacement."""

import sys

from torch import nn

from glowplug.hf.fused.families import Family, class_path_of
from glowplug.hf.stock_code import is_defined_in

ROPE_FUNCTION = "apply_rotary_pos_emb"


class NotFusable(Exception):
    """A block cannot be shown to compute what the fused kernels do. The message says why."""


def check_class(name: str, module: nn.Module | None, class_path: str) -> None:
    """Raise unless `module` is of exactly that class, and the class has its own `forward`."""
    if module is None:
        raise NotFusable(f"{name} is missing")
    cls = type(module)
    if class_path_of(cls) != class_path:
        raise NotFusable(f"{name} is a {class_path_of(cls)}, not a {class_path}")
    if not is_defined_in(cls.forward, cls.__module__):
        raise NotFusable(f"{cls.__name__}.forward has been replaced")


def check_rope_function(family: Family) -> None:
    """Raise if the function that the family's attention calls for RoPE has been replaced."""
    function = getattr(sys.modules[family.module_name], ROPE_FUNCTION, None)
    # Where the package `kernels` is installed, transformers has it wrap the function in a module.
    is_wrapped = isinstance(function, nn.Module) and hasattr(function, "kernel_layer_name")
    if not is_wrapped and not is_defined_in(function, family.module_name):
        raise NotFusable(f"{family.module_name}.{ROPE_FUNCTION} has been replaced")
