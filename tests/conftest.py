import gc
import os
import tempfile

import pytest
import torch

from glowplug._util import threads
from glowplug.cli import run
from tests.devices import device, launched, target  # noqa: F401
from tests.sleeping.support import tensor_bytes  # noqa: F401
from tests.support import INTERPRETING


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
    # Only the tests of b12x turn it on, so that the rest pass whether or not it is installed.
    os.environ["GLOWPLUG_B12X"] = "0"
    # Or the tests could not tell whether a new release of transformers works.
    os.environ["GLOWPLUG_UNTESTED_TRANSFORMERS"] = "1"
    # Or TRL would report each trainer that a test makes to the hub.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # Never the user's own cache. Workers inherit the folder, and so share what they compile.
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
        return
    folder = tempfile.TemporaryDirectory(prefix="glowplug-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ["GLOWPLUG_CACHE_DIR"] = os.environ.get("GLOWPLUG_TEST_CACHE_DIR", folder.name)
    os.environ["TRITON_CACHE_DIR"] = os.path.join(folder.name, "triton")
    os.environ["B12X_COMPILE_CACHE_DIR"] = os.path.join(os.environ["GLOWPLUG_CACHE_DIR"], "b12x")


def _suits_this_process(item):
    """Whether a test's markers fit the mode of this run. The markers are in `pyproject.toml`."""
    config, has_marker = item.config, item.get_closest_marker
    if config.getoption("--simulate"):
        return config.pluginmanager.get_plugin("simulator").is_simulated(item)
    if has_marker("simulator") or (has_marker("full") and not config.getoption("--full")):
        return False
    # A dry run cannot be undone, and an interpreting process cannot compile.
    if config.getoption("--dry-run"):
        return bool(has_marker("dry_run_values" if INTERPRETING else "dry_run_compiles"))
    if INTERPRETING:
        return bool(has_marker("kernel"))
    return True


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _suits_this_process(item)])
    items[:] = filter(_suits_this_process, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
        # Earlier graphs and tensors would spoil a capture or a count if freed during this test.
        gc.collect()


def pytest_collection_finish():
    # Or every full collection would walk all of torch and transformers.
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _stop_background_warmups():
    """Or a later test would count what they compile."""
    yield
    threads._stop_all()


@pytest.fixture
def glowplug(capsys, monkeypatch):
    """Run the command in this process, with no GPU. Returns its status, stdout and stderr."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    # So that the variable is put back after `--tables` has set it.
    monkeypatch.setenv("GLOWPLUG_TABLES", "")
    return lambda *arguments: (run([str(a) for a in arguments]), *capsys.readouterr())
