"""Describe public functions and classes as JSON, and find the changes that break their callers."""

import dataclasses
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

Json = dict[str, Any]

# The special methods that a program uses through Python's syntax.
_OPERATORS = ("__await__", "__call__", "__getitem__", "__iter__", "__len__")
_BY_POSITION = (Parameter.POSITIONAL_ONLY.name, Parameter.POSITIONAL_OR_KEYWORD.name)
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD.name, Parameter.KEYWORD_ONLY.name)
_VARIADIC = (Parameter.VAR_POSITIONAL.name, Parameter.VAR_KEYWORD.name)


def describe(thing: Any) -> Json:
    """Describe a function or a class. Anything else only has to exist."""
    if inspect.isclass(thing):
        return _describe_class(thing)
    if inspect.isroutine(thing):
        return {"parameters": _describe_parameters(thing)}
    return {}


def describe_attributes(instance: Any, names: list[str]) -> Json:
    """Describe those of `names` that an object has. A name may be a dotted path."""
    members = {}
    for name in names:
        value = instance
        try:
            for part in name.split("."):
                value = getattr(value, part)
        except AttributeError:
            continue
        members[name] = describe(value) if inspect.isroutine(value) else {}
    return {"members": members}


def _describe_parameters(function: Callable[..., Any]) -> list[Json]:
    described = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self" or parameter.name.startswith("_"):
            continue
        entry = {"name": parameter.name, "kind": parameter.kind.name}
        if parameter.default is not Parameter.empty:
            entry["default"] = repr(parameter.default)
        described.append(entry)
    return described


def _describe_class(cls: type) -> Json:
    package = cls.__module__.partition(".")[0]
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == package]
    # Our own base classes may be rearranged. Those of Python, torch and transformers are what
    # `except` and `isinstance` rely on.
    foreign = [base for base in cls.__mro__[:-1] if base not in own]
    bases = [base.__name__ for base in foreign if base.__module__ not in ("abc", "typing")]

    members: Json = {}
    for name in sorted({name for base in own for name in vars(base)}):
        if name.startswith("_") and name not in _OPERATORS:
            continue
        member = getattr(cls, name)
        if inspect.isfunction(member) or inspect.ismethod(member):
            members[name] = describe(member)
        elif inspect.isdatadescriptor(member) or inspect.ismethoddescriptor(member):
            members[name] = {}
    if dataclasses.is_dataclass(cls):
        members |= {f.name: {} for f in dataclasses.fields(cls) if not f.name.startswith("_")}

    description = {"bases": bases, "members": members, "hashable": cls.__hash__ is not None}
    if inspect.isfunction(cls.__init__):
        description["parameters"] = _describe_parameters(cls)
    return description


def find_breaks(path: str, old: Json, new: Json | None) -> list[str]:
    """Return each way in which `new` would break a program written against `old`."""
    if new is None:
        return [f"{path} is gone"]
    breaks = []
    if "parameters" in old:
        if "parameters" in new:
            found = _parameter_breaks(old["parameters"], new["parameters"])
            breaks += [f"{path}: {each}" for each in found]
        else:
            breaks.append(f"{path} can no longer be called as before")
    elif "parameters" in new and "bases" not in old:
        breaks.append(f"{path} has become a function")
    for base in old.get("bases", ()):
        if base not in new.get("bases", ()):
            breaks.append(f"{path} is no longer a {base}")
    if old.get("hashable") and not new.get("hashable"):
        breaks.append(f"{path} is no longer hashable")
    for name, member in old.get("members", {}).items():
        breaks += find_breaks(f"{path}.{name}", member, new.get("members", {}).get(name))
    return breaks


def _parameter_breaks(old: list[Json], new: list[Json]) -> list[str]:
    breaks = []
    new_by_name = {parameter["name"]: parameter for parameter in new}
    new_order = [parameter["name"] for parameter in new if parameter["kind"] in _BY_POSITION]
    for position, before in enumerate(old):
        name = before["name"]
        if before["kind"] in _VARIADIC:
            if all(parameter["kind"] != before["kind"] for parameter in new):
                breaks.append(f"the variadic parameter {name} is gone")
            continue
        if (now := new_by_name.get(name)) is None:
            breaks.append(f"the parameter {name} is gone")
            continue
        if before["kind"] in _BY_POSITION and new_order[position : position + 1] != [name]:
            breaks.append(f"{name} is no longer at position {position}")
        if before["kind"] in _BY_NAME and now["kind"] not in _BY_NAME:
            breaks.append(f"{name} can no longer be passed by name")
        if "default" in before and now.get("default") != before["default"]:
            default = now.get("default", "missing")
            breaks.append(f"the default of {name} was {before['default']} and is {default}")
    old_names = {parameter["name"] for parameter in old}
    for now in new:
        is_required = "default" not in now and now["kind"] not in _VARIADIC
        if is_required and now["name"] not in old_names:
            breaks.append(f"the new parameter {now['name']} is required")
    return breaks
