"""A split block in one process, for runtimes that ranks cannot use, such as the simulator.

It plays one of two ranks with equal weights and equal tokens, so it receives what it sends.
"""

from unittest.mock import patch

import torch

from glowplug.parallel.exchange import Exchange
from glowplug.parallel.thresholds import Thresholds
from tests.decoder.support import random_sequences, run_in_steps

WAYS = {
    "all_reduce_norm": Thresholds(sequence_parallel=None),
    "sequence_parallel": Thresholds(sequence_parallel=1, async_tp=None),
    "async_tp": Thresholds(sequence_parallel=1, async_tp=1),
}


def as_twin(block):
    """Make `block` one rank's share of a block that is twice as wide."""
    exchange = Exchange(None, "twins", in_rank_order=False)
    exchange.size = 2
    exchange.ranks.start = _exchange_with_twin
    block.output.sum_over = block.layers()[-1].sum_over = exchange
    return block


def _exchange_with_twin(collective, received, sent=None, *_):
    if "all_reduce" in collective.__name__:
        received *= 2
    elif "reduce_scatter" in collective.__name__:
        received.copy_(2 * sent[: len(received)])
    else:
        received.view(-1, *sent.shape).copy_(sent)


def check_every_way_on_twins(design, block, chunk):
    """Compare each way to communicate with the all-reduce, for two sequences of `chunk` tokens."""
    sequences, results = 2 * random_sequences(design, [(chunk,)]), {}
    for kind, thresholds in WAYS.items():
        with (
            patch("glowplug.parallel.thresholds._agreed", {None: thresholds}),
            patch("glowplug.parallel.symmetric_memory.is_usable", return_value=False),
        ):
            assert block.collective_kinds(2 * chunk)[-1] == kind
            rows = run_in_steps(design, [block], None, sequences, [(chunk, chunk)])
        results[kind] = torch.cat(rows).float()
    expected = results.pop("all_reduce_norm")
    for kind, result in results.items():
        assert (result - expected).norm() < 0.02 * expected.norm(), kind
