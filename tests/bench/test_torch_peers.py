"""What the CPU cannot run of torch's peers: their arguments still pass torch's own checks."""

import pytest
import torch

import glowplug as gp
from glowplug.backends.swizzle import swizzle
from glowplug.bench.cases import Case
from glowplug.bench.machine import BenchGpu, measure_ceilings
from glowplug.bench.peers.base import Unavailable
from glowplug.bench.peers.torch import PEERS
from glowplug.bench.problems import Operands, make_problem
from glowplug.jit.runtime import offline_runtime
from glowplug.tuning.timing import Timing

META = torch.device("meta")


@pytest.mark.parametrize("tokens", [1, 130])
@pytest.mark.parametrize("form", ["fp8_block", "nvfp4"])
def test_scaled_mm_gets_scales_of_the_right_shape(form, tokens):
    spec = gp.GemmSpec(384, 512, format=form, calibrated=form == "nvfp4")
    (peer,) = (peer for peer in PEERS if peer.name == "torch._scaled_mm")
    call = peer.prepare(make_problem(Case(spec, tokens), Operands(META)))
    assert call.finish(call.run()).shape == (tokens, 384)


def test_block_scaling_refuses_a_k_that_cublas_would_misread():
    problem = make_problem(Case(gp.GemmSpec(128, 2880, format="fp8_block"), 4), Operands(META))
    by_block, by_row = (peer for peer in PEERS if peer.name.startswith("torch._scaled_mm"))
    with pytest.raises(Unavailable, match="K blocks in fours"):
        by_block.prepare(problem)
    assert by_row.prepare(problem).run().shape == (4, 128)


def test_scales_are_swizzled_as_cublas_documents():
    scales = torch.randint(1, 256, (2, 200, 10), dtype=torch.uint8)
    for matrix, flat in zip(scales, swizzle(scales).flatten(1), strict=True):
        r, c = torch.meshgrid(torch.arange(200), torch.arange(10), indexing="ij")
        place = (r // 128 * 3 + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
        assert torch.equal(flat[place], matrix)
        assert flat.count_nonzero() == matrix.numel()


@pytest.mark.parametrize(("target", "formats"), [("sm90", 2), ("sm120", 3)])
def test_ceilings(target, formats):
    shapes = []

    def timer(run):
        shapes.append(run().shape)
        return Timing(1000, 1000, 1000)

    ceilings = measure_ceilings(BenchGpu(META, offline_runtime(gp.Target.parse(target)), timer))
    assert shapes == [(2**28,), (2**28,), *[(8192, 8192)] * formats]
    assert ceilings.bandwidth == 2**31 * 1000
    assert set(ceilings.matmul.values()) == {2 * 8192**3 * 1000}
    assert ("mxfp8" in ceilings.matmul, "mxfp4" in ceilings.matmul) == (True, formats == 3)
