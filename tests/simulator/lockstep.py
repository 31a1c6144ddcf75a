"""Step a model on the simulator and its twin on the torch back end, and compare the two.

The logits show that the whole step is right, but rounding errors pile up in them. So each layer is
also compared on its own, on the very inputs that the simulated one had.

In two places, a difference in a value's last bit can grow into a large one: a router may pick
another expert, and an activation quantizer another code. Two correct models would drift apart
there, in FP4 by a quarter of their logits. So the twin takes the simulated model's routes, and
also its inputs to quantizers, once it has checked that its own are close to them.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

import glowplug as gp
from glowplug.layers.base import Layer
from tests.simulator.errors import JobFailed
from tests.simulator.runtime import SimulatedRuntime

# Every error is that of the worst row, relative to the row's size.
# These are the tolerances of the kernel tests. In a quantized MoE, one hidden value that
# rounds the other way moves its row by a step of the 4- or 8-bit format.
LAYER_TOLERANCE = 0.01
QUANTIZED_MOE_TOLERANCE = 0.15

Inputs = tuple[Any, ...]


def row_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of a row. NaN and infinity give an infinite error."""
    actual, expected = actual.double(), expected.double()
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()


class Lockstep:
    """One sequence, with a KV cache in each of the two models.

    layer_error, logit_error: the largest so far.
    """

    def __init__(self, simulated: nn.Module, twin: nn.Module, runtime: SimulatedRuntime) -> None:
        self._simulated, self._twin, self._runtime = simulated, twin, runtime
        self._simulated_cache, self._twin_cache = new_cache(simulated), new_cache(twin)
        self._layers = {
            name: module for name, module in simulated.named_modules() if isinstance(module, Layer)
        }
        # For values that hold the rounding errors of all layers, which add up as a random walk
        # does. This is 0.04 for a tiny model. It is 0.15 for SmolLM2-135M, in which the torch back
        # end is itself up to 0.09 from float32.
        self._model_tolerance = math.hypot(*map(layer_tolerance, self._layers.values()))
        # By the name of the simulated layer, for the present step.
        self._launches: dict[str, int] = {}
        self._inputs: dict[str, Inputs] = {}
        self._launches_before_layer = 0
        self.layer_error = self.logit_error = 0.0

    def step(self, ids: list[int]) -> tuple[Tensor, float]:
        """Append tokens. Return the simulated logits, [len(ids), vocabulary], and their error."""
        batch = torch.tensor([ids])
        self._launches = dict.fromkeys(self._layers, 0)
        with self._checking_layers():
            logits = self._simulated(batch, **self._simulated_cache).logits[0]
        for name, launches in self._launches.items():
            if not launches:
                backend = self._layers[name].backend
                raise JobFailed(f"{name} launched no simulated kernel; its back end is {backend}")

        with self._guiding_twin():
            expected = self._twin(batch, **self._twin_cache).logits[0]
        error = checked_error("the logits", logits, expected, self._model_tolerance)
        self.logit_error = max(self.logit_error, error)
        return logits, error

    @contextmanager
    def _checking_layers(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, layer in self._layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(self._before_layer))
                hooks.enter_context(layer.register_forward_hook(partial(self._after_layer, name)))
            yield

    def _before_layer(self, layer: Layer, inputs: Inputs) -> None:
        self._launches_before_layer = self._runtime.launches

    def _after_layer(self, name: str, layer: Layer, inputs: Inputs, output: Tensor) -> None:
        self._launches[name] += self._runtime.launches - self._launches_before_layer
        self._inputs[name] = inputs
        expected = self._twin.get_submodule(name)(*inputs)
        error = checked_error(f"the output of {name}", output, expected, layer_tolerance(layer))
        self.layer_error = max(self.layer_error, error)

    @contextmanager
    def _guiding_twin(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name in self._layers:
                layer = self._twin.get_submodule(name)
                if isinstance(layer, gp.Linear | gp.MoE):
                    guide = partial(self._inputs_for_twin, name)
                    hooks.enter_context(layer.register_forward_pre_hook(guide))
            yield

    def _inputs_for_twin(self, name: str, layer: Layer, own_inputs: Inputs) -> Inputs:
        # A Linear has no routes.
        simulated_x, *routes = self._inputs[name]
        own_x = own_inputs[0]
        if not layer.spec.always_quantizes:
            return own_x, *routes
        checked_error(f"the input of {name}", simulated_x, own_x, self._model_tolerance)
        return simulated_x, *routes


def layer_tolerance(layer: Layer) -> float:
    is_quantized_moe = isinstance(layer, gp.MoE) and layer.spec.always_quantizes
    return QUANTIZED_MOE_TOLERANCE if is_quantized_moe else LAYER_TOLERANCE


def new_cache(model: nn.Module) -> dict[str, Any]:
    """Return an empty cache as a keyword argument, which transformers has renamed."""
    name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    return {name: gp.hf.PagedCache()}


def checked_error(subject: str, actual: Tensor, expected: Tensor, tolerance: float) -> float:
    error = row_error(actual, expected)
    if error > tolerance:
        raise JobFailed(
            f"the error in {subject} is {error:.3g} against the torch back end, "
            f"and the tolerance is {tolerance:.3g}"
        )
    return error
