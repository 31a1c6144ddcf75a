"""A rank that dies, stalls or raises is named on all others. None of them hangs."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from glowplug.errors import RankError
from glowplug.parallel.exchange import Exchange
from tests.parallel.support import DIED, die, on_ranks, outcome_of

pytestmark = pytest.mark.slow

# The harness gives up long before this, so a rank that waits for the timeout fails its test.
NEVER = 3600


def sum_ones(exchange, times=1):
    for _ in range(times):
        total = exchange.all_reduce(torch.ones(3))
    return total.tolist()


def lose_a_rank(group, victim):
    exchange = Exchange.of(group)

    def work():
        with exchange.ranks.reporting():
            sum_ones(exchange, 3)
            if exchange.rank == victim:
                die()
            sum_ones(exchange, 3)

    return outcome_of(work), outcome_of(work)


@pytest.mark.parametrize(("size", "victim"), [(2, 0), (4, 2)])
def test_a_dead_rank_is_named_at_once_and_at_every_later_call(size, victim):
    results = on_ranks(size, lose_a_rank, victim, timeout=NEVER, may_die=[victim])
    assert results.pop(victim) == DIED
    expected = f"RankError: rank {victim} died, or did not make the same call in time"
    assert results == [(expected, expected)] * (size - 1)


def fail_alone_and_go_on(group):
    exchange = Exchange.of(group)

    def work(fails):
        with exchange.ranks.reporting():
            sum_ones(exchange)
            if fails:
                raise MemoryError("no room\x1b[0m")
            return sum_ones(exchange)

    return outcome_of(work, exchange.rank == 1), outcome_of(work, False)


def test_an_exception_on_one_rank_is_raised_on_all_and_its_next_call_pairs_with_none():
    first, second, third = on_ranks(3, fail_alone_and_go_on, timeout=NEVER)
    named = r"RankError: rank 1 failed with MemoryError: no room\x1b[0m"
    assert first == third == (named, named)
    assert second == ("MemoryError: no room\x1b[0m", named)


def fail_alike(group):
    exchange = Exchange.of(group)
    totals = []
    for attempt in range(6):
        with pytest.raises(ValueError, match="bad"), exchange.ranks.reporting():  # noqa: PT012
            totals.append(sum_ones(exchange))
            time.sleep(0.3 * (attempt == exchange.rank))
            raise ValueError("bad")
    return totals


def test_an_exception_on_all_ranks_leaves_the_group_usable():
    assert on_ranks(2, fail_alike, timeout=NEVER) == [[[2.0] * 3] * 6] * 2


def fail_alike_and_then_alone(group):
    exchange = Exchange.of(group)

    def work(fails):
        with exchange.ranks.reporting():
            if fails:
                raise ValueError("bad")
            return sum_ones(exchange)

    return [outcome_of(work, fails) for fails in (True, exchange.rank == 1, False)]


def test_a_second_exception_before_any_exchange_is_not_taken_for_the_first():
    own, named = "ValueError: bad", "RankError: rank 1 failed with ValueError: bad"
    results = on_ranks(2, fail_alike_and_then_alone, timeout=NEVER)
    assert results == [[own, named, named], [own, own, named]]


def fail_to_start(group):
    ranks = Exchange.of(group).ranks

    def run_out_of_memory(*arguments, **options):
        raise torch.OutOfMemoryError("no room")

    def work(collective):
        with ranks.reporting():
            ranks.wait(ranks.start(collective, torch.ones(3)))

    if ranks.rank == 1:
        outcome = outcome_of(work, run_out_of_memory)
    else:
        outcome = outcome_of(work, dist.all_reduce)
    dist.barrier()
    return outcome


def test_a_rank_that_cannot_start_a_collective_is_itself_named():
    own = "OutOfMemoryError: no room"
    assert on_ranks(2, fail_to_start, timeout=NEVER) == [
        f"RankError: rank 1 failed with {own}",
        own,
    ]


def use_two_groups(group):
    pairs = [dist.new_group(members) for members in ([0, 1], [1, 2])]
    first, second = (Exchange.of(p) if isinstance(p, dist.ProcessGroup) else None for p in pairs)
    outcomes = []
    if first is not None:
        sum_ones(first)
        if first.rank == 0:
            first.ranks.health.report(KeyError("lost"))
        outcomes.append(outcome_of(sum_ones, first))
    if second is not None:
        outcomes.append(sum_ones(second))
    return [*outcomes, sum_ones(Exchange.of(group))]


def test_a_failure_in_one_group_leaves_the_others_usable():
    named, of_two, of_all = "RankError: rank 0 failed with KeyError: 'lost'", [2.0] * 3, [3.0] * 3
    results = on_ranks(3, use_two_groups, timeout=NEVER)
    assert results == [[named, of_all], [named, of_two, of_all], [of_two, of_all]]


def stall(group, how):
    exchange = Exchange.of(group)
    process_ids = exchange.ranks.gather(os.getpid())
    if exchange.rank == 0:
        with pytest.raises(RankError) as caught:
            sum_ones(exchange)
        os.kill(process_ids[1], signal.SIGKILL)
        return str(caught.value), caught.value.ranks
    with exchange.ranks.reporting():
        if how == "stopped":
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(NEVER)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("stopped", "rank 1 died, or did not make the same call in time"),
        ("busy", "rank 1 did not join an exchange in time"),
    ],
)
def test_a_rank_that_stalls_is_named_at_the_timeout(how, message):
    assert on_ranks(2, stall, how, timeout=3, may_die=[1]) == [(message, (1,)), DIED]


def differ(group):
    ranks = Exchange.of(group).ranks
    ranks.check_same({"dtype": "bf16"})
    return outcome_of(ranks.check_same, {"dtype": "bf16", "page_size": 64 << (ranks.rank == 2)})


def test_different_settings_are_refused_on_all_ranks():
    message = "all ranks must have the same page_size: rank 0 has 64, and rank 2 has 128"
    assert on_ranks(3, differ) == [f"ValueError: {message}"] * 3
