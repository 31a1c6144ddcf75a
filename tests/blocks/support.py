"""Small models of repeated blocks, and a back end that counts its graphs."""

import torch
from torch import nn

import glowplug as gp

WIDTH = 128


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x, shift=0.0):
        return x + self.mlp(self.norm(x)).tanh() + shift


class PackedBlock(nn.Module):
    def __init__(self, form, **options):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(WIDTH).bfloat16() + 0.5, requires_grad=False)
        dense = torch.randn(7, WIDTH, WIDTH).bfloat16() / 12
        self.mlp = gp.Linear(gp.quantize(dense[0], form), torch.randn(WIDTH), **options)
        stacks = (gp.quantize(each, form) for each in dense[1:].chunk(3))
        self.experts = gp.MoE(*stacks, top_k=1, **options)

    def forward(self, x):
        y = self.mlp(x * self.gain)
        ids = (x[:, :1] > 0).int()
        return x + self.experts(y, ids, torch.ones_like(ids, dtype=torch.float32))


class Model(nn.Module):
    _repeated_blocks = ("Block", "PackedBlock")

    def __init__(self, count=3, make=Block):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(()) + 0.5, requires_grad=False)
        self.blocks = nn.ModuleList(make() for _ in range(count))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x * self.scale


def packed(form="nvfp4", count=3, **options):
    return Model(count, lambda: PackedBlock(form, **options))


def rows(count, device="cpu"):
    return torch.randn(count, WIDTH).to(device, torch.bfloat16)


class Graphs:
    """`runs` counts the calls that went through a graph."""

    def __init__(self):
        self.graphs, self.runs = [], 0

    def __call__(self, graph, inputs):
        self.graphs.append(graph)

        def run(*arguments):
            self.runs += 1
            return graph(*arguments)

        return run
