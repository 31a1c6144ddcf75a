"""Random INT4 weights, and their dense values from a formula that shares no code with the codec."""

from typing import NamedTuple

import torch

import glowplug as gp


class Kind(NamedTuple):
    """What a producer chose. A group size of -1 stands for whole rows."""

    group_size: int = 128
    zero_points: bool = False
    act_order: bool = False


KINDS = {
    "g128": Kind(),
    "g128-zeros": Kind(zero_points=True),
    "g64-act-order": Kind(64, act_order=True),
    "g32-zeros": Kind(32, zero_points=True),
    "rows-zeros": Kind(-1, zero_points=True),
    "g32-zeros-act-order": Kind(32, zero_points=True, act_order=True),
}


def int4_weight(kind, *shape, scales=None):
    """Return a weight of `shape` and the same in float32. Scales have both signs, and vary much."""
    *rows, k = shape
    group_of_column = torch.arange(k) // (k if kind.group_size == -1 else kind.group_size)
    groups = (*rows, int(group_of_column[-1]) + 1)
    if scales is None:
        signs = torch.randint(2, groups) * 2 - 1
        scales = (signs * 2 ** (3 * torch.rand(groups) - 4.5) * k**-0.5).half().float()
    codes = torch.randint(16, shape)
    zeros = torch.randint(16, groups) if kind.zero_points else torch.full(groups, 8)
    dense = (codes - zeros[..., group_of_column]) * scales[..., group_of_column]
    order = None
    if kind.act_order:
        order = torch.rand(*shape[:-2], k).argsort(-1)
        dense = dense.gather(-1, order.argsort(-1)[..., None, :].expand(shape))
    weight = gp.QuantizedWeight(
        "int4",
        (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8),
        scales,
        zero_points=zeros.to(torch.uint8) if kind.zero_points else None,
        input_order=None if order is None else order.int(),
        group_size=kind.group_size,
    )
    return weight, dense


def int4_experts(kind, count, hidden, width):
    """Return gate, up and down as weights, and in float32. Each matrix has an order of its own."""
    shapes = (width, hidden), (width, hidden), (hidden, width)
    weights, dense = zip(*(int4_weight(kind, count, *shape) for shape in shapes), strict=True)
    return weights, dense
