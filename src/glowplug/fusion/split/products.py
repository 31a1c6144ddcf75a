"""Compute a rank's term of a sum inside the op, whole or in chunks of tokens.

A product is the call of `linear`, `fused_linear` or `attention_linear` that the op has taken over.
Its tensors are those of that call, in one list.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from glowplug._util.checks import check_count
from glowplug.fusion.attention_quant_op import run_attention_linear
from glowplug.fusion.op import PER_COLUMN_INPUTS, as_rows, parse_fused_key, run_fused_linear
from glowplug.layers.calls import has_no_keys, run_gemm_into, run_plan
from glowplug.layers.custom_ops import parse_key, resolve_key
from glowplug.parallel.tokens import TokenSplit

# `produce(rank, out)` writes the term for that rank's tokens.
Produce = Callable[[int, Tensor], None]
# q, both caches, the page table, the lengths of the sequences and where their queries start.
_ATTENTION_INPUTS = 6


class Product:
    """The base class stands for `glowplug::linear`.

    Attributes:
        layer_key: That of the `Linear`.
    """

    def __init__(self, layer_key: str) -> None:
        self.layer_key = layer_key
        self._spec, _, _ = parse_key(layer_key)

    def shape(self, tensors: Sequence[Tensor]) -> tuple[Any, int]:
        """Return `(tokens, n)`."""
        return tensors[0].shape[0], self._spec.n

    def whole(self, tensors: list[Tensor], max_query_len: int) -> Tensor:
        x, *buffers = tensors
        return run_plan(*resolve_key(self.layer_key, x.device, buffers), x)

    def in_chunks(self, tensors: list[Tensor], max_query_len: int, split: TokenSplit) -> Produce:
        x, *buffers = tensors
        plan, weights = resolve_key(self.layer_key, x.device, buffers)
        return lambda rank, out: run_gemm_into(out, plan, weights, split.chunk_of(x, rank))


class FusedProduct(Product):
    """`glowplug::fused_linear` with one layer. Its gate or norm runs in chunks too."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._call = parse_fused_key(key)
        super().__init__(*self._call.layer_keys)

    def shape(self, tensors: Sequence[Tensor]) -> tuple[Any, int]:
        return math.prod(tensors[0].shape[:-1]), self._spec.n

    def whole(self, tensors: list[Tensor], max_query_len: int) -> Tensor:
        count = len(self._call.input_names)
        (term,) = run_fused_linear(tensors[:count], tensors[count:], self._key)
        return term

    def in_chunks(self, tensors: list[Tensor], max_query_len: int, split: TokenSplit) -> Produce:
        count = len(self._call.input_names)
        inputs = as_rows(self._call, tensors[:count])

        def produce(rank: int, out: Tensor) -> None:
            chunks = [
                tensor if name in PER_COLUMN_INPUTS else split.chunk_of(tensor, rank)
                for name, tensor in inputs.items()
            ]
            out.copy_(self.whole([*chunks, *tensors[count:]], max_query_len))

        return produce


class AttentionProduct(Product):
    """`glowplug::attention_linear`. Attention always takes all tokens at once."""

    def __init__(self, attention_key: str, layer_key: str) -> None:
        super().__init__(layer_key)
        self._attention_key = attention_key
        _, _, buffer_names = parse_key(attention_key)
        self._first_weight = _ATTENTION_INPUTS + len(buffer_names)

    def whole(self, tensors: list[Tensor], max_query_len: int) -> Tensor:
        inputs, buffers, weights = self._parts(tensors)
        others: Any = max_query_len, buffers, self._attention_key, weights, self.layer_key
        return run_attention_linear(*inputs, *others)

    def in_chunks(self, tensors: list[Tensor], max_query_len: int, split: TokenSplit) -> Produce:
        inputs, buffers, weights = self._parts(tensors)
        q, k_cache, _, page_table, *_ = inputs
        check_count("max_query_len", max_query_len)
        if has_no_keys(q, k_cache, page_table):
            attended = torch.zeros_like(q)
        else:
            attention = resolve_key(self._attention_key, q.device, buffers)
            attended = run_plan(*attention, *inputs, max_query_len)
        return super().in_chunks([attended.flatten(1), *weights], max_query_len, split)

    def _parts(self, tensors: list[Tensor]) -> tuple[Any, list[Tensor], list[Tensor]]:
        """Return attention's inputs, its buffers, and those of the `Linear`."""
        inputs = tensors[:_ATTENTION_INPUTS]
        buffers = tensors[_ATTENTION_INPUTS : self._first_weight]
        return inputs, buffers, tensors[self._first_weight :]


_CLASSES: dict[str, Callable[..., Product]] = {
    "linear": Product,
    "fused_linear": FusedProduct,
    "attention_linear": AttentionProduct,
}


@cache
def product_for(description: tuple[str, ...]) -> Product | None:
    """Return what `SumCall.product` stands for."""
    if not description:
        return None
    name, *keys = description
    return _CLASSES[name](*keys)
