"""The kernel's helpers for dependent launch, and the switch that turns it on."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from triton.runtime.errors import InterpreterError

import glowplug as gp
from glowplug.jit import compiler, sass
from glowplug.jit.dependent import dependent_launches, has_dependent_launch, launch_mode
from glowplug.jit.hazards import grid_wait_hazards
from glowplug.jit.instructions import parse_listing
from glowplug.jit.runtime import offline_runtime, runtime_for
from tests.jit.dependent_kernels import run_scale, scale_binary
from tests.support import INTERPRETING

pytestmark = pytest.mark.triton_version
only_interpreted = pytest.mark.skipif(not INTERPRETING, reason="tests the interpreter's checks")


@pytest.mark.parametrize(
    ("name", "expected"), [("sm80", False), ("sm89", False), ("sm90", True), ("sm121", True)]
)
def test_the_constexpr_follows_the_gpu_and_not_the_switch(name, expected):
    runtime = offline_runtime(gp.Target.parse(name))
    for enabled in (False, True):
        with dependent_launches(enabled):
            assert has_dependent_launch(runtime) is expected


def test_the_switch_nests_and_holds_for_one_thread():
    with suppress(ZeroDivisionError), dependent_launches(True):
        with dependent_launches(False):
            assert not launch_mode.dependent
        assert launch_mode.dependent
        with ThreadPoolExecutor(1) as pool:
            assert not pool.submit(lambda: launch_mode.dependent).result()
        raise ZeroDivisionError
    assert not launch_mode.dependent


@pytest.mark.parametrize("name", ["sm90", "sm120"])
def test_the_machine_code_prefetches_then_waits_then_loads(name):
    cubin = compiler.build(scale_binary(), gp.Target.parse(name)).cubin
    # The prefetch, the wait and the signal to the next kernel come first.
    expected = ["UBLKPF", "ACQBULK", "PREEXIT", "LDG", "LDG", "STG"]
    names = [opcode.partition(".")[0] for opcode in sass.disassemble(cubin).opcodes]
    assert [each for each in names if each in expected] == expected


@pytest.mark.parametrize(
    ("mistake", "found"), [(None, []), ("load", ["LDG"]), ("store", ["STG"]), ("return", ["EXIT"])]
)
def test_work_before_the_wait_is_found_in_machine_code(mistake, found):
    build = compiler.build(scale_binary(mistake=mistake), gp.Target.parse("sm90"))
    lines = sass.disassemble(build.cubin).before_grid_wait
    assert [re.search("LDG|STG|EXIT", line)[0] for line in lines] == found


def test_a_branch_around_the_wait_is_found_in_machine_code():
    lines = ["@P0 BRA 0x20", "ACQBULK", "LDG.E R4, desc[UR4][R4.64]", "ACQBULK", "EXIT"]
    listing = "\n".join(f"/*{16 * i:04x}*/ {line} ;" for i, line in enumerate(lines))
    (hazard,) = grid_wait_hazards(parse_listing(listing))
    assert "LDG.E R4" in hazard


@pytest.mark.parametrize(("trap", "num_hazards"), [("BPT.TRAP 0x1", 0), ("@P1 BPT.TRAP 0x1", 1)])
def test_nothing_runs_after_a_trap(trap, num_hazards):
    lines = ["@P0 BRA 0x30", "ACQBULK", "EXIT", trap, "EXIT"]
    listing = "\n".join(f"/*{16 * i:04x}*/ {line} ;" for i, line in enumerate(lines))
    assert len(list(grid_wait_hazards(parse_listing(listing)))) == num_hazards


@pytest.mark.kernel
@pytest.mark.simulated
@pytest.mark.parametrize("target", ["sm89", "sm90", "sm120"])
def test_any_range_may_be_prefetched(device):
    runtime = runtime_for(device)
    binary = scale_binary(has_dependent_launch(runtime))
    # Neither end of the weight is aligned.
    x, weight = torch.randn(301, device=device), torch.randn(302, device=device)[1:]
    for prefetch in [(0, 1204), (5, 3), (-99, 2**40), (1200, 64), (2**40, 64), (64, -16), (0, 0)]:
        assert torch.equal(run_scale(runtime, binary, x, weight, prefetch), x * weight)


@pytest.mark.kernel
@only_interpreted
@pytest.mark.parametrize(
    ("mistake", "size", "verb"),
    [
        ("load", 9, "loads"),
        ("store", 9, "stores"),
        ("return", 200, "ends"),
        ("return", 300, "ends"),
    ],
)
def test_the_interpreter_refuses_work_before_the_wait(device, mistake, size, verb):
    runtime, x = runtime_for(device), torch.randn(size)
    with pytest.raises(
        (InterpreterError, RuntimeError), match=f"a program {verb} before wait_for_inputs"
    ):
        run_scale(runtime, scale_binary(mistake=mistake), x, x)
    # The rule holds only where PDL is true, and does not outlast the failed launch.
    run_scale(runtime, scale_binary(pdl=False, mistake=mistake), x, x)


@pytest.mark.kernel
@only_interpreted
def test_the_interpreter_refuses_a_prefetch_outside_the_tensor(device):
    x = torch.randn(64)
    with pytest.raises(InterpreterError, match="outside its tensors"):
        run_scale(runtime_for(device), scale_binary(), x, x, (0, 512), weight_bytes=512)
