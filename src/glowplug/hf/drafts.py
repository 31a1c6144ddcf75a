"""Speculative decoding with recurrent layers, whose states cannot be taken back.

So the states stay behind. A layer computes the output for draft tokens without storing its new
state, and keeps their inputs. Cropping drops some of those, and the next step runs the rest again,
this time into the state. That costs one more call of the recurrent layers, and of no others.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from glowplug.hf.transfers import upload


class _Inputs(NamedTuple):
    """A recurrent layer's arguments: first those with a row for each token, then its weights."""

    per_token: Sequence[Tensor]
    weights: Sequence[Tensor]


class DraftTokens:
    """The last tokens of a single sequence, which its states have yet to take in.

    Each step gets a new object, and its layers fill that in by calling `run`.

    Args:
        earlier: That of the step before, if it left any tokens.
        num_new: The tokens that this step adds.
        at_most: How many of the sequence's last tokens may still be cropped.

    Attributes:
        count: The number of tokens that stay out of the states.
    """

    def __init__(
        self, earlier: "DraftTokens | None", num_new: int, at_most: int, device: torch.device
    ) -> None:
        self._num_earlier: int = 0 if earlier is None else earlier.count
        self._earlier = {} if earlier is None else dict(earlier._inputs)
        self.count: int = min(max(at_most, 0), self._num_earlier + num_new)
        self._num_final = self._num_earlier + num_new - self.count
        self._inputs: dict[Any, _Inputs] = {}
        metadata = upload(np.array([0, self._num_final, 0, self.count, -1], np.int32), device)
        self._final_bounds, self._draft_bounds, self._no_slot = metadata.split(2)

    @torch.compiler.disable
    def run(
        self, layer: Any, per_token: Sequence[Tensor], weights: Sequence[Tensor], slots: Any
    ) -> Tensor:
        """Return what `layer` gives for the step's new tokens.

        per_token, weights: The layer's arguments that come before its states.
        """
        if self._num_earlier > 0:
            pairs = zip(self._earlier.pop(layer).per_token, per_token, strict=True)
            per_token = [torch.cat([old[: self._num_earlier], new]) for old, new in pairs]
        shared = *weights, *layer.states.tensors, slots
        final = [each[: self._num_final] for each in per_token]
        # Copies, since views would keep the inputs of a whole prompt alive.
        drafts = [each[self._num_final :].clone() for each in per_token]
        self._inputs[layer] = _Inputs(drafts, weights)
        outputs = [
            layer(*final, *shared, self._final_bounds, max(self._num_final, 1)),
            layer(*drafts, *shared, self._draft_bounds, max(self.count, 1), self._no_slot),
        ]
        return torch.cat(outputs)[self._num_earlier :]

    def without_last(self, count: int) -> "DraftTokens":
        shorter = copy.copy(self)
        shorter.count -= count
        return shorter

    def accept(self, slots: Tensor) -> None:
        """Run all the tokens into the states."""
        last_step = DraftTokens(self, num_new=0, at_most=0, device=slots.device)
        for layer, (per_token, weights) in self._inputs.items():
            last_step.run(layer, [each[:0] for each in per_token], weights, slots)
