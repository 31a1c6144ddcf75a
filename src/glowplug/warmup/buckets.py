"""Build the buckets of b12x's units ahead of running them, and account for the binaries."""

from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path

from glowplug.backends.b12x import pool
from glowplug.backends.units import B12xWarmupUnit, LoadBuckets
from glowplug.jit.guard import is_frozen
from glowplug.warmup.progress import Advance
from glowplug.warmup.report import UnitReport

Task = tuple[B12xWarmupUnit, UnitReport]
Wanted = dict[pool.Job, list[UnitReport]]


def _jobs(load: LoadBuckets) -> list[pool.Job]:
    gpu = pool.Gpu(load.runtime.target, load.runtime.device.index or 0)
    return [pool.Job(gpu, load.spec, bucket) for bucket in load.buckets]


def wanted_buckets(tasks: Iterable[Task]) -> Wanted:
    """Units take turns: the buckets of one share binaries, and workers would wait for those."""
    queues = [
        [(job, report) for job in _jobs(load)]
        for unit, report in tasks
        if isinstance(load := unit.compile, LoadBuckets)
    ]
    wanted: Wanted = {}
    for turn in zip_longest(*queues):
        for job, report in filter(None, turn):
            wanted.setdefault(job, []).append(report)
    return wanted


def build_buckets(wanted: Wanted, jobs: int, folder: Path, advance: Advance) -> set[str]:
    """Return the files of all binaries. Under `freeze`, the units report their own misses."""
    first_users: dict[str, UnitReport] = {}
    compiled: set[str] = set()
    for job, outcome in pool.build([] if is_frozen() else list(wanted), jobs, folder):
        users = wanted[job]
        names = [f"{name}[{Path(path).stem:.12}]" for path, name in outcome.binaries.items()]
        for report in users:
            report.binaries = tuple(dict.fromkeys([*report.binaries, *names]))
            report.scratch_bytes = max(report.scratch_bytes, outcome.scratch_bytes)
            report.deferred = report.deferred or outcome.error
        for path in outcome.binaries:
            first_users.setdefault(path, users[0])
        compiled.update(outcome.compiled)
        users[0].seconds += outcome.seconds
        advance(users[0].name)
    for path, report in first_users.items():
        report.compiled += path in compiled
        report.cached += path not in compiled
    return set(first_users)
