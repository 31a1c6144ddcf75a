"""Step a model whose blocks run fused on the simulator, and compare each block with transformers'.

A hook makes a block run unfused, so the simulated model has none here. Its blocks are watched at
their plans. The twin runs transformers' own blocks on the torch back end, each on the very input
that the fused block had.

As `lockstep.py` explains, routers and quantizers let a difference in the last bit grow. The inputs
of a fused block's quantizers are never stored, so the twin goes on from the result of each of the
block's products, once it has checked it. It also follows a token that a near tie has rerouted.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

import glowplug as gp
from glowplug.backends.triton.block.joined import JoinedProduct, SingleProduct
from glowplug.backends.triton.block.plan import TritonBlock
from glowplug.backends.triton.block.product import Product
from glowplug.backends.triton.block.router import TokenRouter
from glowplug.backends.triton.block.separate import SeparateProduct
from glowplug.decoder import Residual, unfused
from glowplug.jit.binary import Binary
from glowplug.jit.dependent import has_dependent_launch, waits_for_inputs
from glowplug.layers.base import Layer
from tests.simulator.errors import JobFailed
from tests.simulator.lockstep import Inputs, checked_error, layer_tolerance, new_cache
from tests.simulator.runtime import SimulatedRuntime

# The result of a product also holds the error of the kernel before it, such as attention. If that
# kernel quantizes, a few of its codes differ, each by a whole step of the 4- or 8-bit format.
PRODUCT_TOLERANCE = 0.02
QUANTIZED_PRODUCT_TOLERANCE = 0.15
# Near ties are rare. A step may always have one.
MOST_REROUTED_SHARE = 0.1


@dataclass
class _BlockCall:
    """The residual stream before and after one fused block, and the block's routes if any."""

    before: Tensor
    after: Tensor | None = None
    routes: tuple[Tensor, Tensor] | None = None


class FusedLockstep:
    """One sequence, with a KV cache in each of the two models.

    block_error: the largest so far, in a block or in one of its products.
    block_calls: how often a block has run fused.
    """

    def __init__(self, simulated: Any, twin: nn.Module, runtime: SimulatedRuntime) -> None:
        self._simulated, self._twin, self._runtime = simulated, twin, runtime
        self._simulated_cache, self._twin_cache = new_cache(simulated), new_cache(twin)
        self._paths = simulated.glowplug_report.fused
        self._calls: list[_BlockCall] = []
        self._launched: list[Binary] = []
        # The results of the present step's products, by the id of their layers' buffers.
        self._products: dict[int, Tensor] = {}
        self.block_error = 0.0
        self.block_calls = 0

    def step(self, ids: list[int]) -> tuple[Tensor, float]:
        """Append tokens. Return the simulated logits, [len(ids), vocabulary], and their error."""
        batch = torch.tensor([ids])
        self._calls, self._launched, self._products = [], [], {}
        with self._watching_blocks():
            logits = self._simulated(batch, **self._simulated_cache).logits[0]
        if len(self._calls) != len(self._paths):
            raise JobFailed(f"{len(self._calls)} of the {len(self._paths)} blocks ran fused")
        self.block_calls += len(self._calls)
        if len(ids) == 1 and has_dependent_launch(self._runtime):
            self._require_waits()

        with self._guiding_twin():
            expected = self._twin(batch, **self._twin_cache).logits[0]
        # The twin has had the simulated input of its last block, so only that block's error counts.
        tolerance = _tolerance(self._twin.get_submodule(self._paths[-1]))
        error = checked_error("the fused logits", logits, expected, tolerance)
        return logits, error

    def _require_waits(self) -> None:
        """The simulator's rule on what may precede the wait holds only for a kernel with a wait."""
        for binary in self._launched:
            if not waits_for_inputs(binary):
                raise JobFailed(f"a fused decode step launched {binary}, whose PDL is not true")

    @contextmanager
    def _watching_blocks(self) -> Iterator[None]:
        run_block, run_router = TritonBlock.run, TokenRouter._launch
        run_with_norm = JoinedProduct.run_with_norm

        def watched_block(plan: TritonBlock, tensors: Any, residual: Residual, *rest: Any) -> Any:
            call = _BlockCall(before=unfused.finish(residual, None))
            self._calls.append(call)
            result = run_block(plan, tensors, residual, *rest)
            call.after = unfused.finish(result, None)
            return result

        def watched_router(*arguments: Any, **options: Any) -> Any:
            routes = self._calls[-1].routes = run_router(*arguments, **options)
            return routes

        def watched_product(product: Product, run: Callable, buffers: Any, operands: Any) -> Any:
            results = run(product, buffers, operands)
            for layer_buffers, parts in zip(buffers, results, strict=True):
                self._products[id(layer_buffers)] = parts.sum(0, dtype=torch.float32)
            return results

        def watched_with_norm(product: Product, buffers: Any, residual: Residual, norm: Any) -> Any:
            """These parts lack the norm's factor, which attention applies."""
            hidden, results, late_norm = run_with_norm(product, buffers, residual, norm)
            factor = (hidden.float().square().mean(1, keepdim=True) + norm.eps).rsqrt()
            for layer_buffers, parts in zip(buffers, results, strict=True):
                self._products[id(layer_buffers)] = parts.sum(0, dtype=torch.float32) * factor
            return hidden, results, late_norm

        def watched_launch(binary: Binary, launcher: Any, *arguments: Any) -> None:
            self._launched.append(binary)
            launcher(*arguments)

        with ExitStack() as patches:
            patches.enter_context(patch.object(TritonBlock, "run", watched_block))
            patches.enter_context(patch.object(TokenRouter, "_launch", watched_router))
            patches.enter_context(patch.object(JoinedProduct, "run_with_norm", watched_with_norm))
            patches.enter_context(patch.object(self._runtime, "watcher", watched_launch))
            for kind in SingleProduct, JoinedProduct, SeparateProduct:
                watched = partialmethod(watched_product, kind.run)
                patches.enter_context(patch.object(kind, "run", watched))
            yield

    @contextmanager
    def _guiding_twin(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for path, call in zip(self._paths, self._calls, strict=True):
                block = self._twin.get_submodule(path)
                hooks.enter_context(block.register_forward_pre_hook(partial(_input_for_twin, call)))
                hooks.enter_context(block.register_forward_hook(partial(self._compare, path, call)))
                for name, layer in block.named_modules(prefix=path):
                    if isinstance(layer, gp.Linear):
                        guide = partial(self._product_for_twin, name)
                        hooks.enter_context(layer.register_forward_hook(guide))
                    elif isinstance(layer, gp.MoE):
                        guide = partial(_routes_for_twin, path, call)
                        hooks.enter_context(layer.register_forward_pre_hook(guide))
            yield

    def _product_for_twin(self, name: str, layer: Layer, inputs: Inputs, own: Tensor) -> Tensor:
        result = self._products.get(id(self._simulated.get_submodule(name)._buffers))
        if result is None:
            # In decode, the results of gate and up never leave their kernel.
            return own
        result = result.to(own.dtype).view_as(own)
        is_quantized = layer.spec.always_quantizes
        tolerance = QUANTIZED_PRODUCT_TOLERANCE if is_quantized else PRODUCT_TOLERANCE
        error = checked_error(f"the fused {name}", result, own, tolerance)
        self.block_error = max(self.block_error, error)
        return result

    def _compare(
        self, path: str, call: _BlockCall, block: nn.Module, inputs: Inputs, output: Tensor
    ) -> None:
        error = checked_error(f"the fused {path}", call.after, output[0], _tolerance(block))
        self.block_error = max(self.block_error, error)


def _input_for_twin(call: _BlockCall, block: nn.Module, own_inputs: Inputs) -> Inputs:
    """The twin's own input is the embeddings, or the output that has just been compared."""
    own_stream, *others = own_inputs
    checked_error("the input of a fused block", call.before, own_stream[0], _tolerance(block))
    return call.before[None], *others


def _routes_for_twin(path: str, call: _BlockCall, layer: Layer, own_inputs: Inputs) -> Inputs:
    x, own_ids, own_weights = own_inputs
    ids, weights = call.routes
    rerouted = (ids.sort().values != own_ids.sort().values).any(dim=1, keepdim=True)
    count = int(rerouted.sum())
    if count > max(1, MOST_REROUTED_SHARE * len(ids)):
        raise JobFailed(f"the fused {path} sent {count} of {len(ids)} tokens to other experts")
    return (
        x,
        torch.where(rerouted, ids.to(own_ids), own_ids),
        torch.where(rerouted, weights.to(own_weights), own_weights),
    )


def _tolerance(block: nn.Module) -> float:
    layers = [module for module in block.modules() if isinstance(module, Layer)]
    # The errors of its layers add up as a random walk does.
    return math.hypot(*map(layer_tolerance, layers))
