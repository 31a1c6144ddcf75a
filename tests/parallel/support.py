"""Run a function on several ranks: real processes in one gloo group.

The ranks are forked from a server that has imported torch and transformers, so they start at once.
"""

import multiprocessing.connection
import os
import signal
import tempfile
import traceback
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import glowplug as gp
from tests.cache.starts import CONTEXT
from tests.support import INTERPRETING

needs_interpreter = pytest.mark.skipif(
    not INTERPRETING, reason="its ranks run kernels on the CPU, which needs TRITON_INTERPRET=1"
)
DIED = "died"
_HANG_SECONDS = 600


def on_ranks(size, function, *arguments, timeout=120, may_die=(), backend="gloo"):
    """Call `function(group, *arguments)` on each of `size` ranks, and return their results.

    An exception on a rank fails the test, with that rank's traceback. A result may hold tensors.

    timeout: the group's, in seconds.
    may_die: the ranks that may end without a result. Theirs is then `DIED`.
    backend: with "nccl", each rank takes the GPU of its number.
    """
    with tempfile.TemporaryDirectory() as folder:
        options = dict(os.environ), Path(folder), size, timeout, backend, function, arguments
        processes = [CONTEXT.Process(target=_main, args=(rank, *options)) for rank in range(size)]
        for process in processes:
            process.start()
        try:
            return _results(processes, Path(folder), may_die)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _results(processes, folder, may_die):
    running = {process.sentinel: rank for rank, process in enumerate(processes)}
    results = [DIED] * len(processes)
    while running:
        ended = multiprocessing.connection.wait(list(running), _HANG_SECONDS)
        assert ended, f"ranks {sorted(running.values())} hang"
        for rank in map(running.pop, ended):
            error, result = folder / f"error-{rank}", folder / f"result-{rank}"
            assert not error.exists(), f"rank {rank} failed:\n{error.read_text()}"
            assert result.exists() or rank in may_die, f"rank {rank} died"
            if result.exists():
                results[rank] = torch.load(result)
    return results


def _main(rank, environment, folder, size, timeout, backend, function, arguments):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        # The group is made second, so that a short timeout need not cover the start.
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=size, rank=rank)
        dist.barrier()
        if backend == "nccl":
            torch.cuda.set_device(rank)
        group = dist.new_group(timeout=timedelta(seconds=timeout), backend=backend)
        dist.barrier()
        torch.save(function(group, *arguments), folder / f"result-{rank}")
    except BaseException:
        (folder / f"error-{rank}").write_text(traceback.format_exc())


def interpret(target="sm120", sm_count=8):
    """On a rank of a `kernel` test: run kernels as the fixture `device` does in the interpreter."""
    from glowplug.testing import use_interpreter

    use_interpreter(replace(gp.Target.parse(target), sm_count=sm_count))


@contextmanager
def recorded_collectives(exchange):
    """Yield a list that gets the name of each collective that `exchange` starts, and its input."""
    started, start = [], exchange.ranks.start

    def record(collective, *args, **kwargs):
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        name = collective.__name__.removesuffix("_single").removesuffix("_tensor")
        started.append((name.removesuffix("_into"), tensors[-1]))
        return start(collective, *args, **kwargs)

    with patch.object(exchange.ranks, "start", record):
        yield started


@contextmanager
def fake_group(size, rank=0):
    """One rank of a group that has no others. It suits meta tensors, which do not communicate."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def die():
    """End this rank as the kernel's out-of-memory killer would."""
    os.kill(os.getpid(), signal.SIGKILL)


def outcome_of(function, *arguments, **options):
    """Return the function's result, or the type and message of its exception."""
    try:
        return function(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
