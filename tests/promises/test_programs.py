"""The first promise: a program or script written against a release keeps working."""

import dataclasses
import importlib
import shutil

import pytest

import glowplug as gp
from glowplug.backends import b12x
from tests.promises import fields, flags, names, readers
from tests.promises.objects import OBJECTS
from tests.promises.support import (
    assert_no_breaks,
    command_json,
    each_release,
    needs_transformers,
    read_json,
    recorded_cases,
)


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


@pytest.mark.parametrize(("release", "name", "recorded"), recorded_cases("fields.json"))
def test_json_keeps_its_fields(release, name, recorded, tmp_path):
    output = fields.OUTPUTS[name](release, tmp_path)
    assert_no_breaks(fields.find_breaks(recorded, fields.describe_fields(output)))


@pytest.mark.parametrize(("release", "name", "recorded"), recorded_cases("targets.json"))
def test_a_target_keeps_its_name(release, name, recorded):
    target = dataclasses.asdict(gp.Target.parse(name))
    assert_no_breaks(readers.find_differences(name, recorded, target))


def check_b12x_variable(release, monkeypatch, tmp_path):
    monkeypatch.setenv("GLOWPLUG_B12X", "0")
    assert b12x.probe("sm120").state == "turned off"


def check_cache_variable(release, monkeypatch, tmp_path):
    monkeypatch.setenv("GLOWPLUG_CACHE_DIR", str(tmp_path / "chosen"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert command_json("cache", "info")["folder"] == str(tmp_path / "chosen")
    assert command_json("cache", "info", "--cache-dir", tmp_path)["folder"] == str(tmp_path)
    monkeypatch.delenv("GLOWPLUG_CACHE_DIR")
    assert command_json("cache", "info")["folder"] == str(tmp_path / "glowplug")


def check_tables_variable(release, monkeypatch, tmp_path):
    monkeypatch.setenv("GLOWPLUG_TABLES", shutil.copy(release / "tables/sm121.toml", tmp_path))
    explained = command_json("explain", release / "profiles/one_gemm.toml", "--target=sm121")
    assert explained["measured_on"]["gemm.fp8_block"] == "a made-up card"


VARIABLE_CHECKS = {
    "GLOWPLUG_B12X": check_b12x_variable,
    "GLOWPLUG_CACHE_DIR": check_cache_variable,
    "GLOWPLUG_TABLES": check_tables_variable,
}


@each_release
def test_each_variable_keeps_its_effect(release, tmp_path):
    for name in read_json(release / "variables.json"):
        with pytest.MonkeyPatch.context() as monkeypatch:
            VARIABLE_CHECKS[name](release, monkeypatch, tmp_path)
