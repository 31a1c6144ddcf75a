"""The first promise: a program or script written against a release keeps working."""

import importlib

import pytest

import glowplug as gp
from tests.promises import flags, names
from tests.promises.objects import OBJECTS
from tests.promises.support import needs_transformers, recorded_cases


def assert_no_breaks(breaks):
    assert not breaks, "\n".join(breaks)


@pytest.mark.parametrize(("release", "path", "recorded"), recorded_cases("names.json"))
def test_a_module_keeps_its_names_and_their_signatures(release, path, recorded):
    module = importlib.import_module(path)
    breaks = []
    for name, old in recorded["names"].items():
        new = names.describe(getattr(module, name)) if hasattr(module, name) else None
        breaks += names.find_breaks(f"{path}.{name}", old, new)
    assert_no_breaks(breaks)
    assert set(recorded["__all__"]) <= set(getattr(module, "__all__", ()))


@pytest.mark.parametrize(("release", "name", "recorded"), recorded_cases("objects.json"))
def test_a_returned_object_keeps_its_attributes(release, name, recorded):
    make, _ = OBJECTS[name]
    new = names.describe_attributes(make(), list(recorded["members"]))
    assert_no_breaks(names.find_breaks(name, recorded, new))


@pytest.mark.parametrize("name", ["blocks", pytest.param("hf", marks=needs_transformers)])
def test_a_subpackage_needs_no_import_of_its_own(name, monkeypatch):
    module = importlib.import_module(f"glowplug.{name}")
    # Importing it has set the attribute, which a new process would not have.
    monkeypatch.delattr(gp, name)
    assert getattr(gp, name) is module


@pytest.mark.parametrize("name", ["LateCompileError", "ReloadError"])
def test_an_error_is_one_class_under_both_of_its_paths(name):
    assert getattr(gp, name) is getattr(importlib.import_module("glowplug.errors"), name)


@pytest.fixture(scope="module")
def commands():
    return flags.describe_commands()


@pytest.mark.parametrize(("release", "command", "recorded"), recorded_cases("commands.json"))
def test_a_command_keeps_its_flags(release, command, recorded, commands):
    assert_no_breaks(flags.find_breaks(command, recorded, commands.get(command)))
