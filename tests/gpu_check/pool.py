"""Run tests in worker processes, in order, and replace each process that a test breaks.

pytest-xdist also replaces workers, but it hands out tests in advance and can fail when several
workers die at once, as they do when many tests launch the same faulty kernel.
"""

import threading
import time
from collections import Counter, deque
from contextlib import suppress
from queue import Empty, SimpleQueue

from glowplug._util.text import printable
from glowplug.bench.workers import WorkerError, WorkerLost, WorkerProcess
from tests.gpu_check.plugin import run_session

# The workers already fill the cores.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}
_MAX_REASON = 1000
_SLOWEST = 5
_POLL_SECONDS = 0.1


class Pool:
    """Runs the tests that pytest's `arguments` select, in `size` processes.

    order: the key to sort the tests' ids by.
    is_relevant: is asked about the path of each file that failed or skipped as a whole. If it says
        no, the file is only mentioned in `log`.
    repeats, first_only: those of `LaunchWatcher`.
    """

    def __init__(
        self,
        arguments,
        log,
        *,
        size=1,
        order=None,
        is_relevant=lambda path: True,
        repeats=0,
        first_only=False,
    ):
        self._settings = {"arguments": arguments, "repeats": repeats, "first_only": first_only}
        self._log = log
        self._size = size
        self._order = order
        self._is_relevant = is_relevant
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._finished = SimpleQueue()
        self._waiting = deque()
        self._in_progress = set()
        # The ids of all tests, once the first worker has collected them.
        self._tests = None
        self._results = []
        self._errors = []

    def run(self, deadline, on_result):
        """Return when all tests have run, or at `deadline` on the monotonic clock."""
        workers = [
            WorkerProcess(run_session, self._settings, environment=_ENVIRONMENT, log=self._log)
            for _ in range(self._size)
        ]
        threads = [threading.Thread(target=self._feed, args=(worker,)) for worker in workers]
        try:
            for thread in threads:
                thread.start()
            while time.monotonic() < deadline and not self._is_done(threads):
                with suppress(Empty):
                    self._accept(self._finished.get(timeout=_POLL_SECONDS), on_result)
        finally:
            self._stopping.set()
            # A thread may be starting a new process just now, so kill until all threads have ended.
            while any(thread.is_alive() for thread in threads):
                for worker in workers:
                    worker.kill()
                time.sleep(_POLL_SECONDS)
            while not self._finished.empty():
                self._accept(self._finished.get(), on_result)

    def _accept(self, result, on_result):
        self._results.append(result)
        on_result(result)

    def _is_done(self, threads):
        with self._lock:
            all_ran = self._tests is not None and not self._waiting and not self._in_progress
        return all_ran or not any(thread.is_alive() for thread in threads)

    def _feed(self, worker):
        """Keep one worker busy. Each has a thread."""
        try:
            self._note_tests(worker.call("list_tests"))
            while (test := self._take()) is not None:
                try:
                    result = worker.call("run_test", test=test)
                except WorkerLost as loss:
                    if self._stopping.is_set():
                        return
                    result = {"test": test, "status": "failed", "reason": str(loss)}
                    result["variants"] = loss.variants
                with self._lock:
                    self._finished.put(result)
                    self._in_progress.remove(test)
        except (WorkerError, WorkerLost) as error:
            if not self._stopping.is_set():
                self._errors.append(str(error))
        finally:
            worker.close()

    def _note_tests(self, listing):
        """Fill the queue from the first worker's collection. The others' are the same."""
        with self._lock:
            if self._tests is not None:
                return
            tests = listing["tests"]
            self._tests = sorted(tests, key=self._order) if self._order else tests
            self._waiting.extend(self._tests)
            for result in listing["uncollected"]:
                path = result["test"].partition("::")[0]
                if self._is_relevant(path):
                    self._finished.put(result)
                else:
                    line = f"Not in this stage, and not collected: {path}: {result['reason']:.200}"
                    print(printable(line), file=self._log, flush=True)

    def _take(self):
        with self._lock:
            if self._stopping.is_set() or not self._waiting:
                return None
            test = self._waiting.popleft()
            self._in_progress.add(test)
            return test

    def summary(self):
        """Return the results so far, with everything but the passes by name."""
        by_status = {"passed": [], "failed": [], "skipped": []}
        for result in self._results:
            by_status[result["status"]].append(result)
        finished = {result["test"] for result in self._results}
        not_run = [test for test in self._tests or () if test not in finished]
        launched = {name for result in self._results for name in result.get("launched", ())}
        repeated = {name for result in self._results for name in result.get("repeated", ())}
        seconds = Counter({result["test"]: result.get("seconds", 0) for result in self._results})
        with self._lock:
            unfinished = sorted(self._in_progress)
        summary = {
            **{status: len(results) for status, results in by_status.items()},
            "not_run": len(not_run),
            "failures": [_failure(result) for result in by_status["failed"]],
            "skip_reasons": Counter(result["reason"] for result in by_status["skipped"]),
            "unfinished": unfinished,
            "not_run_by_file": Counter(test.partition("::")[0] for test in not_run),
            "worker_errors": sorted(set(self._errors)),
            "binaries": len(launched),
            "slowest": dict(seconds.most_common(_SLOWEST)),
            "properties": {
                r["test"]: r["properties"] for r in self._results if r.get("properties")
            },
        }
        repeats = self._settings["repeats"]
        if repeats:
            summary |= {"repeats": repeats, "binaries_not_repeated": sorted(launched - repeated)}
        return summary

    def problems(self):
        """Return what keeps the run from being a pass."""
        summary = self.summary()
        problems = [f"a test worker failed: {error}" for error in summary["worker_errors"]]
        if summary["failed"]:
            problems.append(f"{summary['failed']} tests failed")
        if summary["not_run"]:
            problems.append(f"{summary['not_run']} tests were not run")
        if not summary["passed"]:
            problems.append("no test passed")
        return problems


def _failure(result):
    failure = {"test": result["test"], "reason": result["reason"][:_MAX_REASON]}
    return failure | {"variants": result.get("variants", [])}
