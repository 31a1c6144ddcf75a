"""A process that forks while its warmup runs in the background."""

import os
import random
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import glowplug as gp
from glowplug._util import forks
from glowplug.jit import compiler
from tests.cache.starts import SPEC, Start

OPTIONS = {"target": "sm120", "max_tokens": 1}
NUM_BINARIES = 3
CHILD_SECONDS = 120
# Longer than any test may take, so that a fork which waits in vain fails its test.
FOREVER = 1000


def fork(function):
    """Return the id of a child that exits with `function()`, or is killed if that hangs."""
    child = os.fork()
    if child == 0:
        status = 99
        try:
            signal.alarm(CHILD_SECONDS)
            status = function()
        finally:
            os._exit(status)
    return child


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def fork_during_a_compile(folder):
    begun, ended = [], []
    compiling = threading.Event()
    real_build, real_compile = compiler.build, compiler._compile

    def build(binary, *arguments):
        begun.append(binary)
        result = real_build(binary, *arguments)
        ended.append(binary)
        return result

    def slow_compile(*arguments):
        compiling.set()
        while not (forks._gate._forking or ended):
            time.sleep(0.01)
        return real_compile(*arguments)

    def warm_if_between_jobs():
        # The fork has waited for the first job, and not for those in the queue.
        assert len(begun) == len(ended) == 1
        return gp.warm_up(SPEC, cache_dir=folder, **OPTIONS).binaries

    compiler.build, compiler._compile = build, slow_compile
    handle = gp.start_warm_up(SPEC, cache_dir=folder, jobs=1, **OPTIONS)
    compiling.wait()
    child = fork(warm_if_between_jobs)
    return handle.wait().binaries, exit_code(child)


def test_a_child_that_is_forked_during_a_compile_can_warm_too(tmp_path):
    assert Start(fork_during_a_compile, tmp_path).result() == [NUM_BINARIES, NUM_BINARIES]


def fork_during_a_unit():
    lock, locked = threading.Lock(), threading.Event()

    def hold_the_lock():
        with lock:
            locked.set()
            time.sleep(0.3)

    handle = gp.start_warm_up(gp.B12xWarmupUnit("mine", 1, hold_the_lock))
    locked.wait()
    child = fork(lambda: int(lock.locked()))
    handle.wait()
    return exit_code(child)


def test_a_child_inherits_no_lock_from_a_running_unit():
    assert Start(fork_during_a_unit).result() == 0


def fork_during_the_first_of_two_units():
    begun, running = [], threading.Event()

    def run_until_a_fork_waits():
        begun.append("first")
        running.set()
        while not forks._gate._forking:
            time.sleep(0.01)

    first = gp.B12xWarmupUnit("first", 1, run_until_a_fork_waits)
    second = gp.B12xWarmupUnit("second", 2, lambda: begun.append("second"))
    handle = gp.start_warm_up([first, second])
    running.wait()
    child = fork(lambda: len(begun))
    handle.wait()
    return exit_code(child), begun


def test_a_fork_does_not_wait_for_the_units_that_have_not_begun():
    assert Start(fork_during_the_first_of_two_units).result() == [1, ["first", "second"]]


def fork_inside_two_units():
    forks._FORK_WAIT_SECONDS = FOREVER
    both_running, exit_codes = threading.Barrier(2), []

    def fork_in_unit():
        both_running.wait()
        exit_codes.append(exit_code(fork(lambda: 7)))

    handles = [gp.start_warm_up(gp.B12xWarmupUnit(name, 1, fork_in_unit)) for name in "ab"]
    for handle in handles:
        handle.wait()
    return exit_codes


def test_units_that_fork_wait_neither_for_themselves_nor_for_each_other():
    assert Start(fork_inside_two_units).result() == [7, 7]


def fork_while_a_unit_waits_for_it():
    forks._FORK_WAIT_SECONDS = 0.1
    waiting, forked = threading.Event(), threading.Event()

    def wait_for_the_fork():
        waiting.set()
        forked.wait()

    handle = gp.start_warm_up(gp.B12xWarmupUnit("mine", 1, wait_for_the_fork))
    waiting.wait()
    child = fork(lambda: 7)
    forked.set()
    handle.wait()
    return exit_code(child)


def test_a_unit_that_never_ends_does_not_stop_a_fork():
    assert Start(fork_while_a_unit_waits_for_it).result() == 7


def fork_before_the_other_rank_warms(rank, folder):
    forks._FORK_WAIT_SECONDS = FOREVER
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=FOREVER), 2, rank)
    if rank == 1:
        dist.barrier()
    handle = gp.start_warm_up(gp.B12xWarmupUnit("mine", 1, lambda: None), group=dist.group.WORLD)
    if rank == 0:
        # Time for the warmup to reach its first exchange.
        time.sleep(0.3)
        assert exit_code(fork(lambda: 7)) == 7
        dist.barrier()
    handle.wait()
    dist.barrier()
    return handle.ready


def test_a_fork_does_not_wait_for_other_ranks(tmp_path):
    ranks = [
        Start(
            fork_before_the_other_rank_warms,
            rank,
            tmp_path,
            environment={"GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in range(2)
    ]
    assert [rank.result() for rank in ranks] == [True, True]


def fork_at_random_moments(folder, seed):
    pauses = random.Random(seed)
    handle = gp.start_warm_up(SPEC, cache_dir=folder, **OPTIONS)
    children = []
    for _ in range(8):
        time.sleep(pauses.uniform(0, 0.03))
        children.append(fork(lambda: gp.warm_up(SPEC, cache_dir=folder, **OPTIONS).binaries))
    return [handle.wait().binaries, *map(exit_code, children)]


@pytest.mark.full
@pytest.mark.parametrize("seed", range(20))
def test_children_that_are_forked_at_any_moment_can_warm(seed, tmp_path):
    assert set(Start(fork_at_random_moments, tmp_path, seed).result()) == {NUM_BINARIES}
