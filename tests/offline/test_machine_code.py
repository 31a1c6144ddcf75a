"""Every variant builds for every target, fits, and is made of the intended instructions."""

from functools import cache

import pytest

import glowplug as gp
from glowplug.backends.units import Limits
from glowplug.jit import compiler
from glowplug.jit.sass import disassemble
from tests.support import BF16, FORMATS, FP16, TARGETS, pairwise

SHARED_LIMIT = {"sm89": 101376, "sm90": 232448, "sm100": 232448, "sm120": 101376, "sm121": 101376}
WEIGHT_BYTES = {"bf16": 2, "fp8_block": 1, "nvfp4": 0.5}


@cache
def machine_code(binary, target):
    build = compiler.build(binary, gp.Target.parse(target))
    assert build.cubin.startswith(b"\x7fELF")
    return build, disassemble(build.cubin)


def binaries(spec, target):
    return dict.fromkeys(gp.select(spec, target, "triton").plan.binaries(Limits(2**30)))


def faults(binary, target):
    """Yield each way in which a binary falls short."""
    build, code = machine_code(binary, target)
    constants = binary.constants
    if build.shared_bytes > SHARED_LIMIT[target]:
        yield f"{build.shared_bytes} bytes of shared memory"
    if code.spill_bytes > 128 or code.loop_spills:
        yield f"{code.spill_bytes} bytes spilled, {code.loop_spills} accesses in the loop"
    if any(opcode.startswith("F2F") and ".RZ" in opcode for opcode in code.opcodes):
        yield "a conversion truncates, which the interpreter would not show"
    if "BLOCK_M" not in constants:
        return
    if not code.main_loop:
        yield "no tensor-core loop"
    if target == "sm90" and constants["BLOCK_M"] >= 64 and not all("GMMA" in m for m in code.mma):
        yield f"{code.mma} instead of wgmma"
    # A loop waits at most once for each of its two products. More means that ptxas gave up.
    if code.drains > 2 * len(code.loops):
        yield f"wgmma is serialised: {code.drains} full waits"
    if not code.pipelined:
        yield "a load in the main loop is not pipelined"
    if "FORMAT" in constants:
        yield from weight_faults(binary, target, code)
    elif code.loop_load_bytes.get(16, 0) * 16 * 32 * binary.warps < (
        4 * constants["BLOCK_N"] * constants["BLOCK_D"]
    ):
        yield f"narrow loads of keys: {code.loop_load_bytes}"


def weight_faults(binary, target, code):
    constants, pointers = binary.constants, binary.pointers
    weights = constants["BLOCK_N"] * constants["BLOCK_K"] * (2 if pointers.get("up_ptr") else 1)
    tile = weights * WEIGHT_BYTES[constants["FORMAT"]]
    x_bytes = WEIGHT_BYTES[constants["FORMAT"]] if pointers["x_scale_ptr"] else 2
    x_tile = constants["BLOCK_M"] * constants["BLOCK_K"] * x_bytes
    # Wide loads must cover the weights beyond the activations, unless those are too few to be wide.
    per_load = 16 * 32 * binary.warps
    needed = tile // per_load + x_tile // per_load
    if tile < per_load or code.loop_load_bytes.get(16, 0) < needed:
        yield f"narrow loads of weights: {code.loop_load_bytes}"
    if pointers["x_scale_ptr"]:
        marks = ("E2M1", "UTCOMMA") if constants["FORMAT"] == "nvfp4" else ("E4M3", "UTCQMMA")
        if not all(any(mark in opcode for mark in marks) for opcode in code.mma):
            yield f"{code.mma} does not take packed operands"


def check(specs, target):
    wanted = dict.fromkeys(binary for spec in specs for binary in binaries(spec, target))
    found = [f"{binary}: {fault}" for binary in wanted for fault in faults(binary, target)]
    assert not found, "\n".join(found)


def weighted_specs(k=4096, **options):
    return [
        spec
        for activations in ("a16", "quantized")
        for spec in (
            gp.GemmSpec(4096, k, activations=activations, **options),
            gp.MoeSpec(128, k, 768, 8, activations=activations, **options),
        )
    ]


@pytest.mark.parametrize(("target", "form", "dtype"), pairwise(TARGETS, FORMATS, (BF16, FP16)))
def test_gemm_and_moe(target, form, dtype):
    check(weighted_specs(format=form, dtype=dtype), target)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "options",
    [
        {"format": "bf16", "k": 2896},
        {"format": "fp8_block", "k": 2896},
        {"format": "fp8_block", "row_scales": True},
        {"format": "fp8_block", "k": 2896, "row_scales": True},
        {"format": "nvfp4", "k": 2896, "calibrated": True},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_gemm_and_moe_with_ragged_k_row_scales_and_stored_scales(options, target, dtype):
    check(weighted_specs(dtype=dtype, **options), target)


@pytest.mark.parametrize(
    ("target", "head_dim", "page_size", "dtype"),
    pairwise(TARGETS, (64, 96, 128, 256), (16, 32, 64, 256), (BF16, FP16)),
)
def test_attention(target, head_dim, page_size, dtype):
    check([gp.AttentionSpec(32, 4, head_dim, page_size=page_size, dtype=dtype)], target)


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("group", [1, 7, 32])
def test_attention_group_sizes(target, head_dim, group):
    check([gp.AttentionSpec(2 * group, 2, head_dim, page_size=128)], target)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("form", "limit"), [("nvfp4", 7), ("fp8_block", 5)])
def test_decode_cost_on_hopper(form, limit, dtype):
    plan = gp.select(gp.GemmSpec(8192, 8192, format=form, dtype=dtype), "sm90").plan
    binary = plan.binaries(Limits(16))[0]
    weights = binary.constants["BLOCK_N"] * binary.constants["BLOCK_K"]
    instructions = len(machine_code(binary, "sm90")[1].main_loop) * 32 * binary.warps
    assert 1 < instructions / weights <= limit


@pytest.mark.parametrize("arch", [120, 121])
def test_nvfp4_prefill_is_block_scaled(arch):
    selection = gp.select(gp.GemmSpec(4096, 4096, format="nvfp4", calibrated=True), f"sm{arch}")
    build, code = machine_code(selection.plan.binaries(Limits())[-1], f"sm{arch}")
    assert any(".SF." in opcode for opcode in code.mma)
    assert selection.routes[-1].activations == "quantized"
    assert build.cubin[49] == arch, "the ELF header names another architecture"


def test_where_triton_cannot_build_a_native_path_selection_says_so():
    selection = gp.select(gp.MoeSpec(128, 4096, 768, 8, format="nvfp4", calibrated=True), "sm100")
    native = compiler.triton_version() >= (3, 8)
    assert native == (selection.routes[-1].product == "nvfp4")
    assert native != any("cannot build its block-scaled MMA" in note for note in selection.notes)
