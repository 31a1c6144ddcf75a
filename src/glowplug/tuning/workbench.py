"""Check and time plans on one layer with random weights. No tensor of the user's is touched."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from glowplug.backends.base import Plan
from glowplug.formats import QuantizedWeight
from glowplug.layers import LAYERS
from glowplug.ops import OPS
from glowplug.ops.samples import CallSize, RandomTensors, Sample
from glowplug.ops.spec import WeightedSpec
from glowplug.tuning.answers import Answer, why_wrong
from glowplug.tuning.entrants import Entrant, Rejected
from glowplug.tuning.timing import Timer, Timing

# With the seed of the weights, the inputs would repeat their first rows.
_INPUT_SEED = 1


class Measurement(NamedTuple):
    """The time of one call, with the least memory traffic and the operations that it takes."""

    tokens: int
    timing: Timing
    bytes: int
    flops: int


class _Call(NamedTuple):
    """What is known of a call before any plan runs it."""

    answer: Answer
    bytes: int
    flops: int


class Workbench:
    """An entrant's weights, packed once for all of its candidates, which share one layout."""

    def __init__(self, entrant: Entrant, timer: Timer) -> None:
        selection = entrant.selection
        self._spec = spec = selection.spec
        self._op = OPS[spec.op]
        self._device = entrant.runtime.device
        self._timer = timer
        random = RandomTensors(self._device)
        self._weights: dict[str, QuantizedWeight] = {}
        if isinstance(spec, WeightedSpec):
            for group in self._op.weight_groups(spec):
                self._weights |= random.weight_group(spec, group)
        self._arguments = self._op.layer_arguments(spec, self._weights, random)

        layer = LAYERS[spec.op](**self._arguments, backend=entrant.backend_choice)
        if layer.get_plan().layout != selection.plan.layout:
            raise Rejected("a layer with random weights has another layout")
        self._buffers = dict(layer.named_buffers(remove_duplicate=False))
        # By size, and by whether activations are quantized.
        self._calls: dict[tuple[CallSize, bool], _Call] = {}

    def measure(self, plan: Plan, size: CallSize, quantized: bool) -> Measurement:
        """Time one call. Raise `Rejected` if it is wrong, either eagerly or as it was timed."""
        sample = self._sample(size)
        call = self._call(sample, quantized)
        allowed = plan.tolerance or self._op.tolerance(quantized)
        outputs: list[Tensor] = []

        def run() -> None:
            outputs.append(plan.run(self._buffers, *sample.inputs))

        def check(failure: str) -> None:
            error = call.answer.error(outputs[-1])
            # The next candidate gets this memory. If it wrote nothing, it would seem to be right.
            while outputs:
                outputs.pop().fill_(torch.nan)
            if how_far_off := why_wrong(error, allowed):
                raise Rejected(f"{failure} at size {size}: {how_far_off}")

        run()
        check("wrong answer")
        timing = self._timer(run)
        # A plan may run another kernel when it is captured.
        check("wrong answer in a CUDA graph")
        return Measurement(size.total_tokens, timing, call.bytes, call.flops)

    def _sample(self, size: CallSize) -> Sample[Any]:
        """Draw the inputs again, with the same values. Keeping all would take far more memory."""
        inputs = self._op.sample_inputs(self._spec, size, RandomTensors(self._device, _INPUT_SEED))
        return Sample(self._spec, size, self._weights, self._arguments, inputs)

    def _call(self, sample: Sample[Any], quantized: bool) -> _Call:
        key = sample.size, quantized
        if key not in self._calls:
            self._calls[key] = _Call(
                Answer(sample, quantized, self._device),
                bytes=self._op.count_bytes(sample),
                flops=self._op.count_flops(sample),
            )
        return self._calls[key]
