"""One rank's share of a small Llama, with random weights, and what its tests have in common."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import glowplug as gp
from glowplug.blocks import Fusion
from glowplug.parallel.ranks import RankGroup
from glowplug.parallel.thresholds import Thresholds, set_thresholds
from tests.backends.triton.cases import parse
from tests.fusion.engine import by_rotate_half
from tests.parallel.support import recorded_collectives
from tests.support import BF16, assert_rows_close, experts, weight

HIDDEN, HEADS, HEAD_DIM, PAGE_SIZE, WORDS = 128, 2, 64, 16, 8
SPLIT_KINDS = "all_reduce_norm", "sequence_parallel", "async_tp"
# With these, 3 tokens take an all-reduce, 4 to 7 are split among the ranks, and more overlap.
THRESHOLDS = Thresholds(sequence_parallel=4, async_tp=8)


@contextmanager
def on_this_rank(exchange):
    """Draw values that differ by rank, and leave those that follow equal on all."""
    seed = torch.randint(2**20, (), device="cpu").item()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed + exchange.rank)
        yield


def linear(exchange, n, k, recipe="fp8_block/quantized", backend="auto", *, sums=False):
    """A layer that sums has a bias, which only rank 0 adds."""
    form, activations, calibrated = parse(recipe)
    with on_this_rank(exchange):
        matrix = weight(form, n, k, calibrated=calibrated)
        bias = torch.randn(n, dtype=BF16) if sums and exchange.rank == 0 else None
    if calibrated:
        # All ranks quantize the same input, so they have the same scale for it.
        matrix = replace(matrix, input_scale=weight(form, 16, 16, calibrated=True).input_scale)
    layer = gp.Linear(matrix, bias, activations=activations, backend=backend)
    if sums:
        layer.sum_over = exchange
    return layer


class Norm(nn.Module):
    """As transformers writes it for Llama."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(HIDDEN, dtype=BF16) + 0.5, requires_grad=False)

    def forward(self, x):
        wide = x.to(torch.float32)
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * wide.to(x.dtype)


class Embedding(nn.Embedding):
    def __init__(self, exchange):
        with on_this_rank(exchange):
            super().__init__(WORDS, HIDDEN, dtype=BF16)
        self.requires_grad_(False)
        self.sum_over = exchange

    def forward(self, ids):
        return self.sum_over.all_reduce(super().forward(ids))


class Mlp(nn.Module):
    def __init__(self, exchange, recipe, backend):
        super().__init__()
        self.gate, self.up = (linear(exchange, 128, HIDDEN, recipe, backend) for _ in range(2))
        self.down = linear(exchange, HIDDEN, 128, recipe, backend, sums=True)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    """Every token goes to both, so that no rounding can change a route."""

    def __init__(self, exchange, recipe, backend):
        super().__init__()
        self.router = nn.Linear(HIDDEN, 2, dtype=BF16).requires_grad_(False)
        with on_this_rank(exchange):
            self.moe = gp.MoE(*experts(parse(recipe)[0], 2, HIDDEN, 128), top_k=2, backend=backend)
        self.moe.sum_over = exchange

    def forward(self, x):
        rows = x.view(-1, HIDDEN)
        weights, ids = self.router(rows).float().softmax(-1).topk(2)
        return self.moe(rows, ids, weights).view(x.shape)


class Block(nn.Module):
    def __init__(self, exchange, recipe, mlp, backend):
        super().__init__()
        self.first, self.second = Norm(), Norm()
        self.q = linear(exchange, HEADS * HEAD_DIM, HIDDEN, recipe, backend)
        self.k, self.v = (linear(exchange, HEAD_DIM, HIDDEN, recipe, backend) for _ in "kv")
        self.attention = gp.PagedAttention(HEADS, 1, HEAD_DIM, page_size=PAGE_SIZE, backend=backend)
        self.o = linear(exchange, HIDDEN, HEADS * HEAD_DIM, recipe, backend, sums=True)
        self.mlp = mlp(exchange, recipe, backend)

    def forward(self, x, cos, sin, slots, *batch):
        normed = self.first(x)
        # Dynamo keeps the nodes that give this shape, though none of their values is needed.
        shape = normed.shape
        q, k, v = (layer(normed).view(slots.shape[0], -1, HEAD_DIM) for layer in self.projections)
        q, k = by_rotate_half(q, cos, sin), by_rotate_half(k, cos, sin)
        caches = [x.new_zeros(batch[0].shape[1], PAGE_SIZE, 1, HEAD_DIM) for _ in "kv"]
        self.attention.write(k, v, *caches, slots)
        attended = self.attention(q, *caches, *batch, max_query_len=slots.shape[0])
        x = x + self.o(attended.view(*shape[:-1], -1))
        return x + self.mlp(self.second(x))

    @property
    def projections(self):
        return self.q, self.k, self.v


class Llama(nn.Module):
    """From `[1, tokens]` ids of one sequence to its normalized last hidden state."""

    def __init__(
        self,
        exchange,
        layers=2,
        recipe="fp8_block/quantized",
        mlp=Mlp,
        backend="auto",
        hidden_states=False,
    ):
        super().__init__()
        self.embedding = Embedding(exchange)
        self.layers = nn.ModuleList(Block(exchange, recipe, mlp, backend) for _ in range(layers))
        self.norm = Norm()
        self.hidden_states = hidden_states

    def forward(self, ids, *others):
        states = [self.embedding(ids)]
        for block in self.layers:
            states.append(block(states[-1], *others))
        last = self.norm(states[-1])
        return (last, *states) if self.hidden_states else last


def llama_inputs(tokens, device="cpu"):
    angles = torch.rand(tokens, HEAD_DIM) * 6
    inputs = (
        torch.randint(WORDS, (1, tokens)),
        angles.cos().to(BF16),
        angles.sin().to(BF16),
        torch.arange(tokens),
        torch.arange(tokens // PAGE_SIZE + 2, dtype=torch.int32)[None],
        torch.tensor([tokens], dtype=torch.int32),
        torch.tensor([0, tokens], dtype=torch.int32),
    )
    return [tensor.to(device) for tensor in inputs]


def compile_on_rank(group, model, /, backend="eager", options=None, dynamic=True, **switches):
    """Return a new `Fusion` and the compiled model."""
    torch.compiler.reset()
    set_thresholds(group, THRESHOLDS)
    fusion = Fusion(model, backend=backend, **switches)
    settings = {"fullgraph": True, "dynamic": dynamic, "options": options}
    return fusion, torch.compile(model, backend=fusion, **settings)


def check_call(exchange, compiled, expected, inputs, tolerance=None):
    """Compare a call with the unfused result. Return each collective's name and its input's bytes.

    Two terms have one sum in any order, so on two ranks only the rounding of a kernel may differ.
    """
    # Ranks compare their graphs when they compile. That is not part of a call.
    unrecorded = RankGroup(exchange.group).check_same
    with (
        recorded_collectives(exchange) as started,
        patch.object(exchange.ranks, "check_same", unrecorded),
    ):
        found = compiled(*inputs)
    for one, other in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        assert_rows_close(one, other.float(), tolerance or (1e-2 if exchange.size == 2 else 3e-2))
    return [(name, sent.nbytes) for name, sent in started]


def split_counts(counts):
    return tuple(counts[kind] for kind in SPLIT_KINDS)


def reasons(report, kind):
    return [match.reason for match in report.skipped if match.kind == kind]
