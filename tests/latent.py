"""Batches for `LatentAttention`, and an oracle that shares no code with its back ends."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass
class LatentBatch:
    """A paged batch whose unused slots hold NaN, and whose unused table entries are garbage."""

    inputs: tuple[torch.Tensor, ...]
    expected: torch.Tensor

    @classmethod
    def make(cls, layer, sequences, padding=0, width=None):
        """`sequences` holds (new tokens, length) pairs. `padding` tokens belong to none."""
        spec, size = layer.spec, layer.spec.page_size
        k_scale = float(layer.k_scale) if spec.fp8_cache else 1.0
        needs = [math.ceil(length / size) for _, length in sequences]
        pages = torch.randperm(sum(needs) + 2).int()
        cache = torch.full((len(pages), size, spec.key_dim), torch.nan).to(spec.kv_dtype)
        table = torch.full((len(sequences), width or max(*needs, 1)), 2**30, dtype=torch.int32)
        starts = torch.tensor([0, *(new for new, _ in sequences)]).cumsum(0).int()
        q = torch.randn(int(starts[-1]) + padding, spec.num_heads, spec.key_dim).to(spec.dtype)
        expected = torch.zeros(len(q), spec.num_heads, spec.latent_dim)

        for seq, owned in enumerate(pages[:-2].split(needs)):
            new, length = sequences[seq]
            table[seq, : len(owned)] = owned
            entries = torch.randn(length, spec.key_dim).to(cache.dtype)
            positions = torch.arange(length)
            cache[owned[positions // size], positions % size] = entries
            keys = entries.double() * k_scale
            for token in range(max(0, new - length), new):
                seen = keys[None, : length - new + token + 1]
                row = int(starts[seq]) + token
                expected[row] = F.scaled_dot_product_attention(
                    q[row, None].double(), seen, seen[..., : spec.latent_dim], scale=spec.scale
                )
        lengths = torch.tensor([length for _, length in sequences], dtype=torch.int32)
        return cls((q, cache, table, lengths, starts), expected)

    def on(self, device):
        return [tensor.to(device) for tensor in self.inputs]
