"""The simulator fails a kernel that does anything but prefetch before its wait."""

import pytest
import torch

import glowplug as gp
from tests.jit.dependent_kernels import run_scale, scale_binary
from tests.simulator import errors
from tests.simulator.planting import Fault
from tests.simulator.runtime import SimulatedRuntime

pytestmark = [pytest.mark.simulator, pytest.mark.simulated]

WAIT = r"griddepcontrol\.wait;"


def run(size=300, fault=None, mistake=None, **options):
    runtime = SimulatedRuntime(gp.Target.parse("sm120"), edit=fault)
    x, weight = torch.randn(2, size).unbind()
    out = run_scale(runtime, scale_binary(mistake=mistake), x, weight, **options)
    assert torch.equal(out, x * weight)
    return runtime


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("load", "reads global memory before its griddepcontrol.wait"),
        ("store", "writes global memory before its griddepcontrol.wait"),
        ("return", "returns before its griddepcontrol.wait"),
        ("no wait", "is true, but it has no griddepcontrol.wait"),
    ],
)
def test_a_mistake_in_the_source_is_caught(mistake, message):
    with pytest.raises(errors.BeforeGridWait, match=message):
        run(mistake=mistake)


def test_an_asynchronous_copy_before_the_wait_is_caught():
    early_copy = """{
        .reg .b64 source; .reg .b32 to;
        ld.param.u64 source, [scale_param_0]; mov.u32 to, global_smem;
        cp.async.cg.shared.global [to], [source], 16;
    }"""
    with pytest.raises(errors.BeforeGridWait, match="copies from global memory before"):
        run(fault=Fault("scale", WAIT, early_copy + r"\g<0>"))


@pytest.mark.parametrize("index", ["%tid.x", "%ctaid.x"])
def test_one_thread_or_block_that_skips_the_wait_is_caught(index):
    def wait_unless(number):
        guarded = rf"{{ .reg .pred waits; setp.ne.u32 waits, {index}, {number}; @waits \g<0> }}"
        return Fault("scale", WAIT, guarded)

    run(fault=wait_unless(999))
    with pytest.raises(errors.BeforeGridWait, match="reads global memory"):
        run(fault=wait_unless(2))


def test_a_prefetch_outside_its_tensor_is_caught():
    with pytest.raises(errors.OutOfBounds, match="1216 bytes at offset 0 of weight_ptr"):
        run(prefetch=(0, 1216), weight_bytes=1216)


def test_a_misaligned_prefetch_is_caught():
    fault = Fault("scale", r"(prefetch\.L2\.global \[%rd\d+)\]", r"\1 + 4]")
    with pytest.raises(errors.Misaligned, match="4 past a multiple of 16"):
        run(fault=fault)


@pytest.mark.parametrize(
    ("size", "prefetch", "expected"),
    [
        (128, (32, 64), range(32, 96)),
        (128, (33, 64), range(48, 96)),
        (128, (-32, 64), range(32)),
        (128, (496, 2**40), range(496, 512)),
        (128, (512, 64), None),
        (128, (64, 0), None),
        (2**17, (16, 2**19), range(16, 16 + 2**18)),
    ],
)
def test_each_program_prefetches_its_range_once_cut_to_the_tensor(size, prefetch, expected):
    per_program = [] if expected is None else [("weight_ptr", expected)]
    assert run(size, prefetch=prefetch).prefetched == per_program * (size // 128)
