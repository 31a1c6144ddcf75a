"""The search for writes to a running `wgmma`'s registers, and the wait that prevents them."""

import json

import pytest

import glowplug as gp
from glowplug.backends.triton import weighted
from glowplug.backends.triton.tables import built_in_table
from glowplug.jit import compiler, sass, toolchain
from glowplug.jit.hazards import wgmma_hazards
from glowplug.jit.instructions import parse_listing
from glowplug.jit.runtime import offline_runtime
from glowplug.ops.limits import Limits
from glowplug.tuning.fit import FitTrial
from glowplug.tuning.timing import Budget

pytestmark = pytest.mark.triton_version

SM90 = gp.Target.parse("sm90")
# The accumulator is R24 to R31, and the left operand R4 to R7.
PRODUCT = "HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0"
OTHER_PRODUCT = "HGMMA.64x16x16.F32.BF16 R40, R8, gdesc[UR4], R40, gsb0"
WAIT, WAIT_FOR_OLDER = (f"WARPGROUP.DEPBAR.LE gsb0, {pending:#x}" for pending in (0, 1))


def hazards_of(*lines):
    """Line `i` is at address `0x10 * i`."""
    listing = "\n".join(f"/*{16 * i:04x}*/ {line} ;" for i, line in enumerate([*lines, "EXIT"]))
    return list(wgmma_hazards(parse_listing(listing)))


@pytest.mark.parametrize("hints", ["", "  ?trans6", "   &req={0,1} &wr=0x2   ?WAIT15_END_GROUP"])
def test_scheduling_hints_are_no_operands(hints):
    listing = f"/*0610*/ @!P0 BRA P1, 0x19d0{hints} ;\n/*0620*/ EXIT{hints};"
    branch, end = parse_listing(listing)
    assert (branch.guard, branch.operands, branch.target) == ("@!P0", ("P1", "0x19d0"), 0x19D0)
    assert (end.opcode, end.operands) == ("EXIT", ("",))


@pytest.mark.parametrize(
    ("lines", "finding"),
    [
        ([PRODUCT, "MOV R7, RZ", WAIT], "R7, in the left operand"),
        ([PRODUCT, "FADD R31, R1, R2", WAIT], "R31, in the accumulator"),
        ([PRODUCT, "LDS.64 R3, [R1]", WAIT], "R4, in the left operand"),
        ([PRODUCT, "LDSM.16.M88.4 R1, [R0]", WAIT], "R4, in the left operand"),
        ([PRODUCT, "LOP3.LUT P0, R5, R1, R2, RZ, 0xc0, !PT", WAIT], "R5, in the left operand"),
        ([PRODUCT, WAIT_FOR_OLDER, "MOV R4, RZ"], "R4, in the left operand"),
        ([PRODUCT, f"@P0 {WAIT}", "MOV R4, RZ"], "R4, in the left operand"),
        ([PRODUCT, "@P0 BRA 0x30", WAIT, "MOV R4, RZ"], "R4, in the left operand"),
        (["MOV R4, RZ", PRODUCT, WAIT_FOR_OLDER, "@P0 BRA 0x0", WAIT], "R4, in the left operand"),
        ([PRODUCT.removesuffix(", gsb0"), WAIT, "MOV R4, RZ"], "R4, in the left operand"),
    ],
)
def test_a_write_before_the_wait_is_found(lines, finding):
    (found,) = hazards_of(*lines)
    assert f"writes {finding}" in found


@pytest.mark.parametrize(
    "lines",
    [
        [PRODUCT, WAIT, "MOV R4, RZ"],
        [PRODUCT, "MOV R3, R4", "MOV R8, RZ", "MOV R32, RZ", "STS [R4], R5", WAIT],
        [PRODUCT, PRODUCT, WAIT],
        [PRODUCT, OTHER_PRODUCT, WAIT_FOR_OLDER, "MOV R4, RZ", WAIT],
        [PRODUCT, "BRA 0x30", "MOV R4, RZ", WAIT],
        ["MOV R4, RZ", PRODUCT, WAIT, "@P0 BRA 0x0"],
    ],
)
def test_safe_code_has_no_finding(lines):
    assert hazards_of(*lines) == []


def plan_for(spec, target=SM90):
    """A new plan, since selection remembers its own."""
    return gp.backends.triton.plan(spec, offline_runtime(target), built_in_table(target.arch))


def waiting(spec, target=SM90):
    binaries = plan_for(spec, target).binaries(Limits())
    return {binary.constants["WAIT_EACH_STEP"] for binary in binaries if "gemm" in binary.name}


@pytest.mark.parametrize(
    ("assembler", "waits"),
    [
        ("Cuda compilation tools, release 12.9, V12.9.86", True),
        ("Cuda compilation tools, release 13.2, V13.2.51", True),
        ("Cuda compilation tools, release 13.3, V13.3.33", False),
        ("Cuda compilation tools, release 14.0, V14.0.1", False),
        ("an assembler that names no release", True),
    ],
)
def test_only_a_faulty_assembler_pays_for_the_wait(monkeypatch, assembler, waits):
    monkeypatch.setattr(toolchain, "_assembler", lambda arch: assembler)
    decoded = gp.GemmSpec(256, 256, format="nvfp4")
    assert waiting(decoded) == waiting(gp.MoeSpec(4, 256, 256, 2, format="mxfp4")) == {waits}
    assert waiting(decoded, gp.Target.parse("sm120")) == {False}
    assert waiting(gp.GemmSpec(256, 256)) == {False}
    assert waiting(gp.GemmSpec(256, 256, format="fp8_channel", activations="quantized")) == {False}


@pytest.fixture
def unsafe_plan(monkeypatch):
    """A plan that leaves out the wait."""
    if not toolchain.reuses_wgmma_registers(90):
        pytest.skip("this Triton's assembler does not have the fault")
    with monkeypatch.context() as patch:
        patch.setattr(weighted, "reuses_wgmma_registers", lambda arch: False)
        return plan_for(gp.GemmSpec(256, 256, format="nvfp4"))


@pytest.mark.slow
def test_without_the_wait_the_assembler_makes_the_fault(unsafe_plan, tmp_path):
    trial = FitTrial(SM90, tmp_path, 1, Budget(None))
    plans = unsafe_plan, plan_for(unsafe_plan.spec)
    assert trial.why_unfit(plans) == ["overwrites an operand of a running wgmma", None]
    # So a cache or a bundle that holds the one cannot supply the other.
    unsafe, safe = (compiler.recipe_for(plan.binaries(Limits(1))[0], SM90) for plan in plans)
    assert unsafe.key != safe.key


@pytest.mark.full
def test_inspect_names_an_unsafe_binary_and_fails(glowplug, monkeypatch):
    listing = sass._listing

    def with_no_waits(cubin):
        return listing(cubin).replace("WARPGROUP.DEPBAR.LE", "NOP")

    monkeypatch.setattr(sass, "_listing", with_no_waits)
    command = "inspect", "llama-3.1-8b", "--quantize", "nvfp4", "--target", "h100"
    status, out, err = glowplug(*command, "--max-tokens", 1, "--json")
    unsafe = [each["name"] for each in json.loads(out)["binaries"] if each["wgmma_hazards"]]
    assert status == 1
    assert [name.partition("[")[0] for name in unsafe] == ["gemm", "joined_gemm", "gated_gemm"]
    assert f"{unsafe[0]} can give wrong results" in err
    assert "UNSAFE" in glowplug(*command, "--max-tokens", 1)[1]
