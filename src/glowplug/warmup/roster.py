"""The layers of one warmup, as tuning and the stored choices see them."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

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


class Roster:
    """Counts layers and fused blocks. Adding them is quick, since it selects nothing yet."""

    def __init__(self) -> None:
        self._layers: Counter[tuple[Spec, Runtime, BackendChoice]] = Counter()
        # For each group of blocks: what lists their joined specs, their runtime and their number.
        self._blocks: list[tuple[Callable[[], Iterable[Spec]], Runtime, int]] = []

    def add(
        self, spec: Spec | BlockSpec, runtime: Runtime, choice: BackendChoice, count: int = 1
    ) -> None:
        """Add layers, or the fused kernels of blocks. A block's layers are added separately."""
        if isinstance(spec, BlockSpec):
            self._blocks.append((partial(_joined_specs, spec, runtime, choice), runtime, count))
        else:
            self._layers[spec, runtime, choice] += count

    def add_module(self, model: torch.nn.Module, meta: Runtime) -> None:
        """Add every layer and block in `model`. Those on the meta device count for `meta`."""

        def runtime_of(layer: Layer) -> Runtime | None:
            return meta if layer.device.type == "meta" else runtime_for(layer.device)

        for module in model.modules():
            provider = getattr(module, PROVIDER_ATTRIBUTE, None)
            if isinstance(module, Layer):
                if runtime := runtime_of(module):
                    self.add(module.spec, runtime, module.requested_backend)
            elif isinstance(provider, WarmupProvider):
                layer = next((each for each in module.modules() if isinstance(each, Layer)), None)
                if layer is not None and (runtime := runtime_of(layer)):
                    self._blocks.append((partial(provider.joined_specs, module, meta), runtime, 1))

    @property
    def runtimes(self) -> list[Runtime]:
        return list(dict.fromkeys(runtime for _, runtime, _ in self._layers))

    def entrants(self) -> list[Entrant]:
        """Select for all layers, as things stand now. Equal GPUs share one entrant."""
        layers = self._layers.copy()
        # What cannot be selected or recognized has a unit that fails, and reports why.
        for joined_specs, runtime, count in self._blocks:
            with suppress(TypeError, ValueError):
                for spec in joined_specs():
                    layers[spec, runtime, TRITON] += count

        entrants: dict[tuple[Target, Subject], Entrant] = {}
        for (spec, runtime, choice), count in layers.items():
            with suppress(NoBackendError):
                selection = select_on(spec, runtime, choice)
                key = runtime.target, selection.subject
                first = entrants.get(key, Entrant(selection, runtime, num_layers=0))
                entrants[key] = first._replace(num_layers=first.num_layers + count)
        return list(entrants.values())


def _joined_specs(spec: BlockSpec, runtime: Runtime, choice: BackendChoice) -> Iterable[Spec]:
    plan = select_block(spec, runtime, choice).plan
    return () if plan is None else plan.joined_specs
