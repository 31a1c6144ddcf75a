"""A small layer of each kind with the inputs of one call, and places for its result."""

import torch

import glowplug as gp
from tests.support import BF16, Batch, experts, routing, uneven, weight

KINDS = ("linear", "moe", "attention")
# No result holds this value, and bfloat16 holds it exactly.
UNTOUCHED = 768.0


def layer_and_inputs(kind, tokens=3, device="cpu", form="fp8_block", **options):
    """Every layer's result has the shape of its first input."""
    x = uneven(tokens, 128, dtype=BF16).to(device)
    if kind == "linear":
        w, bias = weight(form, 128, 128).to(device), torch.randn(128).to(device)
        return gp.Linear(w, bias, **options), [x]
    if kind == "moe":
        weights = [w.to(device) for w in experts(form, 2, 128, 128)]
        routes = [tensor.to(device) for tensor in routing(tokens, 2, 2)]
        return gp.MoE(*weights, top_k=2, **options), [x, *routes]
    layer = gp.PagedAttention(2, 1, 64, device=device, **options)
    return layer, Batch.make(layer.spec, [(tokens, 520)]).on(device)


def places_in_a_buffer(like):
    """Yield a name, a larger buffer, and a view of it with the shape of `like`."""
    tokens, *others, width = like.shape
    size = like.numel()
    for name, shape, view in (
        ("rows", (tokens + 2, *others, width), lambda buffer: buffer[1:-1]),
        ("columns", (tokens, *others, 2 * width), lambda buffer: buffer[..., width:]),
        ("unaligned", (size + 2,), lambda buffer: buffer[1:-1].view(like.shape)),
        ("transposed", (width, *others, tokens), lambda buffer: buffer.transpose(0, -1)),
    ):
        buffer = like.new_full(shape, UNTOUCHED)
        yield name, buffer, view(buffer)


def check_every_place(call, inputs):
    """Require the plain call's bits in each view, and no write outside it."""
    expected = call(*inputs)
    for name, buffer, out in places_in_a_buffer(expected):
        assert call(*inputs, out=out) is out, name
        assert torch.equal(out, expected), name
        assert (buffer != UNTOUCHED).sum() == expected.numel(), name


def check_overlaps(call, inputs, shifts=(0, 1)):
    """Write over the first input, and over a range that starts one row further on."""
    first, *others = inputs
    expected = call(*inputs)
    for shift in shifts:
        buffer = torch.cat([first, first[:1]])
        out = buffer[shift : shift + len(first)]
        call(buffer[:-1], *others, out=out)
        assert torch.equal(out, expected), shift
