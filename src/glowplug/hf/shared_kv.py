"""Read from the pages what Gemma 4's draft models attend to: the main model's keys and values."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from glowplug.hf.paged_modules import owns_cache
from glowplug.hf.sequences import Sequences
from glowplug.hf.step import Step
from glowplug.hf.structure import is_attention
from glowplug.hf.transfers import upload


@torch.compiler.disable
def add_cached_positions(states: Any, decoder: nn.Module, step: Step, sequences: Sequences) -> None:
    """Make a step's `shared_kv_states`, which cover only its new positions, cover the cache.

    They hold, by layer type, the keys and values of the last block that has its own, as
    `[batch, heads, positions, head_dim]`. Padding, and pages freed behind a window, read as zeros.
    """
    owners: dict[Any, Any] = {
        module.layer_type: module
        for module in filter(is_attention, decoder.modules())
        if owns_cache(module)
    }
    mask = sequences.mask
    device = step.seq_lens.device
    is_token = upload(mask, device)[:, :, None, None]
    token_numbers = upload(np.maximum(mask.cumsum(1) - 1, 0), device)

    for layer_type, module in owners.items():
        layer = module.paged
        pages, page_size = step.pages_of(layer), layer.spec.page_size
        page_numbers = step.page_table_of(layer).gather(1, token_numbers // page_size)
        tensors: list[Tensor] = []
        for cache, scale_name in (pages.k, "k_scale"), (pages.v, "v_scale"):
            rows = cache[page_numbers, token_numbers % page_size]
            if layer.spec.fp8_cache:
                rows = rows.float() * layer.get_buffer(scale_name)
            tensors.append(torch.where(is_token, rows.to(layer.dtype), 0).transpose(1, 2))
        states[layer_type] = tuple(tensors)
