"""A plain engine's attention, on `[tokens, heads, head_dim]`, and the ways to spell RoPE in it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import glowplug as gp
from tests.support import BF16, weight

HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 4, 2, 32, 16
WIDTH = HEADS * HEAD_DIM
# A table this wide has decode attention split its keys.
LONG_PAGES = 32


def rotate_half(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def by_rotate_half(x, cos, sin):
    return x * cos[:, None] + rotate_half(x) * sin[:, None]


def by_halves(x, cos, sin):
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + cos * second], -1)


def partly(x, cos, sin):
    width = cos.shape[-1]
    return torch.cat([by_rotate_half(x[..., :width], cos, sin), x[..., width:]], -1)


def partly_by_halves(x, cos, sin):
    pairs = cos.shape[-1]
    first, second, rest = x.split([pairs, pairs, HEAD_DIM - 2 * pairs], dim=2)
    cos, sin = cos[:, None, :], sin[:, None, :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2)


# Each with the width of its tables, and the number of values that it rotates.
ROPES = {
    "rotate_half": (by_rotate_half, HEAD_DIM, HEAD_DIM),
    "halves": (by_halves, HEAD_DIM // 2, HEAD_DIM),
    "partly": (partly, 24, 24),
    "partly by halves": (partly_by_halves, 8, 16),
}


def normalized(x):
    x = x.float()
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.25)


NORMS = {
    "none": lambda x, w: x,
    "qwen3": lambda x, w: w * normalized(x).to(x.dtype),
    "gemma3": lambda x, w: (normalized(x) * (1.0 + w.float())).type_as(x),
    "functional": lambda x, w: F.rms_norm(x, (HEAD_DIM,), w, 0.25),
}


class Inputs(NamedTuple):
    qkv: Tensor
    cos: Tensor
    sin: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor
    page_table: Tensor
    seq_lens: Tensor
    starts: Tensor

    def copy_to(self, device):
        return Inputs(*(tensor.to(device, copy=True) for tensor in self))


def make_inputs(model, tokens, table_width=HEAD_DIM, pages=2):
    """The last tokens of a sequence that fills its pages. No two angles are related."""
    spec = model.attention.spec
    length = pages * PAGE_SIZE
    cache_shape = pages, PAGE_SIZE, KV_HEADS, HEAD_DIM
    return Inputs(
        torch.randn(tokens, (HEADS + 2 * KV_HEADS) * HEAD_DIM).to(spec.dtype),
        *(torch.randn(tokens, table_width).to(spec.dtype) for _ in ("cos", "sin")),
        *(torch.randn(cache_shape).to(spec.kv_dtype) for _ in "kv"),
        slots=torch.arange(length - tokens, length),
        page_table=torch.arange(pages, dtype=torch.int32)[None],
        seq_lens=torch.tensor([length], dtype=torch.int32),
        starts=torch.tensor([0, tokens], dtype=torch.int32),
    )


class Attention(nn.Module):
    """From the joined q, k and v to the result of the output layer.

    Tests replace `rotate`, which gives q and k, and `project`, which takes attention's result.
    """

    def __init__(self, rope=by_rotate_half, norm="none", attention=(), output=(), **steps):
        super().__init__()
        self.rope, self.norm = rope, NORMS[norm]
        self.rotate = steps.get("rotate", rotate_both)
        self.project = steps.get("project", project)
        self.attention = gp.PagedAttention(
            HEADS, KV_HEADS, HEAD_DIM, page_size=PAGE_SIZE, **dict(attention)
        )
        options = {"form": "fp8_block", "calibrated": False, "activations": "quantized"}
        options |= dict(output)
        matrix = weight(
            options.pop("form"), 32, options.pop("k", WIDTH), calibrated=options.pop("calibrated")
        )
        self.output = gp.Linear(matrix, **options)
        self.q_weight, self.k_weight = (
            nn.Parameter(torch.rand(HEAD_DIM, dtype=BF16) + 0.5, requires_grad=False) for _ in "qk"
        )

    def forward(self, qkv, cos, sin, k_cache, v_cache, slots, *batch):
        q, k, v = qkv.view(qkv.shape[0], -1, HEAD_DIM).split([HEADS, KV_HEADS, KV_HEADS], 1)
        q, k = self.rotate(self, q, k, cos, sin)
        self.attention.write(k, v, k_cache, v_cache, slots)
        return self.project(self, self.attention(q, k_cache, v_cache, *batch))


def rotate_both(m, q, k, cos, sin):
    return m.rope(m.norm(q, m.q_weight), cos, sin), m.rope(m.norm(k, m.k_weight), cos, sin)


def project(m, attended):
    return m.output(attended.flatten(1))
