"""Gated DeltaNet's kernels build for every target, fit, and spill nothing."""

import pytest
import torch

import glowplug as gp
from glowplug.errors import NoBackendError
from glowplug.ops import OPS
from glowplug.ops.limits import Limits
from glowplug.ops.samples import CallSize, RandomTensors
from tests.backends.triton.test_machine_code import faults, machine_code
from tests.delta_net import layer_of
from tests.support import BF16, FP16, TARGETS

pytestmark = pytest.mark.triton_version

QWEN = gp.DeltaNetSpec(16, 32, 128, 128)
FULL = pytest.mark.full


@pytest.mark.parametrize(
    ("target", "value_heads", "dtype"),
    [
        pytest.param("sm120", 32, BF16, marks=pytest.mark.slow),
        *(pytest.param(each, 32, BF16, marks=FULL) for each in TARGETS if each != "sm120"),
        pytest.param("sm90", 48, FP16, marks=FULL),
        pytest.param("sm120", 48, FP16, marks=FULL),
        pytest.param("sm90", 16, BF16, marks=FULL),
        pytest.param("sm120", 64, BF16, marks=FULL),
    ],
)
def test_machine_code(target, value_heads, dtype):
    spec = gp.DeltaNetSpec(16, value_heads, 128, 128, dtype=dtype)
    binaries = gp.select(spec, target).plan.binaries(Limits())
    step, _convolve, prepare, scan, _norm = binaries
    for binary in binaries:
        assert not list(faults(binary, target)), binary
    _, code = machine_code(step, target)
    # Its loop has no product, so `faults` does not look at it.
    assert code.spill_bytes == 0
    assert code.load_bytes[16] * 16 * 32 * step.warps >= 4 * 128 * 128
    assert machine_code(prepare, target)[1].mma
    assert machine_code(scan, target)[1].main_loop


@pytest.mark.slow
def test_no_call_compiles_after_warmup():
    with gp.offline("sm120"):
        layer = layer_of(QWEN, "meta", "auto")
        gp.warm_up(layer, progress=False)
        random = RandomTensors(torch.device("meta"))
        with gp.freeze():
            for seqs, tokens in ((1, 1), (256, 1), (3, 8), (1, 9), (7, 1000), (1, 8192)):
                layer(*OPS["delta_net"].sample_inputs(QWEN, CallSize(tokens, seqs), random))
        assert layer.backend == "triton"


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ((256, 128), {}, "key_dim of at most 128"),
        ((128, 100), {}, "value_dim of at most 128 that 8 divides"),
        ((64, 64), {"conv_size": 9}, "conv_size of at most 8"),
    ],
)
def test_refusals(sizes, options, reason):
    with pytest.raises(NoBackendError, match=reason):
        gp.select(gp.DeltaNetSpec(1, 1, *sizes, **options), "sm90", "triton")
