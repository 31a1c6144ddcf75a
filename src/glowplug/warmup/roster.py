"""The layers of one warmup, as tuning and the stored choices see them."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import torch

from glowplug.backends.choices import TRITON, Subject
from glowplug.backends.providers import PROVIDER_ATTRIBUTE, WarmupProvider
from glowplug.decoder.planning import select_block
from glowplug.errors import NoBackendError
from glowplug.jit.runtime import Runtime, runtime_for
from glowplug.layers.base import Layer
from glowplug.ops import Spec
from glowplug.ops.block import BlockSpec
from glowplug.selection import BackendChoice, select_on
from glowplug.target import Target
from glowplug.tuning.entrants import Entrant


class Member(NamedTuple):
    """A kind of layer, or the fused kernels of a kind of block, on one device."""

    spec: Spec | BlockSpec
    runtime: Runtime
    choice: BackendChoice


class Roster:
    """Counts layers and fused blocks. Adding them is quick, since it selects nothing yet.

    Attributes:
        members: How many there are of each.
        fusing_modules: The runtime of each module whose unit may have more kernels than the plans
            of its layers: a fused block, or a layer that `Fusion` has set up.
    """

    def __init__(self) -> None:
        self.members: Counter[Member] = Counter()
        self.fusing_modules: dict[torch.nn.Module, Runtime] = {}

    def add(
        self, spec: Spec | BlockSpec, runtime: Runtime, choice: BackendChoice, count: int = 1
    ) -> None:
        """Add layers, or the fused kernels of blocks. A block's layers are added separately."""
        self.members[Member(spec, runtime, choice)] += count

    def add_module(self, model: torch.nn.Module, meta: Runtime) -> None:
        """Add every layer and block in `model`. Those on the meta device count for `meta`."""

        def runtime_of(layer: Layer) -> Runtime | None:
            return meta if layer.device.type == "meta" else runtime_for(layer.device)

        for module in model.modules():
            provider = getattr(module, PROVIDER_ATTRIBUTE, None)
            if isinstance(module, Layer):
                if runtime := runtime_of(module):
                    self.add(module.spec, runtime, module.requested_backend)
                    if _is_fusing(provider):
                        self.fusing_modules[module] = runtime
            elif _is_fusing(provider):
                layer = next((each for each in module.modules() if isinstance(each, Layer)), None)
                if layer is not None and (runtime := runtime_of(layer)):
                    self.fusing_modules[module] = runtime

    @property
    def runtimes(self) -> list[Runtime]:
        return list(dict.fromkeys(member.runtime for member in self.members))

    def entrants(self) -> list[Entrant]:
        """Select for all layers, as things stand now. Equal GPUs share one entrant."""
        entrants: dict[tuple[Target, Subject], Entrant] = {}
        for (spec, runtime, choice), count in self._layers_and_joined_products().items():
            with suppress(NoBackendError):
                selection = select_on(spec, runtime, choice)
                key = runtime.target, selection.subject
                first = entrants.get(key, Entrant(selection, runtime, num_layers=0))
                entrants[key] = first._replace(num_layers=first.num_layers + count)
        return list(entrants.values())

    def _layers_and_joined_products(self) -> Counter[tuple[Spec, Runtime, BackendChoice]]:
        layers: Counter[tuple[Spec, Runtime, BackendChoice]] = Counter()
        # What cannot be selected or recognized has a unit that fails, and reports why.
        for (spec, runtime, choice), count in self.members.items():
            if not isinstance(spec, BlockSpec):
                layers[spec, runtime, choice] += count
                continue
            with suppress(TypeError, ValueError):
                for joined in _joined_specs(spec, runtime, choice):
                    layers[joined, runtime, TRITON] += count
        for module, runtime in self.fusing_modules.items():
            with suppress(TypeError, ValueError):
                for joined in getattr(module, PROVIDER_ATTRIBUTE).joined_specs(module, runtime):
                    layers[joined, runtime, TRITON] += 1
        return layers


def _is_fusing(provider: object) -> bool:
    return provider is not Layer.b12x_warmup_provider and isinstance(provider, WarmupProvider)


def _joined_specs(spec: BlockSpec, runtime: Runtime, choice: BackendChoice) -> Iterable[Spec]:
    plan = select_block(spec, runtime, choice).plan
    return () if plan is None else plan.joined_specs
