"""Continuous batching on fused decoder blocks: each step is a ragged mix of prefill and decode.

The model has random weights: one block with a dense MLP, and one with experts. It needs no
transformers. See docs/engine.md.
"""

import math
from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

import glowplug as gp
from glowplug.decoder import Batch, BlockFeatures, DecoderBlock, Residual, Rotation

# The model.
VOCAB_SIZE = 256
HIDDEN_SIZE = 256
NUM_HEADS = 4
NUM_KV_HEADS = 2
HEAD_DIM = 64
MLP_SIZE = 512
NUM_EXPERTS = 4
EXPERT_SIZE = 128
TOP_K = 2
ROPE_BASE = 10_000
FEATURES = BlockFeatures(norm="rms", norm_eps=1e-6, rope="half", act_fn="silu")
DTYPE = torch.bfloat16

# The engine. There are enough pages for MAX_SEQS requests of the greatest length.
MAX_SEQS = 3
MAX_SEQ_LEN = 64
PAGE_SIZE = 16
PAGES_PER_SEQ = MAX_SEQ_LEN // PAGE_SIZE
NUM_PAGES = MAX_SEQS * PAGES_PER_SEQ

device = "cuda" if torch.cuda.is_available() else "cpu"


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


def random_block(*, has_experts: bool) -> DecoderBlock:
    q_size, kv_size = NUM_HEADS * HEAD_DIM, NUM_KV_HEADS * HEAD_DIM
    if has_experts:
        mlp = {"router": nn.Linear(HIDDEN_SIZE, NUM_EXPERTS, dtype=DTYPE), "moe": random_moe()}
    else:
        gate, up = random_linear(HIDDEN_SIZE, MLP_SIZE), random_linear(HIDDEN_SIZE, MLP_SIZE)
        mlp = {"gate_up": [gate, up], "down": random_linear(MLP_SIZE, HIDDEN_SIZE)}
    return DecoderBlock(
        FEATURES,
        attention_norm=nn.RMSNorm(HIDDEN_SIZE, dtype=DTYPE),
        qkv=[random_linear(HIDDEN_SIZE, size) for size in (q_size, kv_size, kv_size)],
        attention=gp.PagedAttention(NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, page_size=PAGE_SIZE),
        output=random_linear(q_size, HIDDEN_SIZE),
        mlp_norm=nn.RMSNorm(HIDDEN_SIZE, dtype=DTYPE),
        **mlp,
    )


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB_SIZE, HIDDEN_SIZE, dtype=DTYPE)
        self.blocks = nn.ModuleList([random_block(has_experts=each) for each in (False, True)])
        self.norm = nn.RMSNorm(HIDDEN_SIZE, dtype=DTYPE)
        self.head = nn.Linear(HIDDEN_SIZE, VOCAB_SIZE, dtype=DTYPE)

        # Each block has a K cache and a V cache.
        shape = (len(self.blocks), 2, NUM_PAGES, PAGE_SIZE, NUM_KV_HEADS, HEAD_DIM)
        self.register_buffer("caches", torch.zeros(shape, dtype=DTYPE), persistent=False)
        # RoPE's angle for each position and each pair of a head's values.
        frequencies = ROPE_BASE ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        angles = torch.outer(torch.arange(MAX_SEQ_LEN), frequencies)
        self.register_buffer("cos", angles.cos().to(DTYPE), persistent=False)
        self.register_buffer("sin", angles.sin().to(DTYPE), persistent=False)

    def forward(self, token_ids: Tensor, positions: Tensor, batch: Batch) -> Tensor:
        """Return logits for `token_ids`: the new tokens of all sequences, one after another."""
        rotation = Rotation(self.cos[positions], self.sin[positions])
        residual = Residual(self.embed(token_ids))
        for block, (k_cache, v_cache) in zip(self.blocks, self.caches, strict=True):
            residual = block(residual, k_cache, v_cache, batch, rotation)
        # A block leaves its last addition to the kernel after it, which here is the final norm.
        return self.head(self.blocks[-1].finish(residual, self.norm))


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


def prepare(running: list[Request]) -> tuple[Tensor, Tensor, Batch]:
    """Gather the tokens that are not in the KV cache yet: a whole prompt, or the latest token."""
    token_ids, positions, slots, page_table, starts = [], [], [], [], [0]
    for request in running:
        for position in range(request.num_cached, len(request.tokens)):
            token_ids.append(request.tokens[position])
            positions.append(position)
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
    return int32(token_ids), int32(positions), batch


def step(model: Model, running: list[Request]) -> None:
    """Give each running request one more token, greedily."""
    token_ids, positions, batch = prepare(running)
    logits = model(token_ids, positions, batch)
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
