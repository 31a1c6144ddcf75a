"""The pytest side of `--simulate`: which tests run, and the summary of what they covered."""

import os

import pytest

from glowplug.target import Target
from tests.simulator.coverage import COVERAGE
from tests.simulator.runtime import ARCHITECTURES


def pytest_configure(config):
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise pytest.UsageError("--simulate compiles kernels, so unset TRITON_INTERPRET")
    names = [f"sm{arch}" for arch in ARCHITECTURES]
    for name in config.getoption("--target"):
        if name not in names:
            raise pytest.UsageError(f"--target must be one of {', '.join(names)}, got {name!r}")
    # The same tests must run whether or not this machine has a GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def is_simulated(item: pytest.Item) -> bool:
    has_marker = item.get_closest_marker
    if not (has_marker("kernel") or has_marker("simulator")) or has_marker("not_simulated"):
        return False
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    target = parameters.get("target", "sm120")
    chosen = item.config.getoption("--target")
    if Target.parse(target).arch not in ARCHITECTURES or (chosen and target not in chosen):
        return False
    return item.config.getoption("--full") or has_marker("simulated") is not None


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
