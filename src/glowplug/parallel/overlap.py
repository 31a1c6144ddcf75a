"""Collectives in chunks, one for each rank, so that work on one chunk hides another's transfer.

In step `s` of `ranks - 1`, a rank sends one chunk to the rank `s` after it, and receives one from
the rank `s` before it. That is as many bytes as a plain all-gather or reduce-scatter moves. The
rank's own chunk needs no transfer, and so is consumed first and produced last.

With symmetric memory, the callbacks alternate between two CUDA streams. So they must not share
scratch space, and must not free a tensor that they did not allocate.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from glowplug._util.integers import round_up
from glowplug.parallel import symmetric_memory
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.messages import pack, unpack
from glowplug.parallel.tokens import TokenSplit

# A product reads a message in place, and cuBLASLt by default assumes this alignment of a matrix.
_MESSAGE_ALIGNMENT = 256


def all_gather_and_consume(
    exchange: Exchange, own: Sequence[Tensor], consume: Callable[[int, list[Tensor]], None]
) -> None:
    """Call `consume(rank, tensors)` with each rank's `own`, while later ones are on their way."""
    message = pack(own)
    size = len(message)
    gathered = message.new_empty((exchange.size, round_up(size, _MESSAGE_ALIGNMENT)))

    def consume_message(rank: int, received: Tensor) -> None:
        consume(rank, list(own) if rank == exchange.rank else unpack(received, like=own))

    if symmetric_memory.is_usable(exchange, message.device):
        if size < gathered.shape[1]:
            message = torch.nn.functional.pad(message, (0, gathered.shape[1] - size))
        symmetric_memory.all_gather_and_consume(exchange, message, gathered, consume_message)
        return
    transfers = {}
    for step in range(1, exchange.size):
        source = (exchange.rank - step) % exchange.size
        transfers[source] = _start_step(exchange, step, message, gathered[source, :size])
    consume_message(exchange.rank, message)
    for source, work in transfers.items():
        exchange.ranks.wait(work)
        consume_message(source, gathered[source])


def produce_and_reduce_scatter(
    split: TokenSplit,
    produce: Callable[[int, Tensor], None],
    width: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """Return this rank's chunk of a sum over ranks, as one part for each: `[ranks, chunk, width]`.

    The caller adds the parts up in order, as `exchange.sum_of_parts` does.

    produce: `produce(rank, out)` writes this rank's term for the tokens of `rank`, with their
        padding, to the contiguous `out: [chunk, width]`.
    """
    exchange = split.exchange
    parts = torch.empty((exchange.size, split.chunk, width), dtype=dtype, device=device)
    if symmetric_memory.is_usable(exchange, parts.device):
        symmetric_memory.produce_and_scatter(exchange, produce, parts)
        return parts
    outgoing = parts.new_empty((exchange.size - 1, split.chunk, width))
    transfers = []
    for step, term in enumerate(outgoing, start=1):
        produce((exchange.rank + step) % exchange.size, term)
        source = (exchange.rank - step) % exchange.size
        transfers.append(_start_step(exchange, step, term, parts[source]))
    produce(exchange.rank, parts[exchange.rank])
    for work in transfers:
        exchange.ranks.wait(work)
    return parts


def _start_step(exchange: Exchange, step: int, sent: Tensor, received: Tensor) -> Any:
    """Begin to send to the rank `step` after this one, and to receive from the one before."""
    if sent.is_meta:
        return None
    sent_rows, received_rows = [0] * exchange.size, [0] * exchange.size
    sent_rows[(exchange.rank + step) % exchange.size] = sent.shape[0]
    received_rows[(exchange.rank - step) % exchange.size] = received.shape[0]
    return exchange.ranks.start(dist.all_to_all_single, received, sent, received_rows, sent_rows)
