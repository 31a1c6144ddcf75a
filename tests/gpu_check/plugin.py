"""A pytest plugin that turns a session into a worker: it runs the tests that `pool.py` asks for.

Each test's launches are watched, so that a sticky CUDA error, a crash or a hang names its variant.
"""

import os
import time

import pytest

from glowplug.bench.watcher import watching
from glowplug.bench.worker_main import serve
from glowplug.jit.runtime import default_runtime


def run_session(arguments, repeats, first_only):
    """Start pytest, whose test loop then serves requests until the process is ended."""
    # The parent prints the results, so pytest's own report is dropped.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    plugin = WorkerPlugin(repeats, first_only)
    status = pytest.main([*arguments, "--tb=short", "-p", "no:cacheprovider"], plugins=[plugin])
    raise RuntimeError(f"pytest ended with status {status} before it ran a test")


class WorkerPlugin:
    """`repeats` and `first_only` are those of `LaunchWatcher`."""

    def __init__(self, repeats, first_only):
        self._repeats = repeats
        self._first_only = first_only
        self._triton_cache = os.environ.get("TRITON_CACHE_DIR")
        self._items = {}
        self._uncollected = []
        self._reports = []

    def pytest_configure(self, config):
        config.option.continue_on_collection_errors = True

    def pytest_sessionstart(self):
        # `tests/conftest.py` gave this session its own. Shared, each C launcher is built once.
        if self._triton_cache is not None:
            os.environ["TRITON_CACHE_DIR"] = self._triton_cache

    def pytest_collectreport(self, report):
        if not report.passed:
            self._uncollected.append(_result(report.nodeid, [report]))

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        self._items = {item.nodeid: item for item in session.items}
        serve(self)

    def list_tests(self):
        """Return the tests' ids, and a result for each file that failed or skipped as a whole."""
        return {"tests": list(self._items), "uncollected": self._uncollected}

    def run_test(self, test):
        item, start = self._items[test], time.monotonic()
        self._reports = []
        repeats = 0 if item.get_closest_marker("may_race") else self._repeats
        with watching(default_runtime(), repeats, self._first_only) as watcher:
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return _result(test, self._reports) | {
            "seconds": round(time.monotonic() - start, 2),
            "properties": {name: _json_value(value) for name, value in item.user_properties},
            "launched": watcher.launched,
            "repeated": watcher.repeated,
        }


def _result(test, reports):
    """Sum up the reports of a test's setup, call and teardown."""
    for report in reports:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            summary = crash.message if crash else report.longreprtext.splitlines()[-1]
            details = report.longreprtext + report.capstderr
            return {"test": test, "status": "failed", "reason": summary, "details": details}
    for report in reports:
        if report.skipped:
            why = report.wasxfail if hasattr(report, "wasxfail") else report.longrepr[2]
            return {"test": test, "status": "skipped", "reason": why.removeprefix("Skipped: ")}
    return {"test": test, "status": "passed"}


def _json_value(value):
    """Figures may be NumPy's or torch's."""
    if isinstance(value, dict):
        return {str(key): _json_value(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(each) for each in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, str | int | float | None) else str(value)
