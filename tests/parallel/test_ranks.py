"""Which device ranks exchange on, and how long they wait for one that has died."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import glowplug as gp
from glowplug.parallel.ranks import RankGroup
from tests.cache.starts import Start

CPU, CURRENT, OTHER, BOUND = (torch.device(n) for n in ("cpu", "cuda:0", "cuda:1", "cuda:2"))
UNIT = gp.B12xWarmupUnit("nothing", 0, lambda: None)


class Exchanged(Exception):
    """Stops a call at its first exchange, and carries the device that it would use."""


@pytest.fixture
def gpu_group(monkeypatch):
    """Two ranks as `init_process_group()` sets them up on a machine with three GPUs."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: CURRENT.index)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("config", "devices", "expected"),
    [
        ("cuda:nccl", [], CURRENT),
        ("cuda:nccl", [CPU, OTHER], OTHER),
        ("cuda:nccl", [OTHER, CURRENT], CURRENT),
        ("cpu:gloo,cuda:nccl", [OTHER], OTHER),
        ("cuda:gloo", [OTHER], OTHER),
        ("cpu:gloo,cuda:gloo", [OTHER], CPU),
    ],
)
def test_the_device_is_one_that_the_group_can_use(
    gpu_group, monkeypatch, config, devices, expected
):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    assert RankGroup(gpu_group, devices).device == expected


def test_a_group_that_is_bound_to_a_gpu_keeps_to_it(gpu_group):
    gpu_group.bound_device_id = BOUND
    assert RankGroup(gpu_group, [OTHER]).device == BOUND


def test_the_gpu_stays_the_same_when_another_becomes_current(gpu_group, monkeypatch):
    ranks = RankGroup(gpu_group)
    assert ranks.device == CURRENT
    monkeypatch.setattr(torch.cuda, "current_device", lambda: OTHER.index)
    assert ranks.device == CURRENT


@pytest.mark.parametrize(("device", "expected"), [(1, OTHER), (None, CURRENT), ("bad", CURRENT)])
def test_warm_up_exchanges_on_its_device_from_the_start(gpu_group, monkeypatch, device, expected):
    def exchange(ranks, tensor):
        raise Exchanged(ranks.device)

    monkeypatch.setattr(RankGroup, "_all_gather", exchange)
    with pytest.raises(Exchanged) as caught:
        gp.warm_up(UNIT, device=device, group=gpu_group)
    assert caught.value.args == (expected,)


def outlive_a_peer(rank, folder):
    """Rank 1 dies once the group is made. Return what rank 0's warmup raised, and when."""
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), 2, rank)
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=3))
    dist.barrier()
    if rank == 1:
        os._exit(0)
    start = time.monotonic()
    try:
        gp.start_warm_up(UNIT, group=group).wait(30)
    except Exception as error:
        return isinstance(error, RuntimeError), time.monotonic() - start


def test_a_background_warmup_gives_up_on_a_dead_peer_within_the_groups_timeout(tmp_path):
    survivor, _ = (
        Start(outlive_a_peer, rank, tmp_path, environment={"GLOO_SOCKET_IFNAME": "lo"})
        for rank in range(2)
    )
    failed, seconds = survivor.result()
    assert failed
    assert seconds < 5.5
