"""Llama 4's MoE block on a `MoE`. It does not go through transformers' experts interface.

Importing this imports that family's code, so only a swap of its experts does.
"""

import torch
from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe


class RoutedLlama4Moe(Llama4TextMoe):
    """Gives each token only to its own experts. transformers gives it to all, most as zeros."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k, dim=1)
        # The routing weight scales an expert's input, so each of a token's experts gets a row.
        rows = (x[:, None] * weights[..., None]).flatten(0, 1)
        ids = ids.reshape(-1, 1)
        layer = self.experts.get_submodule("moe")
        routed = layer(rows, ids, torch.ones_like(ids, dtype=torch.float32))
        return self.shared_expert(x) + routed.unflatten(0, weights.shape).sum(1), logits
