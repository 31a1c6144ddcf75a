"""A small model with one layer of each kind, and inputs for it."""

import torch

import glowplug as gp
from tests.support import BF16, Batch, experts, routing, weight

# The default of `PagedAttention`.
PAGE_SIZE = 64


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
    slots = []
    for seq, (new, length) in enumerate(sequences):
        for position in range(length - new, length):
            page, offset = divmod(position, PAGE_SIZE)
            slots.append(int(batch.page_table[seq, page]) * PAGE_SIZE + offset)
    x = torch.randn(len(slots), 512).to(BF16)
    _, *caches_and_metadata = batch.on("cpu")
    tensors = [x, *caches_and_metadata, torch.tensor(slots), *routing(len(slots), 4, 2)]
    max_query_len = max(new for new, _ in sequences)
    return [*(tensor.to(device) for tensor in tensors), max_query_len]
