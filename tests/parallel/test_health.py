"""What no gloo collective shows: a wait on the device that never fails, and a store that dies."""

import socket
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from glowplug.errors import RankError
from glowplug.parallel import health
from glowplug.parallel.exchange import Exchange
from tests.cache.starts import Start
from tests.parallel.support import die, outcome_of


@pytest.fixture
def monitor_for(monkeypatch):
    """Return a rank's monitor, and an event that is set when it aborts its collectives."""
    monkeypatch.setattr(health, "BEAT_SECONDS", 0.01)
    store, made = dist.HashStore(), []

    def make(rank, timeout_seconds=0.2):
        aborted = threading.Event()
        options = {"size": 2, "timeout_seconds": timeout_seconds, "abort": aborted.set}
        made.append(health.HealthMonitor(store, "test", rank=rank, **options))
        return made[-1], aborted

    yield make
    for monitor in made:
        monitor.stop()


def test_a_graph_that_waits_for_a_dead_rank_is_aborted(monitor_for):
    survivor, aborted = monitor_for(0)
    survivor.begin_exchange()
    assert aborted.wait(60)
    with pytest.raises(RankError, match="rank 1 died"):
        survivor.check()


def test_a_graph_that_waits_for_a_rank_that_raised_is_aborted(monitor_for):
    (survivor, aborted), (failing, _) = monitor_for(0, 3600), monitor_for(1, 3600)
    failing.report(KeyError("lost"))
    survivor.begin_exchange()
    assert aborted.wait(60)
    with pytest.raises(RankError, match="rank 1 failed with KeyError: 'lost'"):
        survivor.check()

    # A later group in the same store starts afresh.
    (first, aborted), (second, _) = monitor_for(0, 3600), monitor_for(1, 3600)
    first.begin_exchange()
    second.begin_exchange()
    assert not aborted.wait(0.1)


def test_the_thread_ends_when_the_ranks_are_idle(monitor_for):
    before = set(threading.enumerate())
    monitors = [monitor_for(rank, 3600)[0] for rank in range(2)]
    with monitors[0].in_call(), monitors[1].in_call():
        threads = set(threading.enumerate()) - before
        for monitor in monitors:
            monitor.begin_exchange()
    assert len(threads) == 2
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()


def lose_the_stores_host(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timedelta(seconds=3600), 3, rank)
    exchange = Exchange.of(dist.group.WORLD)
    dist.barrier()
    if rank == 0:
        die()
    return outcome_of(exchange.all_reduce, torch.ones(3))


@pytest.mark.slow
def test_the_death_of_the_rank_that_hosts_the_store_is_named():
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, port = server.getsockname()
    environment = {"GLOO_SOCKET_IFNAME": "lo"}
    _, *survivors = (
        Start(lose_the_stores_host, n, port, environment=environment) for n in range(3)
    )
    for survivor in survivors:
        assert survivor.result().startswith("RankError: rank 0, or the launcher, has died")
