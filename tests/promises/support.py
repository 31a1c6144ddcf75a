"""Finding the recordings, and running the command line in this process."""

import io
import json
import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch

RELEASES_FOLDER = Path(__file__).with_name("releases")
RELEASES = sorted(folder for folder in RELEASES_FOLDER.glob("*") if folder.is_dir())

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)

# Recorded entries whose keys start with these.
_NEED_TRANSFORMERS = ("glowplug.hf", "generate", "save_pretrained")
needs_transformers = pytest.mark.skipif(
    find_spec("transformers") is None, reason="transformers is not installed"
)


def read_json(path: Path) -> Any:
    return json.loads(path.read_text())


def recorded_cases(file_name: str, prefix: str = "") -> list[Any]:
    """Return the test parameters (release's folder, key, value) for each entry of a JSON file.

    prefix: only the entries whose keys start with this.
    """
    cases = []
    for release in RELEASES:
        for key, value in read_json(release / file_name).items():
            if not key.startswith(prefix):
                continue
            marks = [needs_transformers] if key.startswith(_NEED_TRANSFORMERS) else []
            cases.append(pytest.param(release, key, value, id=f"{release.name}-{key}", marks=marks))
    return cases


def assert_no_breaks(breaks: list[str]) -> None:
    assert not breaks, "\n".join(breaks)


@contextmanager
def plain_machine() -> Iterator[None]:
    """Stand for a machine with no GPU and no b12x. The environment is put back afterwards."""
    with (
        mock.patch.dict(os.environ, GLOWPLUG_B12X="0"),
        mock.patch.object(torch.cuda, "is_available", return_value=False),
    ):
        os.environ.pop("GLOWPLUG_TABLES", None)
        os.environ.pop("B12X_COMPILE_CACHE_DIR", None)
        yield


def run_command(*arguments: object) -> tuple[int, str, str]:
    """Run `python -m glowplug ARGUMENTS`. Return its exit status, stdout and stderr."""
    stdout, stderr, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["glowplug", *map(str, arguments)]),
        # `--tables` sets a variable.
        mock.patch.dict(os.environ),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        try:
            runpy.run_module("glowplug", run_name="__main__")
        except SystemExit as stop:
            status = stop.code or 0
    return status, stdout.getvalue(), stderr.getvalue()


def command_json(*arguments: object, statuses: tuple[int, ...] = (0,)) -> Any:
    """Run a command with `--json`, check its exit status and return what it printed."""
    status, stdout, stderr = run_command(*arguments, "--json")
    assert status in statuses, f"exit status {status}: {stderr}{stdout}"
    return json.loads(stdout)
