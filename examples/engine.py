"""Continuous batching on the bare layers: each step is a ragged mix of prefill and decode.

The model is one block of random weights, with no position encoding. It needs no transformers.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import glowplug as gp

VOCAB, HIDDEN, HEADS, KV_HEADS, HEAD_DIM, EXPERTS, TOP_K = 256, 256, 4, 2, 64, 4, 2
PAGE_SIZE, PAGES, MAX_SEQS, MAX_SEQ_LEN = 16, 12, 3, 64
device = "cuda" if torch.cuda.is_available() else "cpu"


def random(*shape: int) -> Tensor:
    return torch.randn(shape) * shape[-1] ** -0.5


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, HIDDEN, dtype=torch.bfloat16)
        self.qkv = gp.Linear(
            gp.quantize(random((HEADS + 2 * KV_HEADS) * HEAD_DIM, HIDDEN), "nvfp4")
        )
        self.attention = gp.PagedAttention(HEADS, KV_HEADS, HEAD_DIM, page_size=PAGE_SIZE)
        self.out = gp.Linear(gp.quantize(random(HIDDEN, HEADS * HEAD_DIM), "nvfp4"))
        self.router = nn.Linear(HIDDEN, EXPERTS, dtype=torch.bfloat16)
        gate, up = gp.quantize([random(EXPERTS, 128, HIDDEN) for _ in range(2)], "nvfp4")
        self.moe = gp.MoE(gate, up, gp.quantize(random(EXPERTS, HIDDEN, 128), "nvfp4"), top_k=TOP_K)
        self.head = nn.Linear(HIDDEN, VOCAB, dtype=torch.bfloat16)

    def forward(self, ids: Tensor, caches: Tensor, slots: Tensor, *batch: Tensor | int) -> Tensor:
        x = self.embed(ids)
        qkv = self.qkv(F.rms_norm(x, [HIDDEN])).unflatten(1, (-1, HEAD_DIM))
        q, k, v = qkv.split([HEADS, KV_HEADS, KV_HEADS], 1)
        self.attention.write(k, v, *caches, slots)
        x = x + self.out(self.attention(q, *caches, *batch).flatten(1))
        normed = F.rms_norm(x, [HIDDEN])
        weights, experts = self.router(normed).float().softmax(-1).topk(TOP_K)
        return self.head(x + self.moe(normed, experts, weights))


@dataclass
class Request:
    tokens: list[int]
    length: int  # in the end, with the prompt; at most MAX_SEQ_LEN
    cached: int = 0
    pages: list[int] = field(default_factory=list)


def ints(values: list) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def step(model: Model, caches: Tensor, running: list[Request]) -> None:
    """Run every token that is not in the cache yet, and give each request one more."""
    new = [(r, i) for r in running for i in range(r.cached, len(r.tokens))]
    counts = [len(r.tokens) - r.cached for r in running]
    starts = ints([0, *accumulate(counts)])
    logits = model(
        ints([r.tokens[i] for r, i in new]),
        caches,
        ints([r.pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for r, i in new]),
        ints([r.pages + [0] * (MAX_SEQ_LEN // PAGE_SIZE - len(r.pages)) for r in running]),
        ints([len(r.tokens) for r in running]),
        starts,
        max(counts),
    )
    for request, token in zip(running, logits[starts[1:] - 1].argmax(-1).tolist(), strict=True):
        request.cached = len(request.tokens)
        request.tokens.append(token)


@torch.inference_mode()
def serve(model: Model, requests: list[Request]) -> None:
    shape = 2, PAGES, PAGE_SIZE, KV_HEADS, HEAD_DIM
    caches = torch.zeros(shape, dtype=torch.bfloat16, device=device)
    waiting, running, free = deque(requests), [], list(range(PAGES))
    while waiting or running:
        # A request takes all of its pages at once, and there are enough for MAX_SEQS requests.
        while waiting and len(running) < MAX_SEQS:
            running.append(request := waiting.popleft())
            request.pages = [free.pop() for _ in range(0, request.length, PAGE_SIZE)]
        step(model, caches, running)
        free += [page for r in running if len(r.tokens) >= r.length for page in r.pages]
        running = [r for r in running if len(r.tokens) < r.length]


torch.manual_seed(0)
model = Model().to(device)
gp.warm_up(model, max_tokens=MAX_SEQS * MAX_SEQ_LEN, max_seqs=MAX_SEQS, max_seq_len=MAX_SEQ_LEN)

sizes = (5, 12), (30, 4), (1, 20), (47, 9), (16, 6), (12, 10)
requests = [Request(torch.randint(VOCAB, (prompt,)).tolist(), prompt + n) for prompt, n in sizes]
with gp.freeze():
    serve(model, requests)
for request, (prompt, _) in zip(requests, sizes, strict=True):
    print(f"{prompt} tokens -> {request.tokens[prompt:]}")
