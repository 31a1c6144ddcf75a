"""A product whose layers change kernels with the token count, as to the vendor's in prefill."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from glowplug.backends.base import Plan
from glowplug.backends.triton.activations import Activations, Operand
from glowplug.backends.triton.block.product import Product
from glowplug.jit.binary import Binary
from glowplug.jit.runtime import Runtime
from glowplug.ops.base import Buffers
from glowplug.ops.limits import Limits


class RangedProduct(Product):
    """Has a product for each range of token counts.

    Args:
        products: By the last token count of each range, in rising order.
    """

    def __init__(
        self, plans: Sequence[Plan], products: Mapping[int, Product], runtime: Runtime
    ) -> None:
        super().__init__(plans, runtime)
        self._last_tokens = list(products)
        self._products = list(products.values())
        # The notes are about decode. In the other ranges, a launch more was a choice.
        self.notes = self._products[0].notes
        joined = (spec for product in self._products for spec in product.joined_specs)
        self.joined_specs = tuple(dict.fromkeys(joined))

    def at(self, tokens: int) -> Product:
        return self._products[bisect_left(self._last_tokens, tokens)]

    def _within(self, limits: Limits) -> Iterator[tuple[Product, Limits]]:
        """Yield each product that a call within `limits` may take, with its own limits."""
        for last, product in zip(self._last_tokens, self._products, strict=True):
            yield product, Limits(max_tokens=min(last, limits.tokens))
            if last >= limits.tokens:
                return

    def activations_at(self, tokens: int) -> Activations:
        return self._shared(self.at(tokens).activations_at(tokens))

    def activations_within(self, limits: Limits) -> list[Activations]:
        forms: list[Activations] = []
        for product, its_limits in self._within(limits):
            forms += map(self._shared, product.activations_within(its_limits))
        return list(dict.fromkeys(forms))

    def binaries(self, limits: Limits) -> list[Binary]:
        binaries = []
        for product, its_limits in self._within(limits):
            binaries += product.binaries(its_limits)
        return binaries

    def scratch_bytes(self, limits: Limits) -> int:
        return max(product.scratch_bytes(its) for product, its in self._within(limits))

    def run(self, buffers: Sequence[Buffers], operands: Sequence[Operand]) -> list[Tensor]:
        values, _, _ = operands[0]
        return self.at(values.shape[0]).run(buffers, operands)

    def run_summed(
        self, buffers: Sequence[Buffers], operands: Sequence[Operand], out: Tensor | None = None
    ) -> Tensor:
        values, _, _ = operands[0]
        return self.at(values.shape[0]).run_summed(buffers, operands, out)

    def summing_binaries(self, limits: Limits) -> list[Binary]:
        binaries = []
        for product, its_limits in self._within(limits):
            binaries += product.summing_binaries(its_limits)
        return binaries
