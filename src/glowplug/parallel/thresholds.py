"""From how many tokens on a split model uses sequence parallelism, and overlaps its collectives."""

import os
from dataclasses import asdict, dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from glowplug._util.checks import check_count
from glowplug._util.environment import is_switched_off
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.ranks import RankGroup

_VARIABLES = {
    "sequence_parallel": "GLOWPLUG_SEQUENCE_PARALLEL_TOKENS",
    "async_tp": "GLOWPLUG_ASYNC_TP_TOKENS",
}
# What the ranks of each process group have agreed on.
_agreed: "WeakKeyDictionary[Any, Thresholds]" = WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """The fewest tokens of a step for each way to communicate. None turns it off.

    They change no binary, so they may be set after warmup. The defaults are not measured.

    Attributes:
        sequence_parallel: It has twice the collectives, and so pays only where their bytes take
            longer than their latency.
        async_tp: It reads each weight once for each rank, and so pays only where a rank's chunk
            keeps the tensor cores busy. It applies only together with sequence parallelism.
    """

    sequence_parallel: int | None = 512
    async_tp: int | None = 2048

    def __post_init__(self) -> None:
        for name, tokens in asdict(self).items():
            if tokens is not None:
                object.__setattr__(self, name, check_count(name, tokens))

    @classmethod
    def from_environment(cls) -> "Thresholds":
        """Return the defaults, with what the environment variables change."""
        found: dict[str, int | None] = {}
        for name, variable in _VARIABLES.items():
            text = os.environ.get(variable, "").strip()
            if is_switched_off(variable):
                found[name] = None
            elif text.isdecimal():
                found[name] = int(text)
            elif text:
                raise ValueError(f"{variable} must be a number of tokens or off, got {text!r:.40}")
        return cls(**found)

    def splits_tokens(self, tokens: int) -> bool:
        """Whether a step of this many tokens uses sequence parallelism."""
        return self.sequence_parallel is not None and tokens >= self.sequence_parallel

    def overlaps(self, tokens: int) -> bool:
        """Whether its products also run in chunks, which overlap the collectives."""
        return self.splits_tokens(tokens) and self.async_tp is not None and tokens >= self.async_tp


def set_thresholds(group: Any, thresholds: Thresholds | None = None) -> None:
    """Set the thresholds of every model on a process group. All its ranks must call this.

    Args:
        group: A `torch.distributed` process group.
        thresholds: None takes those of the environment.

    Raises:
        TypeError, ValueError: On all ranks, if one's thresholds are not valid or they differ.
    """
    ranks = RankGroup(group)
    with ranks.together():
        if thresholds is None:
            thresholds = Thresholds.from_environment()
        if not isinstance(thresholds, Thresholds):
            raise TypeError(f"thresholds must be a Thresholds, got {type(thresholds).__name__}")
    ranks.check_same({f"{name} threshold": each for name, each in asdict(thresholds).items()})
    _agreed[group] = thresholds


def thresholds_of(exchange: Exchange, device: torch.device) -> Thresholds:
    """Return the thresholds of a model on `device`. The first call compares those of all ranks."""
    if exchange.group not in _agreed and can_ask_other_ranks(device):
        set_thresholds(exchange.group)
    return known_thresholds(exchange)


def known_thresholds(exchange: Exchange) -> Thresholds:
    """Return what the ranks have agreed on, or until then those of this rank's environment."""
    return _agreed.get(exchange.group) or Thresholds.from_environment()


def can_ask_other_ranks(device: torch.device) -> bool:
    """Whether a step may wait for their answer: not on meta tensors, and not during a capture."""
    if device.type == "cuda":
        return not torch.cuda.is_current_stream_capturing()
    return device.type != "meta"
