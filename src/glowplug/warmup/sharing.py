"""Ranks split the compiling, and send each other the binaries."""

from collections.abc import Collection, Mapping, Sequence
from io import BytesIO
from pathlib import Path

from glowplug._util.counters import count
from glowplug.cache.base import BuildJob
from glowplug.cache.bundle import open_bundle, write_bundle
from glowplug.cache.contents import Cache, Item, count_binaries
from glowplug.cache.folders import warn_unwritable
from glowplug.warmup.run import Run
from glowplug.warmup.workload import Workload

# What one rank needs. By record's name: the cost of building it, and whether the rank has it.
Needs = Mapping[str, tuple[int, bool]]


def assign(needs_by_rank: Sequence[Needs]) -> dict[str, int]:
    """Return, by record, a rank that has it, or else the least busy of those that need it.

    Every rank computes the same answer from the same input.
    """
    costs = {record: cost for needs in needs_by_rank for record, (cost, _) in needs.items()}
    loads = [0] * len(needs_by_rank)
    suppliers = {}
    for record in sorted(costs, key=lambda record: (-costs[record], record)):
        in_need = [rank for rank, needs in enumerate(needs_by_rank) if record in needs]
        holders = [rank for rank in in_need if needs_by_rank[rank][record][1]]
        supplier = min(holders or in_need, key=lambda rank: loads[rank])
        suppliers[record] = supplier
        if not holders:
            loads[supplier] += costs[record]
    return suppliers


def share(workload: Workload, cache: Cache, run: Run) -> tuple[list[BuildJob], int]:
    """Build this rank's part of the jobs, and fetch the other ranks' parts into the cache.

    Return the jobs that have not been run here, and the number of binaries that were received.
    Ranks with other targets or toolchains need other records, and so each get their own.
    """
    ranks = run.ranks
    with ranks.together():
        jobs = {job.record_name(): job for job in workload.jobs}
        own_needs = {
            record: (job.cost, job.is_in_memory() or cache.holds(record))
            for record, job in jobs.items()
        }
    needs_by_rank = ranks.gather(own_needs)
    lacking = {record for needs in needs_by_rank for record, (_, has) in needs.items() if not has}
    own_records = {record for record, rank in assign(needs_by_rank).items() if rank == ranks.rank}
    own_jobs = [job for record, job in jobs.items() if record in own_records]

    with ranks.together():
        workload.build(own_jobs, cache, run)
        outgoing = _bundle(own_records & lacking, cache)
    bundles = ranks.gather_bytes(outgoing)
    with ranks.together():
        received = _install(bundles, jobs.keys(), cache, run.folder)

    num_received = count_binaries(received)
    count("binaries_from_ranks", num_received)
    done = set(own_jobs)
    return [job for job in workload.jobs if job not in done], num_received


def _bundle(records: Collection[str], cache: Cache) -> bytes:
    """Pack those of the records that were built. The others' ranks try them for themselves."""
    items = [cache.item(record) for record in records if cache.holds(record)]
    file = BytesIO()
    write_bundle(file, cache, [item for item in items if item is not None])
    return file.getvalue()


def _install(
    bundles: Sequence[bytes], needed: Collection[str], cache: Cache, folder: Path
) -> list[Item]:
    received = []
    for rank, data in enumerate(bundles):
        with open_bundle(BytesIO(data), f"what rank {rank} sent", cache) as bundle:
            try:
                received += bundle.install([item for item in bundle.items if item.record in needed])
            except OSError as error:
                warn_unwritable(folder, error)
    return received
