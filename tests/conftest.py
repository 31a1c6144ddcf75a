import os
import tempfile

import pytest
import torch

from glowplug.cli import run

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every combination, not a subset")


def pytest_configure(config):
    os.environ.pop("GLOWPLUG_TABLES", None)
    # Never the user's own cache. Workers inherit the folder, and so share what they compile.
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
        return
    folder = tempfile.TemporaryDirectory(prefix="glowplug-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ["GLOWPLUG_CACHE_DIR"] = os.environ.get("GLOWPLUG_TEST_CACHE_DIR", folder.name)
    os.environ["TRITON_CACHE_DIR"] = os.path.join(folder.name, "triton")


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        # An interpreting process cannot compile, so it runs the value tests and nothing else.
        if INTERPRETING and item.path.parent.name != "kernels":
            return False
        return config.getoption("--full") or not item.get_closest_marker("full")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def glowplug(capsys, monkeypatch):
    """Run the command in this process, with no GPU. Returns its status, stdout and stderr."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    # So that the variable is put back after `--tables` has set it.
    monkeypatch.setenv("GLOWPLUG_TABLES", "")
    return lambda *arguments: (run([str(a) for a in arguments]), *capsys.readouterr())
