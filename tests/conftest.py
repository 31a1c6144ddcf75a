import gc
import os
import tempfile

import pytest
import torch

from glowplug.cli import run

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
_DRY_RUN_VALUES = ["test_values.py", "test_fusion.py"]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every combination, not a subset")
    parser.addoption("--dry-run", action="store_true", help="run b12x with no GPU, and only that")
    parser.addoption(
        "--simulate",
        action="store_true",
        help="run only the kernel tests, on their PTX, and the simulator's own tests",
    )
    parser.addoption(
        "--target", action="append", default=[], help="with --simulate, only this architecture"
    )


def pytest_configure(config):
    if config.getoption("--simulate"):
        from tests.simulator import plugin

        config.pluginmanager.register(plugin, "simulator")
    elif config.getoption("--target"):
        raise pytest.UsageError("--target needs --simulate")
    os.environ.pop("GLOWPLUG_TABLES", None)
    # Only `tests/b12x` turns it on, so that the rest pass whether or not b12x is installed.
    os.environ["GLOWPLUG_B12X"] = "0"
    # Never the user's own cache. Workers inherit the folder, and so share what they compile.
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
        return
    folder = tempfile.TemporaryDirectory(prefix="glowplug-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ["GLOWPLUG_CACHE_DIR"] = os.environ.get("GLOWPLUG_TEST_CACHE_DIR", folder.name)
    os.environ["TRITON_CACHE_DIR"] = os.path.join(folder.name, "triton")
    os.environ["B12X_COMPILE_CACHE_DIR"] = os.path.join(os.environ["GLOWPLUG_CACHE_DIR"], "b12x")


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        if config.getoption("--simulate"):
            return config.pluginmanager.get_plugin("simulator").is_simulated(item)
        if item.path.parent.name == "simulator":
            return False
        # A dry run cannot be undone, and an interpreting process cannot compile.
        if config.getoption("--dry-run"):
            if item.path.name not in (_DRY_RUN_VALUES if INTERPRETING else ["test_compiles.py"]):
                return False
        elif INTERPRETING and item.path.parent.name != "kernels":
            return False
        return config.getoption("--full") or not item.get_closest_marker("full")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_collection_finish():
    # Or every full collection would walk all of torch and transformers.
    gc.freeze()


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
