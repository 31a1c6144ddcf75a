"""A small model with one layer of each kind, and inputs for it."""

import torch

import glowplug as gp
from tests.support import BF16, Batch, experts, routing, weight


class Block(torch.nn.Module):
    def __init__(self, form="fp8_block", device="cpu", **options):
        super().__init__()
        calibrated = form == "nvfp4"
        w, bias = weight(form, 512, 512, calibrated=calibrated), torch.randn(512)
        weights = experts(form, 4, 512, 128, calibrated=calibrated)
        self.linear = gp.Linear(w.to(device), bias.to(device), **options)
        self.attention = gp.PagedAttention(4, 1, 128, device=device, **options)
        self.moe = gp.MoE(*(w.to(device) for w in weights), top_k=2, **options)

    def forward(self, x, k_cache, v_cache, table, lengths, starts, slots, ids, scores, longest):
        q = self.linear(x).view(-1, 4, 128)
        self.attention.write(q[:, :1], q[:, 1:2], k_cache, v_cache, slots)
        y = self.attention(q, k_cache, v_cache, table, lengths, starts, max_query_len=longest)
        return self.moe(y.flatten(1), ids, scores)


def block_inputs(sequences, device="cpu"):
    """Arguments of `Block` for (new tokens, length) pairs."""
    batch = Batch.make(gp.AttentionSpec(4, 1, 128), sequences)
    slots = [
        int(batch.page_table[seq, position // 64]) * 64 + position % 64
        for seq, (new, length) in enumerate(sequences)
        for position in range(length - new, length)
    ]
    x = torch.randn(len(slots), 512).to(BF16)
    tensors = x, *batch.on("cpu")[1:], torch.tensor(slots), *routing(len(slots), 4, 2)
    return [*(tensor.to(device) for tensor in tensors), max(new for new, _ in sequences)]
