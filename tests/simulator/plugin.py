"""The pytest side of `--simulate`: which tests run, and the summary of what they covered."""

import os

import pytest

from glowplug.target import Target
from tests.simulator.coverage import COVERAGE
from tests.simulator.runtime import ARCHITECTURES

_FOLDERS = ("kernels", "simulator")
# These check the tools around the kernels. They compile much, and launch nothing new.
_NOT_SIMULATED = ("test_fusion_counts.py", "test_instruments.py")


def pytest_configure(config):
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise pytest.UsageError("--simulate compiles kernels, so unset TRITON_INTERPRET")
    names = [f"sm{arch}" for arch in ARCHITECTURES]
    for name in config.getoption("--target"):
        if name not in names:
            raise pytest.UsageError(f"--target must be one of {', '.join(names)}, got {name!r}")
    # The same tests must run whether or not this machine has a GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_ignore_collect(collection_path):
    """Do not even import the other tests. Some need packages that the kernels do not."""
    is_test_file = collection_path.match("test_*.py")
    if is_test_file and collection_path.parent.name not in _FOLDERS:
        return True
    return None


def is_simulated(item: pytest.Item) -> bool:
    if item.path.parent.name not in _FOLDERS or item.path.name in _NOT_SIMULATED:
        return False
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    target = parameters.get("target", "sm120")
    chosen = item.config.getoption("--target")
    if Target.parse(target).arch not in ARCHITECTURES or (chosen and target not in chosen):
        return False
    return item.config.getoption("--full") or item.get_closest_marker("simulated") is not None


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["ptx_coverage"] = COVERAGE.export()


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Collect what an xdist worker has covered."""
    for record in getattr(node, "workeroutput", {}).get("ptx_coverage", ()):
        COVERAGE.add(*record)


def pytest_terminal_summary(terminalreporter, config):
    if COVERAGE.binaries:
        import triton

        terminalreporter.section(f"simulated PTX, from Triton {triton.__version__}")
        for line in COVERAGE.summary(name_lowest=config.get_verbosity() > 0):
            terminalreporter.write_line(line)
