"""The contract of a product: up to three linear layers that multiply the same rows."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from glowplug.backends.base import Plan
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.block.base import Reader
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits


class Product(Reader):
    """Runs its layers, and leaves each one's result in parts. `products.product_for` gives one."""

    def __init__(self, plans: Sequence[Plan], runtime: Runtime) -> None:
        self.runtime = runtime
        self.input_spec = plans[0].spec
        self._num_layers = len(plans)
        self._forms: dict[tuple[Binary, ...], Activations] = {}

    @abstractmethod
    def run(self, buffers: Sequence[Buffers], operands: Sequence[Operand]) -> list[Tensor]:
        """Return the parts `[count, tokens, n]` of each layer, with its bias added.

        `operands` has one entry for each of `input_scales`, or a single one for all layers.
        """

    def run_summed(
        self, buffers: Sequence[Buffers], operands: Sequence[Operand], out: Tensor | None = None
    ) -> Tensor:
        """Return the layers' whole results side by side, as `[tokens, sum of n]` in 16 bits.

        They are in `out`, if that is given. It is contiguous and aligned.
        """
        results = [part for (part,) in self.run(buffers, operands)]
        if out is None and len(results) == 1:
            return results[0]
        return torch.cat(results, 1, out=out)

    def summing_binaries(self, limits: Limits) -> list[Binary]:
        """Return what `run_summed` may launch beyond what `run` does."""
        return []

    @property
    def without_split_k(self) -> "Product":
        """The same product with K whole, if it can choose that. Its result is then one part."""
        return self

    def at(self, tokens: int) -> "Product":
        """Return the product that does the work for this many tokens."""
        return self

    def input_scales(self, buffers: Sequence[Buffers], tokens: int) -> list[Tensor]:
        if self._has_stored_scales(self.activations_at(tokens)):
            return [layer["weight_input_scale"] for layer in buffers]
        return []

    def _has_stored_scales(self, activations: Activations) -> bool:
        return self.input_spec.calibrated and activations.quantizer is not None

    def _shared(self, activations: Activations) -> Activations:
        """Return the one object of this form. Quantizers with the same binary give equal forms."""
        return self._forms.setdefault(activations.binaries, activations)

    def _operand_bytes(self, activations: Activations, tokens: int) -> int:
        spec = self.input_spec
        if activations.quantizer is None:
            return tokens * spec.k * spec.dtype.itemsize
        copies = self._num_layers if self._has_stored_scales(activations) else 1
        return copies * activations.scratch_bytes(tokens, spec.k)
