"""Find the modules that use the values of a linear layer's `weight` instead of calling the layer.

The `weight` of Glowplug's `Linear` has a shape, a dtype and a device but no values, so such a layer
must stay an `nn.Linear`. `nn.MultiheadAttention`, for one, passes `self.out_proj.weight` on.

A list of such classes would miss users' own. So this asks Python which attributes a class's methods
access. A use that this cannot see raises an error when it runs, and never gives wrong values.
"""

import dis
import inspect
from collections.abc import Iterator, Sequence
from functools import cache
from types import CodeType
from typing import NamedTuple

from torch import nn

from glowplug._util.code_objects import with_inner_code

# What the stand-in for a packed weight can answer.
_METADATA = frozenset(
    {"dtype", "device", "shape", "size", "ndim", "dim", "numel", "is_cuda", "is_meta"}
)
# A method with one of these words in its name prepares weights, and is no part of a forward pass.
_SETUP_WORDS = frozenset({"init", "initialize", "reset", "fuse", "unfuse", "load", "tie", "resize"})
# Every model inherits from one of these, whose own methods run no layer.
_BASE_CLASS_MODULES = (
    "torch.nn.modules.module",
    "transformers.modeling_utils",
    "diffusers.models.modeling_utils",
)
# In a path, this stands for any item of a list or dict of modules.
_ANY_ITEM = "[]"


class _Access(NamedTuple):
    """An expression such as `self.mlp[0]` or `attn.to_q`, whose attribute is then read.

    Attributes:
        variable: The variable that it starts from, or None if it starts from a call's result.
        names: The attributes and items that follow.
        other_names: All attribute names that the same function mentions.
    """

    variable: str | None
    names: tuple[str, ...]
    other_names: tuple[str, ...]


def reads_weight(owner: nn.Module, names: Sequence[str]) -> bool:
    """Whether a method of `owner` uses the weight of the layer that `names` lead to from it."""
    cls: type = type(owner)
    return any(_may_lead_to(access, owner, names) for access in _accesses(cls, "weight"))


def modules_asked_for_parameters(owner: nn.Module) -> Iterator[nn.Module]:
    """Yield each module of which `owner` takes `next(module.parameters())`, as for its dtype."""
    cls: type = type(owner)
    for access in _accesses(cls, "parameters"):
        if access.variable == "self" and "next" in access.other_names:
            module = owner
            for name in access.names:
                child = module._modules.get(name)
                if child is None:
                    break
                module = child
            else:
                yield module


def _may_lead_to(access: _Access, owner: nn.Module, names: Sequence[str]) -> bool:
    if access.variable == "self":
        if not access.names:
            return False
        if access.names[0] in owner._modules:
            return _are_same_path(access.names, names)
        # The first name is a property, which may return any submodule.
        access = access._replace(variable=access.names[0], names=access.names[1:])
    if access.names:
        return _are_same_path(access.names, names[-len(access.names) :])
    # A bare variable is named after the layer, or goes through a list of layers.
    if access.variable == names[-1]:
        return True
    return len(names) == 2 and names[1].isdigit() and names[0] in access.other_names


def _are_same_path(written: Sequence[str], names: Sequence[str]) -> bool:
    if len(written) != len(names):
        return False
    return all(each in (name, _ANY_ITEM) for each, name in zip(written, names, strict=True))


@cache
def _accesses(cls: type, attribute: str) -> frozenset[_Access]:
    """Return the expressions whose `attribute` the class's methods use for more than metadata."""
    accesses = set()
    for code in _inference_code(cls):
        if attribute not in code.co_names:
            continue
        # EXTENDED_ARG only widens the number in the instruction after it.
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if _is_attribute(step) and step.argval == attribute:
                if _reads_only_metadata(steps[index + 1 : index + 3]):
                    continue
                earlier = steps[:index]
                variable, names = _pop_expression(earlier)
                is_type_test = bool(earlier) and earlier[-1].argval == "isinstance"
                if not is_type_test:
                    accesses.add(_Access(variable, names, code.co_names))
    return frozenset(accesses)


def _is_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")


def _reads_only_metadata(following: Sequence[dis.Instruction]) -> bool:
    """Whether the instructions after a weight are like `.dtype` or `.data.device`."""
    for step in following:
        if not _is_attribute(step) or step.argval != "data":
            return _is_attribute(step) and step.argval in _METADATA
    return False


def _pop_expression(steps: list[dis.Instruction]) -> tuple[str | None, tuple[str, ...]]:
    """Remove the last instructions, back to the variable that they start from."""
    names: list[str] = []
    while steps:
        step = steps.pop()
        # Python 3.14 has made subscripts one of the binary operations.
        is_subscript = step.opname == "BINARY_SUBSCR" or step.argrepr == "[]"
        if _is_attribute(step):
            names.insert(0, step.argval)
        elif is_subscript and steps and steps[-1].opname.startswith("LOAD_"):
            key = steps.pop().argval
            is_known = isinstance(key, int) and key >= 0
            names.insert(0, str(key) if is_known else _ANY_ITEM)
        elif step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")):
            # Python 3.13 can name two variables in one instruction. The owner is the last.
            variable = step.argval[-1] if isinstance(step.argval, tuple) else step.argval
            return variable, tuple(names)
        else:
            break
    return None, tuple(names)


def _inference_code(cls: type) -> list[CodeType]:
    """Return the code of the class's methods, but for those that only its set-up calls."""
    code_by_name: dict[str, list[CodeType]] = {}
    for base in cls.__mro__:
        if base.__module__ in _BASE_CLASS_MODULES:
            continue
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            if inspect.isroutine(function):
                code = getattr(inspect.unwrap(function), "__code__", None)
                if code is not None:
                    code_by_name.setdefault(name, []).extend(with_inner_code(code))

    pending = [name for name in code_by_name if _SETUP_WORDS.isdisjoint(name.split("_"))]
    found = []
    while pending:
        for code in code_by_name.pop(pending.pop(), ()):
            found.append(code)
            pending += code.co_names
    return found
