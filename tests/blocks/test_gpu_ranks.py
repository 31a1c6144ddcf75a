"""`offload_blocks(group=)` on two GPUs with NCCL: the order of its streams, and its memory."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist

import glowplug as gp
from glowplug.blocks import offload_blocks, restore_blocks
from tests.blocks.support import Block, Model, packed, rows
from tests.blocks.test_gpu import STALL, copy_stream, stall
from tests.parallel.support import on_ranks

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs"),
]


def on_own_gpu(gloo_group, check):
    device = torch.device("cuda", gloo_group.rank())
    torch.cuda.set_device(device)
    with torch.no_grad():
        check(dist.new_group(backend="nccl"), device)


def no_stream_overtakes_another(group, device):
    plain = Model(6, partial(Block, 1024))
    models = [offload_blocks(copy.deepcopy(plain), device, group=group, slots=n) for n in (1, 2, 3)]
    x = torch.randn(4, 1024, device=device) + group.rank()
    expected = plain.to(device)(x)
    for model in models:
        # One rank's copies are slow, and the other's compute.
        stream = copy_stream(model) if group.rank() == 0 else torch.cuda.current_stream()
        for block in model.blocks:
            block.norm.register_forward_pre_hook(lambda *_, stream=stream: stall(stream))
        outputs = [model(x) for _ in range(2)]
        assert all(torch.equal(output, expected) for output in outputs)


def the_host_does_not_wait(group, device):
    model = offload_blocks(Model(4, partial(Block, 1024)), device, group=group)
    x = torch.randn(4, 1024, device=device)
    model(x)
    torch.cuda.synchronize()
    torch.cuda._sleep(100 * STALL)
    stalled = torch.cuda.Event()
    stalled.record()
    model(x)
    assert not stalled.query()
    torch.cuda.synchronize()


def packed_layers_run_and_are_restored(group, device):
    plain, x = packed().to(device), rows(5, device) + group.rank()
    for start in "cpu", device:
        model = offload_blocks(copy.deepcopy(plain).to(start), device, group=group)
        gp.warm_up(model, max_tokens=5, group=group)
        with gp.freeze():
            assert torch.equal(model(x), plain(x))
        assert torch.equal(restore_blocks(model, device)(x), plain(x))
    with pytest.raises(ValueError, match="no back end for cpu"):
        offload_blocks(packed(), "cpu", group=group)


@pytest.mark.parametrize(
    "check",
    [no_stream_overtakes_another, the_host_does_not_wait, packed_layers_run_and_are_restored],
)
def test_on_two_gpus(check):
    on_ranks(2, on_own_gpu, check)
