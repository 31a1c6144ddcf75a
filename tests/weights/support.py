"""A model with one of everything, checkpoints for it, and the reload rows of the list of faults."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import glowplug as gp
from tests.support import BF16, Batch, routing, uneven

HIDDEN, EXPERTS, WIDTH = 256, 2, 128
CALIBRATED = ("nvfp4", "fp8_tensor")
QKV = {"q_proj": 256, "k_proj": 128, "v_proj": 128}
PRODUCTS = ("gate_proj", "up_proj", "down_proj")


def dense_weights():
    """What a trainer has. Each matrix has its own magnitude, and so its own scales."""
    shapes = {f"attn.{part}": (rows, HIDDEN) for part, rows in QKV.items()}
    sizes = list(zip(PRODUCTS, [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)], strict=True))
    shapes |= {f"experts.{e}.{name}": size for e in range(EXPERTS) for name, size in sizes}
    weights = {f"{n}.weight": uneven(*s) * (1 + torch.rand(())) / 16 for n, s in shapes.items()}
    weights |= {f"attn.{part}.bias": torch.randn(rows) for part, rows in QKV.items()}
    weights |= {"attn.sinks": torch.randn(2), "norm.weight": torch.rand(HIDDEN) + 0.5}
    return {name: tensor.to(BF16) for name, tensor in weights.items()}


def export(prefix, w):
    """A weight under ModelOpt's names, or DeepSeek's for block FP8."""
    tensors = {"weight": w.values, "input_scale": w.input_scale}
    outer = (
        w.global_scale
        if w.format == "fp8_channel" or w.global_scale is None
        else w.global_scale[..., 0]
    )
    if w.scales is None:
        tensors["weight_scale"] = outer
    else:
        tensors["weight_scale_inv" if w.format == "fp8_block" else "weight_scale"] = w.scales
        tensors["weight_scale_2"] = outer
    return {f"{prefix}.{name}": t.clone() for name, t in tensors.items() if t is not None}


class Checkpoint:
    def __init__(self, form, dense=None, scales_like=None):
        self.dense = dense_weights() if dense is None else dense
        groups = [[f"attn.{part}" for part in QKV]]
        for e in range(EXPERTS):
            groups += [
                [f"experts.{e}.{n}" for n in names] for names in (PRODUCTS[:2], PRODUCTS[2:])
            ]
        self.weights = {}
        for names in groups:
            scale = (1 + torch.rand(())) * 16 / (2688 if form == "nvfp4" else 448)
            made = gp.quantize([self.dense[f"{name}.weight"] for name in names], form)
            for name, w in zip(names, made, strict=True):
                scale = scales_like.weights[name].input_scale if scales_like else scale
                self.weights[name] = replace(w, input_scale=scale if form in CALIBRATED else None)
        self.kv_scales = scales_like.kv_scales if scales_like else 0.5 + torch.rand(2)

    def tensors(self):
        tensors = {name: t.clone() for name, t in self.dense.items()}
        for name, w in self.weights.items():
            tensors |= export(name, w)
        k, v = (scale.clone() for scale in self.kv_scales)
        return tensors | {"attn.k_proj.k_scale": k, "attn.v_proj.v_scale": v}


class Model(nn.Module):
    def __init__(self, checkpoint, device="cpu", backend="auto", activations="auto"):
        super().__init__()
        options = {"backend": backend, "activations": activations}
        weights = {name: w.to(device) for name, w in checkpoint.weights.items()}
        dense = {name: t.to(device) for name, t in checkpoint.dense.items()}
        self.norm = nn.RMSNorm(HIDDEN, dtype=BF16, device=device)
        self.norm.weight.data.copy_(dense["norm.weight"])
        self.attn = nn.Module()
        fused = gp.QuantizedWeight.cat([weights[f"attn.{part}"] for part in QKV])
        bias = torch.cat([dense[f"attn.{part}.bias"] for part in QKV])
        self.attn.qkv_proj = gp.Linear(fused, bias, **options)
        k_scale, v_scale = checkpoint.kv_scales
        self.attn.paged = gp.PagedAttention(
            2,
            1,
            128,
            kv_dtype="fp8",
            k_scale=k_scale,
            v_scale=v_scale,
            sinks=dense["attn.sinks"],
            device=device,
            backend=backend,
        )
        stacks = ([weights[f"experts.{e}.{name}"] for e in range(EXPERTS)] for name in PRODUCTS)
        self.experts = gp.MoE(*map(gp.QuantizedWeight.stack, stacks), top_k=2, **options)

    def forward(self, x, cache, ids, scores):
        y = self.attn.qkv_proj(self.norm(x))
        attended = self.attn.paged(y[:, :256].unflatten(1, (2, 128)), *cache)
        return torch.cat([y, attended.flatten(1), self.experts(x, ids, scores)], 1)


def inputs(device="cpu", tokens=3):
    batch = Batch.make(gp.AttentionSpec(2, 1, 128, kv_dtype="fp8"), [(tokens, tokens + 6)])
    ids, scores = routing(tokens, EXPERTS, 2)
    ids[0] = torch.arange(2)
    x = uneven(tokens, HIDDEN, dtype=BF16)
    return x.to(device), batch.on(device)[1:], ids.to(device), scores.to(device)


def addresses(model):
    return {n: t.data_ptr() for n, t in (*model.named_parameters(), *model.named_buffers())}


def contents(model):
    """The bytes of every tensor, derived ones included."""
    named = (*model.named_parameters(), *model.named_buffers())
    return {n: t.detach().flatten().view(torch.uint8).cpu().numpy().tobytes() for n, t in named}


def differing(model, other):
    ours, theirs = contents(model), other if isinstance(other, dict) else contents(other)
    return sorted(
        name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)
    )


def through_one_buffer(pairs):
    """Give each tensor in the same memory, and spoil it before the next, as a sender may."""
    size = max((tensor.nbytes for _, tensor in pairs), default=0)
    buffer = torch.empty(size, dtype=torch.uint8, device=pairs[0][1].device if pairs else "cpu")
    for name, tensor in pairs:
        view = buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        yield name, view.copy_(tensor)
        buffer.fill_(0xFF)


def stream(manager, tensors, generator, **options):
    """Send the tensors in a random order and in random buckets. Return the report."""
    pairs = list(tensors.items())
    generator.shuffle(pairs)
    with manager.updating(**options) as update:
        while pairs:
            size = generator.choice([0, 1, 2, 3, 7, 20])
            update.add(through_one_buffer(pairs[:size]))
            del pairs[:size]
    return update.report


def check_reload_rows(make, form):
    """Run the rows that every back end must pass. `make` builds a model from a `Checkpoint`."""
    a, b = Checkpoint(form), Checkpoint(form)
    model = make(a)
    manager, places, original = gp.WeightManager(model), addresses(model), contents(model)

    def holds(checkpoint):
        assert not differing(model, make(checkpoint))
        assert addresses(model) == places

    assert manager.reload(b.tensors()).graphs_valid
    holds(b)
    manager.reload(a.dense)
    holds(Checkpoint(form, a.dense, scales_like=b))
    for checkpoint in (b, a) * 5:
        manager.reload(checkpoint.tensors())
    assert not differing(model, original)

    for change, message in (
        (
            {
                "experts.1.down_proj.weight": torch.ones(3, 64).to(
                    a.weights["attn.q_proj"].values.dtype
                )
            },
            "experts.1.down_proj",
        ),
        ({"experts.2.down_proj.weight": torch.ones(WIDTH, HIDDEN)}, "experts.2.down_proj"),
        ({"attn.o_proj.weight": torch.ones(1)}, "no place for 'attn.o_proj.weight'"),
        ({"norm.weight": None}, "lacks 'norm.weight'"),
    ):
        tensors = {name: t for name, t in (b.tensors() | change).items() if t is not None}
        with pytest.raises(ValueError, match=message):
            manager.reload(tensors)
        assert not differing(model, original)
    assert manager.version == 12

    changed = copy.deepcopy(a)
    for name, w in changed.weights.items():
        if w.global_scale is not None:
            scale = None if w.input_scale is None else w.input_scale / 4
            changed.weights[name] = replace(w, global_scale=w.global_scale * 2, input_scale=scale)
    changed.kv_scales = a.kv_scales * 2
    manager.reload({n: t for n, t in changed.tensors().items() if "scale" in n}, partial=True)
    holds(changed)

    keys = replace(b.weights["attn.k_proj"], input_scale=None)
    if form in CALIBRATED:
        keys = replace(keys, global_scale=changed.weights["attn.k_proj"].global_scale)
    manager.reload(export("attn.k_proj", keys), partial=True)
    changed.weights["attn.k_proj"] = replace(
        keys, input_scale=changed.weights["attn.q_proj"].input_scale
    )
    holds(changed)
    return model, make(changed)
