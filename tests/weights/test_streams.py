"""`WeightManager.updating`: one reload that arrives in any order and in any buckets."""

import random
import weakref

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug.weights import waiting
from tests.support import ALL_FORMATS, BF16, uneven
from tests.weights.support import (
    Checkpoint,
    Model,
    addresses,
    contents,
    differing,
    export,
    inputs,
    stream,
)


@pytest.mark.parametrize("form", ALL_FORMATS)
@pytest.mark.parametrize("kind", ["quantized", "dense", "state dict"])
@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 60), marks=pytest.mark.full)])
def test_any_order_and_any_buckets_give_a_fresh_load_at_the_same_addresses(form, kind, seeds):
    latest = Checkpoint(form)
    model = Model(latest)
    manager, places = gp.WeightManager(model), addresses(model)
    for count, seed in enumerate(seeds, 1):
        latest = Checkpoint(form, scales_like=latest if kind == "dense" else None)
        fresh = Model(latest)
        sources = {"quantized": latest.tensors(), "dense": latest.dense}
        tensors = sources.get(kind) or fresh.state_dict()
        report = stream(manager, tensors, random.Random(seed))
        assert not differing(model, fresh), seed
        assert addresses(model) == places
        assert (report.version, report.reused, report.graphs_valid) == (count, 4, True)
        assert report.bytes == sum(tensor.nbytes for tensor in tensors.values())
    arguments = inputs()
    assert torch.equal(model(*arguments), fresh(*arguments))


def unusual_source(case, checkpoint):
    tensors = checkpoint.tensors()
    if case == "dense with input scales":
        return checkpoint.dense | {n: t for n, t in tensors.items() if n.endswith("input_scale")}
    if case == "an idle expert":
        return {n: t for n, t in tensors.items() if ".0." not in n or "input_scale" not in n}
    if case == "shapes and zero points":
        for name, weight in checkpoint.weights.items():
            tensors[f"{name}.weight_shape"] = torch.tensor(weight.shape)
            tensors[f"{name}.weight_zero_point"] = torch.zeros(1)
    if case == "wrapped":
        return {f"module._orig_mod.base_model.model.{n}": t for n, t in tensors.items()}
    return tensors


@pytest.mark.parametrize("activations", ["auto", "a16"])
@pytest.mark.parametrize(
    "case", ["dense with input scales", "an idle expert", "shapes and zero points", "wrapped"]
)
def test_tensors_that_a_layer_can_do_without_count_as_in_a_reload(case, activations):
    old, tensors = Checkpoint("nvfp4"), unusual_source(case, Checkpoint("nvfp4"))
    expected = Model(old, activations=activations)
    gp.WeightManager(expected).reload(tensors)
    assert differing(expected, Model(old, activations=activations))
    for seed in range(4):
        model = Model(old, activations=activations)
        stream(gp.WeightManager(model), tensors, random.Random(seed))
        assert not differing(model, expected), seed


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("attn.q_proj.weight_zero_point", torch.ones(1), "zero points are not supported"),
        ("attn.q_proj.pre_quant_scale", torch.ones(256), "smoothed inputs"),
        ("attn.q_proj.input_scale", torch.ones(()), "has an input scale"),
        ("experts.0.up_proj.bias", torch.ones(128), "has a bias, and the layer has none"),
        ("experts.2.up_proj.weight", torch.ones(128, 256), "only 2 experts"),
        ("attn.qkv_proj.weight", torch.ones(512, 256), "another name has given already"),
        ("norm.weight", torch.ones(256), "gives norm.weight twice"),
        ("nrom.weight", torch.ones(256), "no place for 'nrom.weight'; it has 'norm.weight'"),
    ],
)
def test_a_tensor_that_comes_after_its_layer_was_written_is_still_checked(name, tensor, message):
    checkpoint = Checkpoint("fp8_channel")
    manager = gp.WeightManager(Model(checkpoint))
    with pytest.raises(gp.ReloadError, match=message), manager.updating() as update:
        update.add([*checkpoint.tensors().items(), (name, tensor)])


def test_a_partial_update_changes_only_what_it_gives():
    old, new = Checkpoint("mxfp8"), Checkpoint("mxfp8")
    model = Model(old)
    tensors = {}
    for name in "attn.k_proj", "experts.1.down_proj":
        old.weights[name] = new.weights[name]
        tensors |= export(name, new.weights[name])
    stream(gp.WeightManager(model), tensors, random.Random(0), partial=True)
    assert not differing(model, Model(old))


def test_a_rank_takes_its_own_experts_and_only_the_first_adds_a_bias():
    def make(dense):
        own = [dense[f"moe.1.{name}_proj.weight"][None] for name in ("gate", "up", "down")]
        weights = [gp.quantize(each, "mxfp8") for each in own]
        linear = nn.Linear(2, 4)
        linear.weight.data, linear.bias.data = dense["o.weight"][:, 2:].clone(), torch.zeros(4)
        return nn.ModuleDict({"moe": gp.MoE(*weights, top_k=1, expert_map=[-1, 0]), "o": linear})

    def draw():
        names = [f"moe.{e}.{n}_proj.weight" for e in range(2) for n in ("gate", "up", "down")]
        return {name: uneven(32, 32) for name in names} | nn.Linear(4, 4).state_dict(prefix="o.")

    for seed in range(6):
        model, dense = make(draw()), draw()
        stream(gp.WeightManager(model, shard=(1, 2)), dense, random.Random(seed))
        assert not differing(model, make(dense))


# Memory


def blocks(count):
    weights = [[gp.quantize(uneven(32, 32), "mxfp8") for _ in "qkv"] for _ in range(count)]
    layers = [gp.Linear(gp.QuantizedWeight.cat(parts)) for parts in weights]
    return nn.ModuleList(nn.ModuleDict({"qkv_proj": layer}) for layer in layers)


@pytest.mark.parametrize(("order", "most_waiting", "on_host"), [("layer", 2, 0), ("part", 12, 12)])
def test_only_one_layer_waits_on_the_device_and_nothing_outlives_its_write(
    order, most_waiting, on_host, monkeypatch
):
    names = [f"{layer}.{part}_proj.weight" for layer in range(6) for part in "qkv"]
    if order == "part":
        names.sort(key=lambda name: name[2:])
    stores, moved, add, to_host = set(), [], waiting.WaitingTensors.add, waiting._to_host
    monkeypatch.setattr(
        waiting.WaitingTensors, "add", lambda store, *given: stores.add(store) or add(store, *given)
    )
    monkeypatch.setattr(waiting, "_to_host", lambda t, **kw: moved.append(1) or to_host(t, **kw))
    counts, sent = [], []

    def send():
        for name in names:
            assert not any(reference() for reference in sent)
            counts.append(sum(len(store._tensors) for store in stores))
            pair = [name, uneven(32, 32)]
            sent.append(weakref.ref(pair[1].untyped_storage()))
            yield name, pair.pop()

    with gp.WeightManager(blocks(6)).updating() as update:
        update.add(send())
    assert max(counts) == most_waiting
    # The tensor that came last is still on its device.
    assert len(moved) == max(0, on_host - 1)


def test_a_layer_is_staged_once_however_many_experts_it_has(monkeypatch):
    staged, stage = [], gp.MoE.stage_weights
    monkeypatch.setattr(gp.MoE, "stage_weights", lambda *given: staged.append(1) or stage(*given))
    checkpoint = Checkpoint("nvfp4")
    stream(gp.WeightManager(Model(checkpoint)), checkpoint.tensors(), random.Random(0))
    assert len(staged) == 1


# Failures


@pytest.mark.parametrize("error", [OSError("link down"), KeyboardInterrupt(), None])
def test_after_a_stream_fails_midway_nothing_runs_until_a_complete_update(error):
    old, new = Checkpoint("fp8_tensor"), Checkpoint("fp8_tensor")
    model, arguments = Model(old), inputs()
    manager = gp.WeightManager(model)

    def send_some():
        with manager.updating() as update:
            update.add({n: t for n, t in new.tensors().items() if "experts.1" not in n})
            with pytest.raises(gp.ReloadError, match="are being updated"):
                model(*arguments)
            if error is not None:
                raise error

    is_interrupt = isinstance(error, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt if is_interrupt else gp.ReloadError):
        send_some()
    why = "lacks 'experts.1.gate_proj.weight'" if error is None else type(error).__name__
    for call in lambda: model(*arguments), lambda: model.attn.qkv_proj(arguments[0]):
        with pytest.raises(gp.ReloadError, match=why):
            call()
    with pytest.raises(gp.ReloadError, match=why):
        stream(manager, new.dense, random.Random(0), partial=True)

    # A trainer has no input scales, so those of the failed stream must have been undone.
    assert stream(manager, new.dense, random.Random(0)).version == 1
    assert not differing(model, Model(Checkpoint("fp8_tensor", new.dense, scales_like=old)))
    model(*arguments)


@pytest.mark.parametrize(
    ("bucket", "error", "message"),
    [
        ({"nowhere": torch.ones(1)}, ValueError, "no place for 'nowhere'"),
        ({"norm.weight": torch.ones(3)}, ValueError, "norm.weight must be"),
        ({"norm.weight": [1.0]}, TypeError, "must be a tensor, got list"),
        ([torch.ones(2)], TypeError, "pairs, got Tensor"),
        ("model.safetensors", TypeError, "files go to reload"),
        ([], ValueError, "the source lacks"),
    ],
)
def test_a_stream_that_fails_before_its_first_write_harms_nothing(bucket, error, message):
    model = Model(Checkpoint("nvfp4"))
    manager, before = gp.WeightManager(model), contents(model)
    with pytest.raises(error, match=message), manager.updating() as update:
        update.add(bucket)
    assert (differing(model, before), manager.version, update.report) == ([], 0, None)
    model(*inputs())


def test_an_error_that_the_caller_catches_still_fails_the_update():
    checkpoint = Checkpoint("bf16")
    manager = gp.WeightManager(Model(checkpoint))

    def send():
        with manager.updating() as update:
            update.add(checkpoint.dense)
            with pytest.raises(ValueError, match="twice"):
                update.add(checkpoint.dense)
            with pytest.raises(RuntimeError, match="has failed"):
                update.add([])

    with pytest.raises(gp.ReloadError, match="twice"):
        send()


def test_an_update_is_not_nested_or_used_after_its_block():
    checkpoint = Checkpoint("bf16")
    model = Model(checkpoint)
    with gp.WeightManager(model).updating() as update:
        with pytest.raises(RuntimeError, match="still open"):
            gp.WeightManager(model).reload(checkpoint.dense)
        update.add(checkpoint.dense)
    with pytest.raises(RuntimeError, match="has ended"):
        update.add(checkpoint.dense)


def test_a_tensor_that_the_update_has_overwritten_is_refused():
    model = nn.ParameterDict({"a": torch.zeros(2), "b": torch.ones(2)})
    manager = gp.WeightManager(model)
    with pytest.raises(gp.ReloadError, match="b is in memory"), manager.updating() as update:
        update.add({"a": model["b"], "b": model["a"]})


def test_the_names_of_a_tied_weight_must_agree():
    model = nn.ModuleDict({"table": nn.Embedding(4, 2), "head": nn.Linear(2, 4, bias=False)})
    model.head.weight = model.table.weight
    manager, values = gp.WeightManager(model.to(BF16)), torch.randn(4, 2)
    stream(manager, {"table.weight": values, "head.weight": values}, random.Random(0))
    assert torch.equal(model.head.weight, values.to(BF16))
    with pytest.raises(gp.ReloadError, match="differ, but are one tensor"):
        stream(manager, {"table.weight": values, "head.weight": -values}, random.Random(0))
