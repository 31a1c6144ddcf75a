"""Find the modules that use a linear layer's `weight` instead of only calling the layer.

Glowplug's `Linear` has no `weight`, so such a layer must stay an `nn.Linear`. Mamba's mixer, for
one, multiplies by `self.dt_proj.weight`, and T5 asks for `self.wo.weight.dtype`.

A list of such classes would miss users' own, and those of each new release of transformers. So this
asks Python which attributes a class's methods access.
"""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from types import CodeType

from torch import nn

from glowplug._util.code_objects import with_inner_code


def find_weight_reader(model: nn.Module, path: str) -> nn.Module | None:
    """Return the outermost submodule of `model` that uses the weight of the layer at `path`."""
    *parent_names, layer_name = path.split(".")
    parent = model
    for name in parent_names:
        parent = parent.get_submodule(name)
        if reads_weight(parent, layer_name) or _ties_weight(parent, layer_name):
            return parent
    return None


def reads_weight(module: nn.Module, layer_name: str) -> bool:
    """Whether a method of `module` uses the weight of a layer of that name."""
    cls: type = type(module)
    return layer_name in _weight_owners(cls)


def _ties_weight(module: nn.Module, layer_name: str) -> bool:
    """Whether `module` is a model within the model, which ties that weight to another."""
    tied_names = getattr(type(module), "_tied_weights_keys", None) or ()
    return any(f".{name}".endswith(f".{layer_name}.weight") for name in tied_names)


@cache
def _weight_owners(cls: type) -> frozenset[str]:
    """Return each `name` for which a method of the class, or of a base, has `name.weight`."""
    names = set()
    for code in _methods_of(cls):
        if "weight" not in code.co_names:
            continue
        # EXTENDED_ARG only widens the number in the instruction after it.
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for owner, access in pairwise(steps):
            if access.opname in ("LOAD_ATTR", "STORE_ATTR") and access.argval == "weight":
                # Python 3.13 can load two variables in one instruction. The owner is the last.
                names.add(owner.argval[-1] if isinstance(owner.argval, tuple) else owner.argval)
    return frozenset(names)


def _methods_of(cls: type) -> Iterator[CodeType]:
    for base in cls.__mro__:
        # What every model inherits, such as resizing the embeddings, does not run in a forward.
        if base.__module__.startswith(("torch.", "transformers.modeling_utils")):
            continue
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            # `_init_weights` fills the weights of a new model, long before any layer is swapped.
            if inspect.isroutine(function) and name != "_init_weights":
                code = getattr(inspect.unwrap(function), "__code__", None)
                if code is not None:
                    yield from with_inner_code(code)
