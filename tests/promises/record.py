"""Write down what a release promises, in `tests/promises/releases/<commit>/`.

Check the release out into a folder of its own, and run this from the root of the present checkout,
in an environment with the extras `dev` and `b12x`. It needs no GPU and no network.

    git worktree add ../release COMMIT
    PYTHONPATH=../release/src python -m tests.promises.record

Commit the new folder, which the tests find by themselves. Before recording a new release, add what
is new in it: names here, returned objects to `objects.py`, JSON to `fields.py`, layers to
`layers.py`, other files to `inputs/`, `writers.py` and `readers.py`, and a check of each new
variable to `test_programs.py`.

What programs rely on:

    names.json           public functions and classes, with their signatures and members
    objects.json         the attributes of what those return
    commands.json        commands and their flags
    fields.json          the fields of each command's JSON, and of each report's
    targets.json         the names of architectures and cards
    variables.json       the environment variables

What users store, and what a test must find in it:

    profiles/, tables/, suites/, result.json, cache/, bundle.zip
    contents.json        what the release itself read from those
    state_dicts/, save_pretrained/
    weights.json         checksums of the weights that were saved there
    outputs.safetensors  what those layers and models computed
"""

import dataclasses
import importlib
import inspect
import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

import torch

import glowplug
from tests.promises import fields, flags, names, readers, writers
from tests.promises.objects import OBJECTS
from tests.promises.support import RELEASES_FOLDER, plain_machine

CHECKOUT = Path(glowplug.__file__).parents[2]

# Everything in the `__all__` of these is public.
EXPORTING_MODULES = (
    "glowplug",
    "glowplug.backends.b12x",
    "glowplug.blocks",
    "glowplug.hf",
    "glowplug.testing",
)
SINGLE_NAMES = ("glowplug.models.Settings", "glowplug.formats.producers.read_quantization")
# These pages are for contributors, and say that what they import is not public.
INTERNAL_PAGES = ("adding-an-op.md",)


def documentation() -> str:
    """Return the text of the release's README, docs and examples."""
    files = [
        CHECKOUT / "README.md",
        *CHECKOUT.glob("docs/**/*.md"),
        *CHECKOUT.glob("examples/*.py"),
    ]
    return "\n".join(file.read_text() for file in sorted(files) if file.name not in INTERNAL_PAGES)


def documented_paths() -> list[str]:
    """Return the dotted paths of the functions and classes that the documentation names."""
    text = documentation()
    paths = {f"glowplug{rest}" for rest in re.findall(r"\b(?:glowplug|gp)((?:\.\w+)+)", text)}
    for module, imported in re.findall(r"from (glowplug[\w.]*) import ([\w, ]+)", text):
        paths |= {f"{module}.{name.strip()}" for name in imported.split(",")}
    # Methods are recorded with their classes.
    in_modules = [p for p in paths if inspect.ismodule(pkgutil.resolve_name(p.rpartition(".")[0]))]
    return sorted(path for path in in_modules if not inspect.ismodule(pkgutil.resolve_name(path)))


def public_names() -> dict[str, Any]:
    """Describe each public name, by module."""
    errors = importlib.import_module("glowplug.errors")
    paths = [f"glowplug.errors.{name}" for name, _ in inspect.getmembers(errors, inspect.isclass)]
    for module in EXPORTING_MODULES:
        paths += [f"{module}.{name}" for name in importlib.import_module(module).__all__]

    modules: dict[str, Any] = {}
    for path in sorted({*paths, *SINGLE_NAMES, *documented_paths()}):
        module, _, name = path.rpartition(".")
        entry = modules.setdefault(module, {"__all__": [], "names": {}})
        entry["names"][name] = names.describe(pkgutil.resolve_name(path))
    for module in EXPORTING_MODULES:
        modules[module]["__all__"] = sorted(importlib.import_module(module).__all__)
    return modules


def returned_objects() -> dict[str, Any]:
    described = {}
    for name, (make, attributes) in OBJECTS.items():
        described[name] = names.describe_attributes(make(), attributes.split())
        if missing := set(attributes.split()) - described[name]["members"].keys():
            raise ValueError(f"{name} has no {sorted(missing)}")
    return described


def documented_targets() -> dict[str, Any]:
    """Describe each word in backquotes that the release takes as a target."""
    targets = {}
    for word in sorted(set(re.findall(r"`([\w-]+)`", documentation()))):
        with suppress(ValueError):
            targets[word] = dataclasses.asdict(glowplug.Target.parse(word))
    return targets


def variables() -> list[str]:
    sources = "\n".join(file.read_text() for file in CHECKOUT.glob("src/**/*.py"))
    return sorted(set(re.findall(r"\bGLOWPLUG_[A-Z0-9_]+", sources)))


def json_fields(folder: Path) -> dict[str, Any]:
    described = {}
    for name, make in fields.OUTPUTS.items():
        with TemporaryDirectory() as scratch:
            described[name] = fields.describe_fields(make(folder, Path(scratch)))
    return described


def check_for_local_paths(folder: Path) -> None:
    """Refuse a recording that tells where it was made."""
    contents = {str(file): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    with zipfile.ZipFile(folder / "bundle.zip") as bundle:
        contents |= {name: bundle.read(name) for name in bundle.namelist()}
    for place in CHECKOUT, Path.cwd(), sys.prefix, f"{gettempdir()}/":
        for name, data in contents.items():
            if os.fsencode(place) in data:
                raise ValueError(f"{name} holds the path {place}")


def write_json(path: Path, data: Any) -> None:
    path.write_text(_format_json(data) + "\n")


def _format_json(data: Any, indent: str = "") -> str:
    """Keep short values on one line, so that a parameter or a flag takes one line to read."""
    one_line = json.dumps(data)
    if not isinstance(data, dict | list) or len(indent + one_line) <= 90:
        return one_line
    inner = indent + " "
    if isinstance(data, list):
        lines = [inner + _format_json(item, inner) for item in data]
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    lines = [f"{inner}{json.dumps(k)}: {_format_json(v, inner)}" for k, v in data.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def record(folder: Path) -> None:
    write_json(folder / "names.json", public_names())
    write_json(folder / "objects.json", returned_objects())
    write_json(folder / "commands.json", flags.describe_commands())
    write_json(folder / "targets.json", documented_targets())
    write_json(folder / "variables.json", variables())

    torch.manual_seed(0)
    write_json(folder / "weights.json", writers.write_weights(folder))
    writers.write_files(folder)
    contents = {name: read(folder) for name, read in readers.READERS.items()}
    write_json(folder / "contents.json", contents)
    write_json(folder / "fields.json", json_fields(folder))
    check_for_local_paths(folder)


def main() -> None:
    git = ["git", "-C", CHECKOUT, "rev-parse", "--short=7", "HEAD"]
    destination = RELEASES_FOLDER / subprocess.check_output(git, text=True).strip()
    if destination.exists():
        raise SystemExit(f"{destination} exists, and a recording is never replaced")
    with TemporaryDirectory() as scratch, plain_machine():
        os.environ["GLOWPLUG_CACHE_DIR"] = os.path.join(scratch, "cache")
        draft = Path(scratch, "draft")
        draft.mkdir()
        record(draft)
        shutil.copytree(draft, destination)
    print(f"Recorded {CHECKOUT} in {destination}")


if __name__ == "__main__":
    main()
