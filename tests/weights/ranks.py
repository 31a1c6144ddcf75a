"""One of two ranks that reload together, over gloo on loopback."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import glowplug as gp
from tests.support import BF16, FORMATS, uneven
from tests.weights.support import contents, differing, export
from tests.weights.test_reload import Failing

SHAPES = {"q_proj": (256, 64), "k_proj": (128, 64), "v_proj": (128, 64), "o_proj": (64, 256)}
SHAPES |= {f"{m}.{n}_proj": (4, 256, 64) for m in ("split", "spread") for n in ("gate", "up")}
SHAPES |= {f"{m}.down_proj": (4, 64, 256) for m in ("split", "spread")}


def shard(name, weight, rank):
    """Keys and values have one head, which both ranks hold."""
    if name.startswith("spread"):
        return weight[2 * rank : 2 * rank + 2]
    if name.startswith(("k_", "v_")):
        return weight
    half = slice(128 * rank, 128 * rank + 128)
    return weight.columns(half) if name.endswith(("o_proj", "down_proj")) else weight.rows(half)


def quantized(dense, form):
    groups = [["q_proj", "k_proj", "v_proj"], ["o_proj"]]
    for moe in "split", "spread":
        groups += [[f"{moe}.gate_proj", f"{moe}.up_proj"], [f"{moe}.down_proj"]]
    return {
        name: w
        for names in groups
        for name, w in zip(names, gp.quantize([dense[n] for n in names], form), strict=True)
    }


def make(weights, others, rank):
    bias = others["o_proj.bias"].clone() if rank == 0 else torch.zeros_like(others["o_proj.bias"])
    model = nn.Module()
    model.qkv_proj = gp.Linear(gp.QuantizedWeight.cat([weights[f"{n}_proj"] for n in "qkv"]))
    model.o_proj = gp.Linear(weights["o_proj"], bias)
    model.paged = gp.PagedAttention(2, 1, 64, sinks=others["sinks"].chunk(2)[rank])
    for name, ids in ("split", None), ("spread", [-1, -1, 0, 1] if rank else [0, 1, -1, -1]):
        parts = (weights[f"{name}.{n}_proj"] for n in ("gate", "up", "down"))
        model.add_module(name, gp.MoE(*parts, top_k=2, expert_map=ids))
    if rank == 1:
        model.last_stage = nn.Parameter(others["last_stage"].clone())
    return model


def draw(form, rank):
    """Return whole dense weights, the other tensors, and this rank's model of them."""
    dense = {name: uneven(*shape, dtype=BF16) for name, shape in SHAPES.items()}
    others = {"o_proj.bias": torch.randn(64), "sinks": torch.randn(4), "last_stage": torch.randn(3)}
    own = {name: shard(name, weight, rank) for name, weight in quantized(dense, form).items()}
    source = {f"{name}.weight": tensor for name, tensor in dense.items()} | others
    return dense, others, source, make(own, others, rank)


def check_format(form, rank):
    model, (dense, others, source, fresh) = draw(form, rank)[-1], draw(form, rank)
    manager = gp.WeightManager(model, group=dist.group.WORLD)
    manager.reload(source if rank == 0 else None)
    assert not differing(model, fresh)

    model = draw(form, rank)[-1]
    manager = gp.WeightManager(model, group=dist.group.WORLD)
    with manager.updating(src=1) as update:
        for bucket in list(source.items())[::2], list(source.items())[1::2]:
            update.add(reversed(bucket) if rank == 1 else None)
    assert not differing(model, fresh)

    whole = quantized({name: 3 * tensor for name, tensor in dense.items()}, form)
    tensors = {n: t for prefix, w in whole.items() for n, t in export(prefix, w).items()}
    manager.reload(tensors | others if rank == 1 else None, src=1)
    wanted = {name: shard(name, w, rank).dequantize() for name, w in whole.items()}
    wanted["qkv_proj"] = torch.cat([wanted.pop(f"{n}_proj") for n in "qkv"])
    for name, expected in wanted.items():
        path, _, role = name.partition(".")
        found = model.get_submodule(path).unpack()[role.removesuffix("_proj") or "weight"]
        assert torch.equal(found.dequantize(), expected), name


def check_failures(rank):
    model, (*_, source, fresh) = draw("nvfp4", rank)[-1], draw("nvfp4", rank)
    manager, before = gp.WeightManager(model, group=dist.group.WORLD), contents(model)
    poisoned = source["spread.down_proj.weight"].clone()
    poisoned[3, 0, 0] = torch.inf
    for bad, message in (
        (source | {"last_stage": torch.ones(5)}, "last_stage must be"),
        (source | {"spread.down_proj.weight": poisoned}, "spread.down_proj holds NaN"),
        (source | {"nowhere": torch.ones(5)}, "no place for 'nowhere'"),
        ({n: t for n, t in source.items() if n != "last_stage"}, "lacks 'last_stage'"),
        ("no-such-folder", "no file or folder"),
    ):
        with pytest.raises(ValueError, match=message):
            manager.reload(bad if rank == 0 else None)
        assert not differing(model, before)
    with pytest.raises(gp.ReloadError, match="disk gone"):
        manager.reload(Failing(source, "last_stage", OSError("disk gone")))
    with pytest.raises(gp.ReloadError):
        model.o_proj(torch.ones(128, dtype=BF16))
    assert manager.reload(source).version == 1
    assert not differing(model, fresh)


def check_failures_of_streams(rank):
    model, (*_, source, fresh) = draw("nvfp4", rank)[-1], draw("nvfp4", rank)
    manager = gp.WeightManager(model, group=dist.group.WORLD)

    def fail_between_buckets(update):
        update.add({"sinks": source["sinks"]})
        if rank == 1:
            raise OSError("link down")
        update.add(source)

    def add_unequally_often(update):
        for _ in range(1 + rank):
            update.add({"sinks": source["sinks"]})

    for send, message in (
        (fail_between_buckets, "link down"),
        (add_unequally_often, "equally often"),
        (lambda update: update.add(source | {"last_stage": torch.ones(5)}), "last_stage must be"),
        (lambda update: update.add(source | {"nowhere": torch.ones(5)}), "no place for 'nowhere'"),
        (lambda update: update.add(list(source.items())[:-1]), "lacks 'last_stage'"),
    ):
        with pytest.raises(gp.ReloadError, match=message), manager.updating() as update:
            send(update)
    with manager.updating() as update:
        update.add(source)
    assert not differing(model, fresh)


if __name__ == "__main__":
    store, rank = sys.argv[1], int(sys.argv[2])
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), 2, rank)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for form in FORMATS:
        check_format(form, rank)
    check_failures(rank)
    check_failures_of_streams(rank)
    dist.destroy_process_group()
