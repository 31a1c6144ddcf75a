"""One of two ranks of an FSDP2 trainer, over gloo on loopback. Each has a whole sampler."""

import copy
import sys
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import glowplug as gp
from tests.hf.support import tiny
from tests.weights.support import addresses, contents, differing

# An odd vocabulary, so that the ranks' shards differ in size.
SIZES = {"vocab_size": 97, "num_hidden_layers": 1}


def sampler_of(dense):
    return gp.hf.convert(copy.deepcopy(dense), quantize="nvfp4", quantize_head="fp8_channel")


def sharded(dense, **options):
    trainer = copy.deepcopy(dense)
    mesh = init_device_mesh("cpu", (2,))
    for module in trainer.modules():
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module, mesh=mesh, **options)
    return fully_shard(trainer, mesh=mesh, **options)


@contextmanager
def counting_gathers():
    """Yield the number of times that a tensor of each shape is gathered."""
    counts, full_tensor = Counter(), DTensor.full_tensor

    def count(tensor):
        counts[tensor.shape] += 1
        return full_tensor(tensor)

    with mock.patch.object(DTensor, "full_tensor", count):
        yield counts


def shapes_of(tensors):
    return Counter(tensor.shape for tensor in tensors)


@torch.inference_mode()
def stream_in_inference_mode(manager, bucket):
    with manager.updating() as update:
        update.add(bucket)


def check_reloads(family):
    dense = tiny(family, **SIZES)
    trainer, fresh = sharded(dense), sampler_of(dense)
    assert all(isinstance(parameter, DTensor) for parameter in trainer.parameters())

    def stream(manager):
        with manager.updating() as update:
            update.add(dict(reversed(trainer.state_dict().items())))

    for send in (
        lambda manager: manager.reload(trainer.state_dict()),
        lambda manager: manager.reload(trainer.named_parameters()),
        lambda manager: manager.reload(trainer),
        stream,
        lambda manager: stream_in_inference_mode(manager, trainer),
        lambda manager: stream_in_inference_mode(manager, trainer.named_parameters()),
    ):
        sampler = sampler_of(tiny(family, **SIZES))
        places = addresses(sampler)
        with counting_gathers() as gathers:
            send(gp.WeightManager(sampler))
        assert not differing(sampler, fresh)
        assert addresses(sampler) == places
        # Llama's embedding has two names and two targets, and counts once.
        assert gathers == shapes_of(dense.parameters())


def check_adapters():
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(tiny("llama", **SIZES), config)
    trainer = sharded(adapted, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    before = [parameter.to_local().clone() for parameter in trainer.parameters()]
    fresh = sampler_of(copy.deepcopy(adapted).merge_and_unload())

    def stream(manager):
        with manager.updating() as update:
            update.add(trainer)

    for send in lambda manager: manager.reload(trainer), stream:
        sampler = sampler_of(tiny("llama", **SIZES))
        # This leaves the root's parameters gathered, in bfloat16.
        trainer(torch.tensor([[3, 4]]))
        with counting_gathers() as gathers:
            send(gp.WeightManager(sampler))
        assert not differing(sampler, fresh)
        assert gathers == shapes_of(adapted.parameters())
    for parameter, old in zip(trainer.parameters(), before, strict=True):
        assert torch.equal(parameter.to_local(), old)


def check_refusals(rank):
    trainer, sampler = sharded(tiny("llama", **SIZES)), sampler_of(tiny("llama", **SIZES))
    before = contents(sampler)
    with pytest.raises(TypeError, match=r"is a DTensor.*no group"):
        gp.WeightManager(sampler, group=dist.group.WORLD).reload(trainer.state_dict())
    if rank == 1:
        trainer.model.layers[0].mlp.down_proj.weight.to_local()[3, 3] = torch.nan
    with pytest.raises(ValueError, match="down_proj holds NaN"):
        gp.WeightManager(sampler).reload(trainer.state_dict())
    assert not differing(sampler, before)


if __name__ == "__main__":
    store, rank = sys.argv[1], int(sys.argv[2])
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), 2, rank)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for family in "llama", "mixtral":
        check_reloads(family)
    check_adapters()
    check_refusals(rank)
    dist.destroy_process_group()
