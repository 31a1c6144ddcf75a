"""Paged attention behind transformers' `AttentionInterface`."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface

from glowplug.hf.pages import Sequences
from glowplug.layers import PagedAttention

NAME = "glowplug"


@dataclass(frozen=True)
class Step:
    """What all layers need for one forward pass.

    tokens: where the tokens lie among the padding, if there is any.
    """

    slots: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor
    page_table: Tensor
    max_query_len: int
    tokens: Tensor | None = None

    @classmethod
    def of(
        cls,
        data: Tensor,
        count: int,
        rows: int,
        longest: int,
        tokens: Tensor | None = None,
    ) -> "Step":
        """View what `describe` returns, for `count` tokens in `rows` sequences."""
        ends = list(accumulate((count, rows, rows + 1)))
        slots, lengths, starts, table = data.tensor_split(ends)
        return cls(slots, lengths, starts, table.view(rows, -1), longest, tokens)


def describe(
    sequences: Sequences,
    slots: NDArray[np.int64],
    counts: NDArray[np.int64],
    spare: int = 0,
    width: int = 1,
) -> Tensor:
    """Return a step's metadata as one host tensor, with `spare` empty rows of a token each."""
    tables = sequences.tables
    table = np.zeros((len(tables) + spare, max([width, *map(len, tables)])), np.int32)
    for row, pages in zip(table, tables, strict=False):
        row[: len(pages)] = pages
    parts = slots, [-1] * spare, sequences.lengths, [0] * spare
    starts = np.cumsum([0, *counts, *[1] * spare])
    data = np.concatenate([*parts, starts, table.ravel()], dtype=np.int32, casting="unsafe")
    return torch.from_numpy(data)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    glowplug_step: Step | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """query, key, value: `[batch, heads, positions, D]`, for the new positions only."""
    layer, step = getattr(module, "paged", None), glowplug_step
    if not isinstance(layer, PagedAttention) or step is None:
        raise ValueError("this attention runs only within a decoder that glowplug.hf has prepared")
    _check_options(layer, options)
    batch, _, positions, _ = query.shape
    q, k, v = (t.transpose(1, 2).flatten(0, 1).to(layer.dtype) for t in (query, key, value))
    if step.tokens is not None:
        q, k, v = q[step.tokens], k[step.tokens], v[step.tokens]
    pages: Any = layer.pages
    caches = pages.k, pages.v
    layer.write(k, v, *caches, step.slots)
    out = layer(q, *caches, step.page_table, step.seq_lens, step.cu_seqlens_q, step.max_query_len)
    if step.tokens is not None:
        out = out.new_zeros(batch * positions, *out.shape[1:]).index_copy_(0, step.tokens, out)
    return out.unflatten(0, (batch, positions)), None


def _check_options(layer: PagedAttention, options: dict[str, Any]) -> None:
    """The layer was made from the config, and the module must not ask for anything else."""
    spec = layer.spec
    wanted = {"scaling": spec.softmax_scale, "sliding_window": spec.window, "softcap": spec.softcap}
    for name, own in (*wanted.items(), ("dropout", 0)):
        if (given := options.get(name)) and abs(given - (own or 0)) > 1e-6 * given:
            raise ValueError(f"attention is called with {name}={given}, but was made for {own}")


AttentionInterface.register(NAME, attend)
