"""A small model, and the dense model that a conversion of it should equal."""

import copy

import pytest
import torch
from torch import nn

import glowplug as gp

WIDTH = 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attn = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 96), nn.GELU(), nn.Linear(96, WIDTH))

    def forward(self, x):
        return x + self.mlp(self.attn(self.norm(x)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, x):
        return self.head(self.blocks(x))


def in_full(*values):
    """Return parameters of a test that run only with `--full`."""
    return [pytest.param(value, marks=pytest.mark.full) for value in values]


def inputs():
    return torch.randn(2, 5, WIDTH)


def formats_of(model):
    modules = model.named_modules(remove_duplicate=False)
    return {path: each.spec.format for path, each in modules if isinstance(each, gp.Linear)}


def decoded(model, formats, method="max"):
    """Return a dense copy in which each layer of `formats`, by path, has its rounded weight."""
    twin = copy.deepcopy(model)
    for path, form in formats.items():
        layer = twin.get_submodule(path)
        layer = getattr(layer, "base_layer", layer)
        rounded = gp.quantize(layer.weight, form, method=method).dequantize()
        layer.weight = nn.Parameter(rounded.to(layer.weight.dtype), layer.weight.requires_grad)
    return twin


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
