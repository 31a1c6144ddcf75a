"""Describe the commands and their flags as JSON, and find the changes that break a script."""

from typing import Any, get_args, get_type_hints
from unittest import mock

import typer

from tests.promises.support import run_command

Json = dict[str, Any]


def describe_commands() -> Json:
    """Describe every command of `glowplug`, under names such as "glowplug cache export"."""
    # The application object has no public name, so catch it as the command line starts it.
    with mock.patch.object(typer.Typer, "__call__", autospec=True, return_value=0) as start:
        run_command("--help")
    return describe_application("glowplug", start.call_args.args[0])


def describe_application(name: str, application: typer.Typer) -> Json:
    return _describe_command(name, typer.main.get_command(application))


def _describe_command(name: str, command: Any) -> Json:
    """Positional arguments go by their place, and flags by each of their spellings."""
    inputs: Json = {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for position, argument in enumerate(arguments):
        inputs[f"argument {position}"] = _describe_input(command, argument)
    for option in command.params:
        if option.param_type_name == "option":
            for spelling in option.opts:
                inputs[spelling] = _describe_input(command, option)
            for spelling in option.secondary_opts:
                inputs[spelling] = _describe_input(command, option) | {"type": "off switch"}
    for spelling in command.context_settings.get("help_option_names", ()):
        inputs[spelling] = {"type": "switch", "required": False, "repeats": False, "default": False}
    described = {name: inputs}
    for word, subcommand in getattr(command, "commands", {}).items():
        described |= _describe_command(f"{name} {word}", subcommand)
    return described


def _types_within(annotation: Any) -> list[Any]:
    """Return `[int, NoneType]` for `list[int] | None`."""
    parts = get_args(annotation)
    return [each for part in parts for each in _types_within(part)] if parts else [annotation]


def _describe_input(command: Any, parameter: Any) -> Json:
    # Typer's own description of a type differs between its versions.
    types = _types_within(get_type_hints(command.callback)[parameter.name])
    if getattr(parameter, "is_flag", False):
        takes = "switch"
    elif int in types:
        takes = "integer"
    elif float in types:
        takes = "number"
    else:
        takes = "text"
    return {
        "type": takes,
        "required": parameter.required,
        "repeats": parameter.multiple or parameter.nargs == -1,
        "default": None if parameter.required else parameter.default,
    }


# An input may come to accept more than it did.
_WIDER_TYPES = {"integer": ("number", "text"), "number": ("text",)}


def find_breaks(command: str, old: Json, new: Json | None) -> list[str]:
    """Return each way in which the inputs `new` would break a script written against `old`."""
    if new is None:
        return [f"{command} is gone"]
    breaks = []
    for name, before in old.items():
        if (now := new.get(name)) is None:
            breaks.append(f"{name} is gone")
            continue
        if now["type"] not in (before["type"], *_WIDER_TYPES.get(before["type"], ())):
            breaks.append(f"the type of {name} was {before['type']} and is {now['type']}")
        if before["repeats"] and not now["repeats"]:
            breaks.append(f"{name} can no longer be repeated")
        if not before["required"] and now["default"] != before["default"]:
            breaks.append(f"the default of {name} was {before['default']} and is {now['default']}")
    for name, now in new.items():
        was_required = name in old and old[name]["required"]
        if now["required"] and not was_required:
            breaks.append(f"{name} has become required")
    return [f"{command}: {each}" for each in breaks]
