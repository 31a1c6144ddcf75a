"""Say at once what this machine lacks. This imports only the standard library."""

import sys
from importlib import import_module
from importlib.util import find_spec

# Machines that are set up for torch and transformers tend to lack these, and may have no network.
# `make gpu-check-deps` downloads them into build/deps, where `scripts/gpu-check` finds them.
DOWNLOADED = ("msgspec", "tomlkit")
# pytest, and the rest of Glowplug's dependencies.
INSTALLED = (
    "filelock",
    "huggingface_hub",
    "numpy",
    "pytest",
    "regex",
    "rich",
    "safetensors",
    "torch",
    "triton",
    "typer",
)


def exit_if_missing():
    lines = []
    to_download = [name for name in DOWNLOADED if find_spec(name) is None]
    if to_download:
        lines.append(f"gpu-check needs {' and '.join(to_download)}. {_how_to_download()}")
    to_install = [name for name in INSTALLED if find_spec(name) is None]
    if to_install:
        command = f"{sys.executable} -m pip install {' '.join(to_install)}"
        lines.append(f"gpu-check needs {', '.join(to_install)}. Run: {command}")
    if lines:
        sys.exit("\n".join(lines))


def exit_if_unusable():
    """A package in build/deps is found but cannot be imported if it is for another Python."""
    for name in DOWNLOADED:
        try:
            import_module(name)
        except ImportError as error:
            sys.exit(f"gpu-check cannot import {name}: {error}. {_how_to_download()}")


def warn_if_no_transformers():
    """Only the end-to-end stage needs it, so the others can still run."""
    if find_spec("transformers") is None:
        command = f"{sys.executable} -m pip install transformers"
        print(f"The end-to-end stage will fail without transformers. Run: {command}", flush=True)


def _how_to_download():
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return (
        "On a machine with a network, run this, and then bring build/deps along with the "
        f"checkout: make gpu-check-deps PYTHON_VERSION={version}"
    )
