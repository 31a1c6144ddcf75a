"""Ranks split the compiling, and send each other the binaries."""

from collections.abc import Mapping, Sequence
from io import BytesIO

from glowplug._util.counters import count
from glowplug.backends.b12x.cache import receipt_name
from glowplug.backends.b12x.pool import Job
from glowplug.cache.bundle import open_bundle, write_bundle
from glowplug.cache.entries import LAYOUT, RECORD, warn_unwritable
from glowplug.cache.items import Cache, count_binaries
from glowplug.jit import compiler
from glowplug.warmup.building import Wanted, Work
from glowplug.warmup.run import Run

# In the unit of `Wanted.cost`.
_BUCKET_COST = 2**16

# By record: what it costs to build, and whether the rank has it already.
Offer = Mapping[str, Sequence[int]]


def assign(offers: Sequence[Offer]) -> dict[str, int]:
    """Return, by record, a rank that has it, or else the least busy of those that want it."""
    costs = {record: cost for offer in offers for record, (cost, _) in offer.items()}
    loads, makers = [0] * len(offers), {}
    for record in sorted(costs, key=lambda record: (-costs[record], record)):
        ranks = [rank for rank, offer in enumerate(offers) if record in offer]
        holders = [rank for rank in ranks if offers[rank][record][1]]
        makers[record] = rank = min(holders or ranks, key=loads.__getitem__)
        loads[rank] += 0 if holders else costs[record]
    return makers


def share(work: Work, cache: Cache, run: Run) -> tuple[list[Wanted], list[Job], int]:
    """Build this rank's part and fetch the others'. Return what is left, and how many came.

    Ranks with other targets or toolchains want other records, and so each get their own.
    """
    team = run.team
    with team.together():
        recipes = (
            (compiler.recipe_for(each.binary, each.runtime.target), each) for each in work.binaries
        )
        binaries = {f"{LAYOUT}/{recipe.key}/{RECORD}": each for recipe, each in recipes}
        buckets = {f"b12x/{receipt_name(job.to_dict())}": job for job in work.buckets}
        own = {record: [_BUCKET_COST, cache.damage(record) is None] for record in buckets}
        for record, each in binaries.items():
            built = compiler.is_built(each.binary, each.runtime.target)
            own[record] = [each.cost, built or cache.damage(record) is None]
    offers = team.gather(own)
    lacking = {record for offer in offers for record, (_, has) in offer.items() if not has}
    mine = {record for record, rank in assign(offers).items() if rank == team.rank}
    first = (
        [w for r, w in binaries.items() if r in mine],
        [j for r, j in buckets.items() if r in mine],
    )
    packet, received = BytesIO(), []
    with team.together():
        work.build(*first, cache, run)
        made = (cache.item(record) for record in mine & lacking if cache.damage(record) is None)
        write_bundle(packet, cache, [item for item in made if item])
    packets = team.gather_bytes(packet.getvalue())
    with team.together():
        for rank, data in enumerate(packets):
            with open_bundle(BytesIO(data), f"what rank {rank} sent") as bundle:
                try:
                    received += bundle.install(cache, [i for i in bundle.items if i.record in own])
                except OSError as error:
                    warn_unwritable(run.folder, error)
    count("binaries_from_ranks", number := count_binaries(received))
    left = [each for each in work.binaries if each not in first[0]]
    return left, [job for job in work.buckets if job not in first[1]], number
