"""`glowplug check` and `glowplug bench` as parts of a stage."""

import json
import signal
import subprocess
import sys
import time
from contextlib import suppress

# For a command to stop its worker and write its report after an interrupt.
_GRACE_SECONDS = 8


class Command:
    """Starts `glowplug ARGUMENTS`, which writes its report to `output` as results arrive.

    A subclass defines `_summarize(report)` and `_problems(summary)`.
    """

    def __init__(self, arguments, output, log):
        self._name = f"glowplug {arguments[0]}"
        self._output = output
        output.unlink(missing_ok=True)
        command = [sys.executable, "-m", "glowplug", *map(str, arguments), "--output", output]
        # In a group of its own, so that Ctrl-C reaches it only once, through `stop`.
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
        )

    def is_running(self):
        return self._process.poll() is None

    def finish(self, deadline):
        """Wait until `deadline` on the monotonic clock, and then stop the command."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))
        self.stop()

    def stop(self):
        """Interrupt the command if it is still running, and kill it if that is not enough."""
        if self.is_running():
            self._process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_SECONDS)
            # Its worker notices, and ends too.
            self._process.kill()
            self._process.wait()

    def summary(self):
        """Return what a stage's result says of the report so far, or None if there is none."""
        if not self._output.exists():
            return None
        return self._summarize(json.loads(self._output.read_text()))

    def problems(self):
        """Return what keeps the run from being a pass."""
        summary = self.summary()
        problems = ["it reported nothing"] if summary is None else self._problems(summary)
        if not problems and self._process.returncode != 0:
            problems = [f"its exit status is {self._process.returncode}"]
        return [f"{self._name}: {problem}" for problem in problems]


class CheckCommand(Command):
    def _summarize(self, report):
        results = report["results"]
        errors = {}
        for result in results:
            if result["status"] == "passed":
                errors.setdefault(result["backend"], []).append(result["error"])
        return {
            **{key: report[key] for key in ("passed", "failed", "skipped", "seconds", "stopped")},
            "passed_by_backend": {backend: len(each) for backend, each in errors.items()},
            "worst_error": {backend: max(each) for backend, each in errors.items()},
            "repeated": len([result for result in results if result["repeats"] > 0]),
            "failures": [result for result in results if result["status"] == "failed"],
        }

    def _problems(self, summary):
        problems = [f"{summary['failed']} cases failed"] if summary["failed"] else []
        if summary["stopped"]:
            problems.append(f"cases were not run: {summary['stopped']}")
        return problems


class BenchCommand(Command):
    """The suites hold more cases than fit in a stage. Those of the card's goals must all run."""

    def __init__(self, suites, options, output, log):
        super().__init__(["bench", *suites, *options], output, log)
        self._suites = suites

    def _summarize(self, report):
        results = report["results"]
        timed = [result["suite"] for result in results if result["failure"] is None]
        failures = [result for result in results if result["failure"] is not None]
        return {
            "file": self._output.name,
            "timed": {suite: timed.count(suite) for suite in self._suites},
            "failures": [{"id": each["id"], "reason": each["failure"]} for each in failures],
            **{key: report[key] for key in ("goals", "skipped", "error")},
        }

    def _problems(self, summary):
        problems = [summary["error"]] if summary["error"] else []
        if summary["failures"]:
            problems.append(f"{len(summary['failures'])} cases failed")
        for suite, count in summary["timed"].items():
            if not count:
                problems.append(f"no case of {suite} was timed")
        for goal in summary["goals"]:
            if goal["not_run"]:
                problems.append(f"{goal['not_run']} cases of the goal {goal['name']!r} did not run")
        return problems
