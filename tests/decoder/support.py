"""Random decoder blocks, and an oracle for them in float32 that has no pages and no parts."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn

import glowplug as gp
from glowplug.decoder import Batch, BlockFeatures, DecoderBlock, Residual, Rotation
from tests.support import BF16, experts, weight


@dataclass(frozen=True)
class Design:
    """What a test block is made of."""

    features: BlockFeatures = BlockFeatures()  # noqa: RUF009  (it is frozen)
    format: str = "nvfp4"
    dtype: torch.dtype = BF16
    hidden: int = 256
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    page_size: int = 16
    width: int = 256
    experts: int = 0
    joined: bool = False
    bias: bool = False
    calibrated: bool = False
    activations: str = "a16"
    batch_invariant: bool = False
    rope_base: float = 500.0


DESIGNS = {
    "llama": Design(),
    "qwen3-moe": Design(BlockFeatures(qk_norm=True), format="fp8_block", experts=4, width=128),
    "gemma3": Design(
        BlockFeatures(norm="rms_plus_one", post_norms=True, qk_norm=True, act_fn="gelu_tanh"),
        format="fp8_channel",
        dtype=torch.float16,
    ),
    "phi3": Design(BlockFeatures(rotary_dim=48), format="mxfp8", joined=True),
    "granite": Design(
        BlockFeatures(residual_scale=0.22, rope="interleaved"), format="bf16", bias=True, width=200
    ),
    "softmax-over-all": Design(
        BlockFeatures(norm="rms_float32", rope="none", renormalize=False),
        format="mxfp4",
        experts=4,
        width=128,
        bias=True,
    ),
}


def random_norm(size, design):
    norm = nn.RMSNorm(size, dtype=design.dtype)
    mean = 0.0 if design.features.norm == "rms_plus_one" else 1.0
    nn.init.normal_(norm.weight, mean, 0.25)
    return norm.requires_grad_(False)


def modules_of(design, backend="auto", device="cpu"):
    """Return the keywords of a `DecoderBlock`."""
    options = {"dtype": design.dtype, "backend": backend, "activations": design.activations}
    options["batch_invariant"] = design.batch_invariant
    weight_options = {"dtype": design.dtype, "calibrated": design.calibrated}

    def linear(n, k):
        bias = torch.randn(n).to(device) / 4 if design.bias else None
        return gp.Linear(weight(design.format, n, k, **weight_options).to(device), bias, **options)

    def linears(*rows):
        rows = [sum(rows)] if design.joined else rows
        return [linear(n, design.hidden) for n in rows]

    q_size, kv_size = design.heads * design.head_dim, design.kv_heads * design.head_dim
    modules = {
        "qkv": linears(q_size, kv_size, kv_size),
        "attention": gp.PagedAttention(
            design.heads,
            design.kv_heads,
            design.head_dim,
            page_size=design.page_size,
            dtype=design.dtype,
            backend=backend,
            batch_invariant=design.batch_invariant,
            device=device,
        ),
        "output": linear(design.hidden, q_size),
    }
    if design.experts:
        sizes = design.experts, design.hidden, design.width
        weights = [each.to(device) for each in experts(design.format, *sizes, **weight_options)]
        modules["moe"] = gp.MoE(*weights, top_k=2, **options)
        modules["router"] = _decisive_router(design).to(device)
    else:
        modules["gate_up"] = linears(design.width, design.width)
        modules["down"] = linear(design.hidden, design.width)

    norms = {"attention_norm": design.hidden, "mlp_norm": design.hidden}
    if design.features.qk_norm:
        norms |= {"q_norm": design.head_dim, "k_norm": design.head_dim}
    if design.features.post_norms:
        norms |= {"attention_post_norm": design.hidden, "mlp_post_norm": design.hidden}
    return modules | {name: random_norm(size, design).to(device) for name, size in norms.items()}


def _decisive_router(design):
    """Rounding must not change a token's experts, so the biases keep the chosen two far ahead."""
    router = nn.Linear(design.hidden, design.experts, dtype=design.dtype).requires_grad_(False)
    router.weight.normal_(0, 0.3 * design.hidden**-0.5)
    router.bias.zero_()
    router.bias[torch.randperm(design.experts)[:2]] = 2.5
    return router


def make_block(design, backend="auto", device="cpu"):
    return DecoderBlock(design.features, **modules_of(design, backend, device))


def quantized(design):
    """The same design, with activations that are always quantized."""
    calibrated = design.format == "nvfp4"
    return replace(design, activations="quantized", calibrated=calibrated)


def angles_at(positions, design):
    pairs = design.features.rotated_dim(design.head_dim) // 2
    return positions[:, None] * design.rope_base ** -(torch.arange(pairs) / max(pairs, 1))


class Stack:
    """Runs blocks and a final norm on sequences that grow step by step, as an engine would."""

    def __init__(self, design, blocks, norm, num_seqs, max_len):
        self.design, self.blocks, self.norm = design, blocks, norm
        self.device = blocks[0].attention.device
        width = math.ceil(max_len / design.page_size)
        self.table = torch.randperm(num_seqs * width).int().view(num_seqs, width)
        self.lengths = [0] * num_seqs
        page_shape = design.page_size, design.kv_heads, design.head_dim
        shape = len(blocks), 2, num_seqs * width, *page_shape
        self.caches = torch.full(shape, torch.nan, dtype=design.dtype, device=self.device)

    def describe(self, counts):
        """Append `counts` tokens to the sequences. Return the step's batch and its rotation."""
        page_size = self.design.page_size
        positions, slots = [], []
        for seq, count in enumerate(counts):
            for position in range(self.lengths[seq], self.lengths[seq] + count):
                page = int(self.table[seq, position // page_size])
                positions.append(position)
                slots.append(page * page_size + position % page_size)
            self.lengths[seq] += count
        starts = torch.tensor([0, *counts]).cumsum(0)
        tensors = torch.tensor(slots), self.table, torch.tensor(self.lengths), starts
        batch = Batch(*(each.int().to(self.device) for each in tensors), max(counts))
        if self.design.features.rope == "none":
            return batch, None
        angles = angles_at(torch.tensor(positions), self.design)
        cos, sin = (t.to(self.device, self.design.dtype) for t in (angles.cos(), angles.sin()))
        return batch, Rotation(cos, sin)

    def run(self, x, batch, rotation):
        residual = Residual(x)
        for block, (k_cache, v_cache) in zip(self.blocks, self.caches, strict=True):
            residual = block(residual, k_cache, v_cache, batch, rotation)
        return self.blocks[-1].finish(residual, self.norm)

    def step(self, new_rows):
        """Take each sequence's new rows, and return each one's results."""
        counts = [len(rows) for rows in new_rows]
        x = torch.cat(new_rows).to(self.device)
        return self.run(x, *self.describe(counts)).cpu().split(counts)


def run_in_steps(design, blocks, norm, sequences, steps):
    """Feed `sequences` in `steps`, each a count of new tokens per sequence. Return all results."""
    stack = Stack(design, blocks, norm, len(sequences), max(map(len, sequences)))
    results = []
    for counts in steps:
        starts = list(stack.lengths)
        pieces = zip(sequences, starts, counts, strict=True)
        results.append(stack.step([rows[start : start + count] for rows, start, count in pieces]))
    return [torch.cat(pieces) for pieces in zip(*results, strict=True)]


def random_sequences(design, steps):
    lengths = [sum(counts) for counts in zip(*steps, strict=True)]
    return [torch.randn(length, design.hidden).to(design.dtype) for length in lengths]


def oracle(design, blocks, norm, x):
    """Return the result for one whole sequence `x: [length, hidden]`, with 16-bit activations."""
    x = x.float()
    scale = design.features.residual_scale
    for block in blocks:
        attended = _attention(design, block, _normalize(design, block.attention_norm, x))
        x = x + scale * _normalize(design, block.attention_post_norm, attended)
        normalized = _normalize(design, block.mlp_norm, x)
        transformed = (_mlp if block.moe is None else _experts)(design, block, normalized)
        x = x + scale * _normalize(design, block.mlp_post_norm, transformed)
    return _normalize(design, norm, x)


def _normalize(design, norm, x):
    if norm is None:
        return x
    gain = norm.weight.float().cpu() + (1 if design.features.norm == "rms_plus_one" else 0)
    return x / (x.square().mean(-1, keepdim=True) + design.features.norm_eps).sqrt() * gain


def _product(layers, x):
    results = []
    for layer in layers:
        result = x @ layer.unpack()["weight"].dequantize().float().cpu().T
        results.append(result + layer.bias.float().cpu() if "bias" in layer.extras() else result)
    return torch.cat(results, 1)


def _rotate(design, heads):
    """Multiply each pair, as a complex number, by its angle."""
    angles = angles_at(torch.arange(len(heads)), design)[:, None]
    pairs = torch.arange(angles.shape[-1])
    real, imaginary = 2 * pairs, 2 * pairs + 1
    if design.features.rope == "half":
        real, imaginary = pairs, pairs + len(pairs)
    turned = torch.complex(heads[..., real], heads[..., imaginary]) * torch.exp(1j * angles)
    heads = heads.clone()
    heads[..., real], heads[..., imaginary] = turned.real, turned.imag
    return heads


def _attention(design, block, x):
    heads = _product(block.qkv, x).unflatten(1, (-1, design.head_dim))
    q, k, v = heads.split([design.heads, design.kv_heads, design.kv_heads], 1)
    q = _rotate(design, _normalize(design, block.q_norm, q))
    k = _rotate(design, _normalize(design, block.k_norm, k))
    q, k, v = (each.transpose(0, 1) for each in (q, k, v))
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return _product([block.output], attended.transpose(0, 1).flatten(1))


def _mlp(design, block, x):
    gate, up = _product(block.gate_up, x).chunk(2, 1)
    factors = {
        "silu": gate.sigmoid(),
        "gelu": (1 + torch.erf(gate / math.sqrt(2))) / 2,
        "gelu_tanh": (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2,
    }
    return _product([block.down], gate * factors[design.features.act_fn] * up)


def _experts(design, block, x):
    gate, up, down = (each.dequantize().float().cpu() for each in block.moe.unpack().values())
    logits = x @ block.router.weight.float().cpu().T + block.router.bias.float().cpu()
    result = torch.zeros_like(x)
    for token, probabilities in enumerate(logits.softmax(1)):
        chosen = probabilities.argsort(descending=True)[: block.moe.spec.top_k]
        total = probabilities[chosen].sum() if design.features.renormalize else 1
        for expert in chosen:
            hidden = F.silu(gate[expert] @ x[token]) * (up[expert] @ x[token])
            result[token] += probabilities[expert] / total * (down[expert] @ hidden)
    return result
