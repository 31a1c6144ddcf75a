"""Default sizes for continuous batching, where the user's config leaves them open."""

from dataclasses import dataclass

import torch

from glowplug._util.integers import ceil_div, next_power_of_two
from glowplug._util.resources import spare_gpu_bytes
from glowplug.ops.limits import Limits

_DEFAULTS = Limits()
# transformers would take most of the host's memory.
_CPU_CACHE_BYTES = 2 * 2**30
# The scheduler admits no new request while less than about a fifth of the cache is free.
_CACHE_MARGIN = 1.25
_MIN_BATCH_TOKENS = 256


@dataclass(frozen=True)
class Workload:
    """What is known of the requests before they arrive.

    Attributes:
        context_len: The most tokens that the model takes in one sequence.
        num_requests: The most that run at once.
        max_seq_len: The longest request with its answer, if that is known.
    """

    context_len: int
    num_requests: int
    max_seq_len: int | None

    @property
    def usual_seq_len(self) -> int:
        """A length to be ready for, whatever has been announced."""
        return min(self.context_len, _DEFAULTS.max_seq_len)


def blocks_per_request(workload: Workload, block_size: int) -> int:
    """Return the width of the block table. Longer sequences take a path with more host work."""
    seq_len = workload.max_seq_len or workload.usual_seq_len
    # The scheduler may take a block one step before it is needed.
    return ceil_div(seq_len, block_size) + 1


def cache_blocks(
    workload: Workload, block_size: int, block_bytes: int, device: torch.device
) -> int | None:
    """Return the blocks that hold all requests at once, or None to fill the GPU's memory."""
    per_request = ceil_div(workload.max_seq_len or workload.context_len, block_size) + 1
    wanted = int(workload.num_requests * per_request * _CACHE_MARGIN)
    wanted = max(wanted, ceil_div(workload.usual_seq_len, block_size)) + 1
    if device.type != "cuda":
        return max(1, min(wanted, _CPU_CACHE_BYTES // block_bytes))
    if wanted * block_bytes <= spare_gpu_bytes(device) // 2:
        return wanted
    return None


def batch_tokens(workload: Workload, vocab_size: int, device: torch.device) -> int:
    """Return the most tokens in one step."""
    tokens = _DEFAULTS.max_tokens
    if workload.max_seq_len is not None:
        tokens = min(tokens, next_power_of_two(workload.num_requests * workload.max_seq_len))
    if device.type == "cuda":
        # Some releases set memory aside for the float32 logits of every token.
        affordable = spare_gpu_bytes(device) // 4 // (vocab_size * torch.float32.itemsize)
        while tokens > affordable and tokens > _MIN_BATCH_TOKENS:
            tokens //= 2
    return max(tokens, _MIN_BATCH_TOKENS)
