"""Continuous batching on the bare layers: each step is a ragged mix of prefill and decode.

The model is one block of random weights, with no position encoding. It needs no transformers.
See docs/engine.md.
"""

import math
from collections import deque
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import glowplug as gp

# The model.
VOCAB_SIZE = 256
HIDDEN_SIZE = 256
NUM_HEADS = 4
NUM_KV_HEADS = 2
HEAD_DIM = 64
NUM_EXPERTS = 4
EXPERT_SIZE = 128
TOP_K = 2

# The engine. There are enough pages for MAX_SEQS requests of the greatest length.
MAX_SEQS = 3
MAX_SEQ_LEN = 64
PAGE_SIZE = 16
PAGES_PER_SEQ = MAX_SEQ_LEN // PAGE_SIZE
NUM_PAGES = MAX_SEQS * PAGES_PER_SEQ

device = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Batch:
    """Where the sequences of one step lie in the KV cache."""

    slots: Tensor  # [num_tokens]: where each new token goes
    page_table: Tensor  # [num_seqs, PAGES_PER_SEQ]: each sequence's pages
    seq_lens: Tensor  # [num_seqs]: each sequence's length, with its new tokens
    cu_seqlens_q: Tensor  # [num_seqs + 1]: where each sequence's new tokens start
    max_query_len: int  # the most new tokens of any sequence


def random_weight(*shape: int) -> Tensor:
    return torch.randn(shape) * shape[-1] ** -0.5


def random_linear(inputs: int, outputs: int) -> gp.Linear:
    return gp.Linear(gp.quantize(random_weight(outputs, inputs), "nvfp4"))


def random_moe() -> gp.MoE:
    gate = random_weight(NUM_EXPERTS, EXPERT_SIZE, HIDDEN_SIZE)
    up = random_weight(NUM_EXPERTS, EXPERT_SIZE, HIDDEN_SIZE)
    down = random_weight(NUM_EXPERTS, HIDDEN_SIZE, EXPERT_SIZE)
    # Quantized together, gate and up share their global scale, which b12x needs.
    packed_gate, packed_up = gp.quantize([gate, up], "nvfp4")
    return gp.MoE(packed_gate, packed_up, gp.quantize(down, "nvfp4"), top_k=TOP_K)


class CachedAttention(nn.Module):
    """Paged attention with its KV cache."""

    def __init__(self) -> None:
        super().__init__()
        self.paged = gp.PagedAttention(NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, page_size=PAGE_SIZE)
        shape = (NUM_PAGES, PAGE_SIZE, NUM_KV_HEADS, HEAD_DIM)
        self.register_buffer("k_cache", torch.zeros(shape, dtype=torch.bfloat16), persistent=False)
        self.register_buffer("v_cache", torch.zeros(shape, dtype=torch.bfloat16), persistent=False)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        self.paged.write(k, v, self.k_cache, self.v_cache, batch.slots)
        return self.paged(
            q,
            self.k_cache,
            self.v_cache,
            batch.page_table,
            batch.seq_lens,
            batch.cu_seqlens_q,
            max_query_len=batch.max_query_len,
        )


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB_SIZE, HIDDEN_SIZE, dtype=torch.bfloat16)
        self.qkv_proj = random_linear(HIDDEN_SIZE, (NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_DIM)
        self.attention = CachedAttention()
        self.o_proj = random_linear(NUM_HEADS * HEAD_DIM, HIDDEN_SIZE)
        self.router = nn.Linear(HIDDEN_SIZE, NUM_EXPERTS, dtype=torch.bfloat16)
        self.moe = random_moe()
        self.head = nn.Linear(HIDDEN_SIZE, VOCAB_SIZE, dtype=torch.bfloat16)

    def forward(self, token_ids: Tensor, batch: Batch) -> Tensor:
        """Return logits for `token_ids`: the new tokens of all sequences, one after another."""
        x = self.embed(token_ids)

        heads = self.qkv_proj(F.rms_norm(x, [HIDDEN_SIZE])).unflatten(1, (-1, HEAD_DIM))
        q, k, v = heads.split([NUM_HEADS, NUM_KV_HEADS, NUM_KV_HEADS], dim=1)
        x = x + self.o_proj(self.attention(q, k, v, batch).flatten(1))

        normed = F.rms_norm(x, [HIDDEN_SIZE])
        expert_weights, expert_ids = self.router(normed).float().softmax(-1).topk(TOP_K)
        x = x + self.moe(normed, expert_ids, expert_weights)
        return self.head(x)


@dataclass
class Request:
    tokens: list[int]  # the prompt, and then what has been generated
    final_length: int  # with the prompt; at most MAX_SEQ_LEN
    num_cached: int = 0  # how many of the tokens are in the KV cache
    pages: list[int] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return len(self.tokens) >= self.final_length

    def slot(self, position: int) -> int:
        page_index, offset = divmod(position, PAGE_SIZE)
        return self.pages[page_index] * PAGE_SIZE + offset


def int32(values: list) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def prepare(running: list[Request]) -> tuple[Tensor, Batch]:
    """Gather the tokens that are not in the KV cache yet: a whole prompt, or the latest token."""
    token_ids, slots, page_table, starts = [], [], [], [0]
    for request in running:
        for position in range(request.num_cached, len(request.tokens)):
            token_ids.append(request.tokens[position])
            slots.append(request.slot(position))
        starts.append(len(token_ids))
        padding = [0] * (PAGES_PER_SEQ - len(request.pages))
        page_table.append(request.pages + padding)

    batch = Batch(
        slots=int32(slots),
        page_table=int32(page_table),
        seq_lens=int32([len(request.tokens) for request in running]),
        cu_seqlens_q=int32(starts),
        max_query_len=max(len(request.tokens) - request.num_cached for request in running),
    )
    return int32(token_ids), batch


def step(model: Model, running: list[Request]) -> None:
    """Give each running request one more token, greedily."""
    token_ids, batch = prepare(running)
    logits = model(token_ids, batch)
    last_rows = batch.cu_seqlens_q[1:] - 1
    next_tokens = logits[last_rows].argmax(-1).tolist()
    for request, token in zip(running, next_tokens, strict=True):
        request.num_cached = len(request.tokens)
        request.tokens.append(token)


@torch.inference_mode()
def serve(model: Model, requests: list[Request]) -> None:
    """Run all requests to their end. A waiting one starts as soon as another finishes."""
    waiting = deque(requests)
    running: list[Request] = []
    free_pages = list(range(NUM_PAGES))
    while waiting or running:
        while waiting and len(running) < MAX_SEQS:
            request = waiting.popleft()
            # A request takes all of its pages at once, so it never runs out later.
            num_pages = math.ceil(request.final_length / PAGE_SIZE)
            request.pages = [free_pages.pop() for _ in range(num_pages)]
            running.append(request)

        step(model, running)

        for request in running:
            if request.is_finished:
                free_pages += request.pages
        running = [request for request in running if not request.is_finished]


torch.manual_seed(0)
model = Model().to(device)
gp.warm_up(model, max_tokens=MAX_SEQS * MAX_SEQ_LEN, max_seqs=MAX_SEQS, max_seq_len=MAX_SEQ_LEN)

# For each request, the length of its prompt and the number of tokens to generate.
sizes = [(5, 12), (30, 4), (1, 20), (47, 9), (16, 6), (12, 10)]
requests = []
for prompt_length, new_tokens in sizes:
    prompt = torch.randint(VOCAB_SIZE, (prompt_length,)).tolist()
    requests.append(Request(tokens=prompt, final_length=prompt_length + new_tokens))

with gp.freeze():
    serve(model, requests)

for request, (prompt_length, _) in zip(requests, sizes, strict=True):
    print(f"{prompt_length} tokens -> {request.tokens[prompt_length:]}")
