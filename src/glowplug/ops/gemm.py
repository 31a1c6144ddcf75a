"""`x @ weight.T + bias`."""

from dataclasses import dataclass

from torch import Tensor

from glowplug._util.checks import check_count
from glowplug.formats import QuantizedWeight, get_format
from glowplug.ops.spec import WeightedSpec


@dataclass(frozen=True)
class GemmSpec(WeightedSpec):
    """A linear layer with `n` outputs and `k` inputs. A bias changes no binary."""

    op = "gemm"

    n: int
    k: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(check_count, "n", "k")
        get_format(self.format).check_k(self.k)

    def __str__(self) -> str:
        return f"gemm {self.n}x{self.k} {self.format}"


def reference(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None, *, quantized: bool = False
) -> Tensor:
    """x: [num_tokens, K] -> float32 [num_tokens, N]. `quantized` rounds `x` to the format."""
    x = x.float()
    if quantized:
        x = get_format(weight.format).round_activations(x, weight.input_scale)
    y = x @ weight.dequantize().T
    return y if bias is None else y + bias.float()
