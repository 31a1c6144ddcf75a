"""Compiled blocks through the kernels: exact counts of matches and launches, and the results."""

from collections import Counter

import pytest
import torch
from torch import nn

from glowplug.blocks import Fusion
from tests.backends.triton.cases import parse
from tests.backends.triton.test_fused import RECIPES
from tests.fusion.test_patterns import Block, K
from tests.support import BF16, INTERPRETING, assert_rows_close, pairwise, uneven

pytestmark = [pytest.mark.kernel, pytest.mark.not_simulated]

SWITCHES = {"both": (1, 1), "norm": (1, 0), "silu": (0, 1), "off": (0, 0)}
COMPILERS = {
    "eager": ("eager", None),
    "inductor": ("inductor", {"graph_partition": False}),
    "partitioned": ("inductor", {"graph_partition": True}),
}
# Inductor builds C++ on a CPU, which takes too long for every run. The rest cover all pairs.
QUICK = [
    (2, "fp8_block/quantized", "triton", "both", "eager"),
    (1, "nvfp4/static", "sdpa", "norm", "eager"),
    (1, "mxfp8/quantized", "torch", "silu", "eager"),
]
PAIRS = pairwise((1, 2, 3), RECIPES, ("sdpa", "torch", "triton"), SWITCHES, COMPILERS)
REST = [case.values for case in PAIRS if not case.marks and case.values not in QUICK]
TABLE = QUICK + [pytest.param(*case, marks=pytest.mark.full) for case in REST]


@pytest.fixture
def device():
    """Without the poisoned memory of the other tests: Dynamo compiles under no dispatch mode."""
    if INTERPRETING:
        from glowplug.testing import use_interpreter

        use_interpreter("sm120")
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU or TRITON_INTERPRET=1, which `make test` sets for a second run")
    torch.compiler.reset()
    return torch.device("cpu" if INTERPRETING else "cuda")


@pytest.mark.parametrize(("layers", "recipe", "attention", "switches", "compiler"), TABLE)
def test_counts(device, launched, layers, recipe, attention, switches, compiler):
    form, activations, calibrated = parse(recipe)
    options = {"form": form, "calibrated": calibrated, "activations": activations}
    blocks = (Block(attention, backend="triton", **options) for _ in range(layers))
    model = nn.Sequential(*blocks).to(device)
    (norm, silu), (backend, settings) = SWITCHES[switches], COMPILERS[compiler]
    fusion = Fusion(model, rms_norm=bool(norm), silu_mul=bool(silu), backend=backend)
    if settings:
        # Else Inductor rounds what is left unfused in other places than eager mode does.
        settings = settings | {"emulate_precision_casts": True}
    compiled = torch.compile(model, backend=fusion, fullgraph=True, options=settings)
    x = uneven(3, K, dtype=BF16).to(device)
    y = compiled(x)

    report, counts = fusion.report, {"rms_norm": 2 * layers * norm, "silu_mul": layers * silu}
    assert (report.counts, report.triton_counts, report.skipped) == (counts, counts, ())
    assert sum(match.residual for match in report.matches) == (2 * layers - 1) * norm
    kernels = Counter(binary.kernel.name for binary in launched)
    assert {kind: kernels[f"{kind}_quantize"] for kind in counts} == counts
    plain = sum(count for name, count in kernels.items() if name.startswith("quantize"))
    assert plain == layers * (7 - 5 * norm - silu)
    # On a GPU, a value that rounds the other way moves its row by a step of the format.
    assert_rows_close(y, model(x).float(), 1e-2 if INTERPRETING else 0.15)
