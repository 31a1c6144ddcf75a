"""A check of the overlapped collectives that holds on any device, with any transport."""

import torch

from glowplug.parallel.exchange import sum_of_parts
from glowplug.parallel.overlap import all_gather_and_consume, produce_and_reduce_scatter
from glowplug.parallel.tokens import TokenSplit

WIDTH = 8


def term_of(rank, tokens):
    return torch.randn(tokens, WIDTH, generator=torch.Generator().manual_seed(rank))


def check_pipelines(exchange, device, token_counts=(1, 6, 7)):
    for tokens in token_counts:
        _check_sum_of_gathered_terms(TokenSplit(exchange, tokens), device)


def _check_sum_of_gathered_terms(split, device):
    """Each rank adds its own term to the rows that it gathers, and those are then summed."""
    exchange, tokens = split.exchange, split.tokens
    x, term = term_of(9, tokens), term_of(exchange.rank, tokens).to(device)
    results = {}

    def consume(rank, tensors):
        rows, factor = tensors
        results[rank] = rows * factor + split.chunk_of(term, rank)

    own = [split.own(x).to(device), torch.full((1,), 2.0, device=device)]
    all_gather_and_consume(exchange, own, consume)
    parts = produce_and_reduce_scatter(
        split, lambda rank, out: out.copy_(results[rank]), WIDTH, x.dtype, device
    )
    expected = sum(2 * x + term_of(rank, tokens) for rank in range(exchange.size))
    assert torch.equal(split.all_gather(sum_of_parts(parts)).cpu(), expected)
