"""A stage's clock, its lines in the log, and its JSON result."""

import json
import re
import time
from datetime import UTC, datetime

from glowplug._util.text import printable
from glowplug.bench import machine
from glowplug.bench.result_file import ResultFile

VERSION = 1
_SECONDS_BETWEEN_COUNTS = 15
# The folders of an absolute path.
_FOLDERS = re.compile(r"(?<=[\s\"'(=])/(?:[\w.+-]+/)+")


def without_paths(report):
    """Return a report in which messages name files but not this machine's folders."""
    return json.loads(_FOLDERS.sub("", json.dumps(report)))


class Record:
    """Writes `NAME.json` in `folder` as results arrive.

    A part is a `Pool` or a `Command`. The stage passes if it has ended and no part has a problem.
    """

    def __init__(self, name, folder, log, gpu, start, limit):
        self.folder = folder
        self.log = log
        self._name = name
        self._start = start
        self._limit = limit
        self._file = ResultFile(folder / f"{name}.json")
        self._header = {
            "version": VERSION,
            "stage": name,
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "device": machine.describe_device(gpu),
            "host": machine.describe_host(),
            "versions": machine.versions(),
        }
        self._parts = {}
        self._tests_done = 0
        self._last_count = start
        self._file.write(self._unfinished_report())

    def deadline(self, share=1.0):
        """Return the moment on the monotonic clock when this share of the time limit is used."""
        return self._start + share * self._limit

    def add(self, key, part):
        self._parts[key] = part
        return part

    def say(self, message):
        line = printable(f"[{self._name} {time.monotonic() - self._start:3.0f} s] {message}")
        print(line, flush=True)
        print(line, file=self.log, flush=True)

    def note_test(self, result):
        self._tests_done += 1
        if result["status"] == "failed":
            self.say(f"FAILED {result['test']}: {result['reason']:.600}")
            for line in result.get("details", "").splitlines():
                print(printable(line), file=self.log, flush=True)
        if time.monotonic() - self._last_count > _SECONDS_BETWEEN_COUNTS:
            self._last_count = time.monotonic()
            self.say(f"{self._tests_done} tests done")
        self.save()

    def save(self):
        self._file.update(self._unfinished_report)

    def finish(self, stopped=None):
        """Write the final result, and return whether the stage has passed."""
        problems = [] if stopped is None else [stopped]
        problems += [problem for part in self._parts.values() for problem in part.problems()]
        report = self._report(problems)
        self._file.write(report)
        for key in self._parts:
            self._say_summary(key, report[key] or {})
        self.say(f"FAILED: {'; '.join(problems)}" if problems else "passed")
        return not problems

    def _say_summary(self, key, summary):
        counts = {n: summary[n] for n in ("passed", "failed", "skipped", "not_run") if n in summary}
        if "timed" in summary:
            counts = {f"{suite} cases timed": count for suite, count in summary["timed"].items()}
        self.say(f"{key}: " + ", ".join(f"{count} {name}" for name, count in counts.items()))
        for goal in summary.get("goals", ()):
            measured = "not measured" if goal["measured"] is None else f"{goal['measured']:.2f}"
            self.say(f"goal {goal['name']}: {measured}, for a target of {goal['at_least']}")

    def _unfinished_report(self):
        return self._report(["the run was killed, or is still going"])

    def _report(self, problems):
        report = {
            **self._header,
            "seconds": round(time.monotonic() - self._start, 1),
            "passed": not problems,
            "problems": problems,
            **{key: part.summary() for key, part in self._parts.items()},
        }
        return without_paths(report)
