"""What `on_ranks` cannot show: a wait on the device that never fails, and a TCP store."""

import os
import socket
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from glowplug.errors import RankError
from glowplug.parallel import health
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.ranks import BackgroundRankGroup, RankGroup
from tests.cache.starts import Start
from tests.parallel.support import die, outcome_of


@pytest.fixture
def monitor_for(monkeypatch):
    """Return a rank's monitor, and an event that is set when it aborts its collectives."""
    monkeypatch.setattr(health, "BEAT_SECONDS", 0.01)
    store, made = dist.HashStore(), []

    def make(rank, timeout_seconds=0.2):
        aborted = threading.Event()
        options = {"size": 2, "timeout_seconds": lambda: timeout_seconds, "abort": aborted.set}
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


def test_a_rank_that_died_while_it_waited_is_named(monitor_for, monkeypatch):
    (survivor, aborted), (victim, _) = monitor_for(0), monitor_for(1, 3600)
    has_died, write = threading.Event(), victim._board.write

    def write_once(status):
        if not has_died.is_set():
            write(status)
            has_died.set()

    monkeypatch.setattr(victim._board, "write", write_once)
    victim.begin_exchange()
    assert has_died.wait(60)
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


def start_on_tcp(size, function, *arguments):
    """Start ranks as a user does without torchrun, so that rank 0 hosts the store."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, port = server.getsockname()
    arguments, environment = (size, port, function, arguments), {"GLOO_SOCKET_IFNAME": "lo"}
    return [Start(join_and_call, n, *arguments, environment=environment) for n in range(size)]


def join_and_call(rank, size, port, function, arguments):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timedelta(seconds=3600), size, rank)
    return function(rank, port, *arguments)


def lose_the_stores_host(rank, port):
    exchange = Exchange.of(dist.group.WORLD)
    dist.barrier()
    if rank == 0:
        die()
    return outcome_of(exchange.all_reduce, torch.ones(3))


@pytest.mark.slow
def test_the_death_of_the_rank_that_hosts_the_store_is_named():
    _, *survivors = start_on_tcp(3, lose_the_stores_host)
    for survivor in survivors:
        assert survivor.result().startswith("RankError: rank 0, or the launcher, has died")


def end_with_the_host_first(rank, port, stderr_path):
    with stderr_path.open("a") as stderr:
        os.dup2(stderr.fileno(), 2)
    RankGroup(dist.group.WORLD).gather(rank)
    if rank == 0:
        dist.destroy_process_group()
        # A new group must find no store of the old one.
        socket.create_server(("127.0.0.1", port)).close()
    for thread in threading.enumerate():
        if thread.name == "glowplug-health":
            thread.join()


@pytest.mark.slow
def test_a_destroyed_group_frees_its_port_and_no_rank_prints_an_error(tmp_path):
    for start in start_on_tcp(2, end_with_the_host_first, tmp_path / "stderr"):
        start.result()
    assert (tmp_path / "stderr").read_text() == ""


def wait_on_the_store(rank, port):
    ranks = RankGroup(dist.new_group(timeout=timedelta(seconds=3600)))
    background = threading.Thread(target=BackgroundRankGroup(ranks.group).gather, args=[None])
    if rank == 0:
        background.start()
        time.sleep(0.5)
    # Meanwhile, rank 0's other thread waits on the store for rank 1's.
    ranks.gather(rank)
    if rank == 1:
        background.start()
    background.join()

    ranks.gather(rank)
    ranks.group._get_backend(torch.device("cpu")).options._timeout = timedelta(seconds=2)
    # Rank 0 waits on the store for longer than that timeout.
    time.sleep(4 * rank)
    dist.new_group()
    return outcome_of(ranks.gather, rank)


@pytest.mark.slow
def test_a_rank_that_waits_on_the_store_is_not_taken_for_dead():
    assert [start.result() for start in start_on_tcp(2, wait_on_the_store)] == [[0, 1]] * 2
