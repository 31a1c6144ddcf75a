"""What a decoder needs to run a step without a graph: its cache's memory, and some checks."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from glowplug.hf.cache_memory import CacheMemory, layers_with_a_cache
from glowplug.hf.fixed_settings import FixedSettings
from glowplug.hf.invariance import check_later_changes, invariant_torch_ops
from glowplug.hf.step import EagerSteps, Step
from glowplug.hf.structure import IMPLEMENTATION
from glowplug.layers import MoE
from glowplug.layers.base import Layer
from glowplug.models.memory import is_paged
from glowplug.parallel.exchange import exchange_of
from glowplug.parallel.ranks import RankGroup
from glowplug.weights.failure import RefusalWatch


class EagerState:
    """Keeps a decoder's pools valid when it is moved, cast or reloaded.

    It has no lock of its own: `PagedDecoder` holds one during steps and captures.
    """

    def __init__(self, decoder: nn.Module, cache_tokens: int | None) -> None:
        # Weak, so that a deleted model frees its memory at once.
        self._decoder_ref = weakref.ref(decoder)
        self.cache_tokens = cache_tokens
        self._refusals = RefusalWatch()
        self._capacities_before_sleep: list[int] = []

        # `_refresh` sets these.
        self._memory: CacheMemory | None = None
        self._ranks = RankGroup(None)
        self._layers: list[Layer[Any]] = []
        self._has_experts = False
        self.eager_steps: EagerSteps
        self._fixed_settings: FixedSettings
        self._seen_rebind_count = -1

    @property
    def decoder(self) -> Any:
        decoder = self._decoder_ref()
        if decoder is None:
            raise ReferenceError("the model has been deleted")
        return decoder

    def current_memory(self) -> CacheMemory:
        """Return the pools, which are new ones if the model has moved or been cast."""
        if self._memory is None or self._seen_rebind_count != Layer.rebind_count:
            return self._refresh()
        return self._memory

    def current_ranks(self) -> RankGroup:
        """Return the ranks that run each step together. A whole model has one."""
        self.current_memory()
        return self._ranks

    def attention_layers(self) -> list[Any]:
        """Return the layers that have pages."""
        self.current_memory()
        return [layer for layer in self._layers if is_paged(layer.spec)]

    def _refresh(self) -> CacheMemory:
        """Look at the decoder's layers again, and drop whatever no longer fits them."""
        layers = self._layers = layers_with_a_cache(self.decoder)
        specs = tuple(layer.spec for layer in layers)
        device = layers[0].device
        exchange = exchange_of(self.decoder)
        # Meta tensors do not communicate, so such a model may run on one of its ranks alone.
        self._ranks = (
            RankGroup(None) if exchange is None or device.type == "meta" else exchange.ranks
        )

        memory = self._memory
        if memory is None or memory.specs != specs or memory.device != device:
            memory = self._replace_memory(specs, device)

        self._has_experts = any(isinstance(module, MoE) for module in self.decoder.modules())
        self._fixed_settings = FixedSettings(self.decoder)
        self._seen_rebind_count = Layer.rebind_count
        self._release_replaced_modules()
        return memory

    def _replace_memory(self, specs: Sequence[Any], device: torch.device) -> CacheMemory:
        """Give the layers new pools, which are still empty."""
        memory = self._memory = CacheMemory(specs, device, self.cache_tokens, self._ranks)
        self.eager_steps = EagerSteps(memory)
        memory.give_to(self._layers)
        return memory

    def _release_replaced_modules(self) -> None:
        fused = getattr(self.decoder, "glowplug_fused", None)
        if fused is not None:
            fused.release_replaced_modules()

    def release_memory(self) -> None:
        """Give up the pools, and all references to the model's tensors."""
        self._release_replaced_modules()
        memory = self._memory
        if memory is not None:
            capacities = [each.capacity for each in memory.all_pools]
            if any(capacities):
                self._capacities_before_sleep = capacities
            self._replace_memory(memory.specs, memory.device)
            memory.close()

    def _regrow_pools(self) -> None:
        """Bring the pools to the sizes that they had before `release_memory`."""
        pools = self.current_memory().all_pools
        for pool, capacity in zip(pools, self._capacities_before_sleep, strict=False):
            pool.make_room(capacity)

    def check_can_run(self) -> None:
        """Raise if the model is in no state to run a step. Call `current_memory` first."""
        decoder = self.decoder
        # A replay calls no module, so none could refuse.
        self._refusals.check(decoder)
        config = decoder.config
        attention_changed = config._attn_implementation != IMPLEMENTATION
        experts_changed = self._has_experts and config._experts_implementation != IMPLEMENTATION
        if attention_changed or experts_changed:
            raise ValueError("the attention and experts of a model on Glowplug cannot be changed")
        self._fixed_settings.check()

    def run_eagerly(self, step: Step, **arguments: Any) -> Any:
        """Run the fused blocks if they suit the call, and otherwise the decoder's own `forward`."""
        decoder = self.decoder
        check_later_changes(decoder)
        fused = getattr(decoder, "glowplug_fused", None)
        if fused is not None and not is_compiling():
            output = fused.try_step(step, arguments)
            if output is not None:
                return output
        # transformers hands `step` down to each attention module.
        with invariant_torch_ops(decoder):
            return type(decoder).forward(
                decoder, **arguments, use_cache=False, return_dict=True, glowplug_step=step
            )
