"""Every variant builds for every target, fits, and is made of the intended instructions."""

from functools import cache

import pytest

import glowplug as gp
from glowplug.jit import compiler
from glowplug.jit.sass import disassemble
from glowplug.jit.toolchain import triton_version
from glowplug.ops.limits import Limits
from tests.support import BF16, FORMATS, FP16, TARGETS, pairwise

pytestmark = pytest.mark.triton_version

SHARED_LIMIT = {
    "sm80": 166912,
    "sm89": 101376,
    "sm90": 232448,
    "sm100": 232448,
    "sm120": 101376,
    "sm121": 101376,
}
WEIGHT_BYTES = dict.fromkeys(FORMATS, 1) | {"bf16": 2, "nvfp4": 0.5, "mxfp4": 0.5, "int4": 0.5}
OPS, ACTIVATIONS = ("gemm", "moe"), ("a16", "quantized")


@cache
def machine_code(binary, target):
    build = compiler.build(binary, gp.Target.parse(target))
    assert build.cubin.startswith(b"\x7fELF")
    return build, disassemble(build.cubin)


def binaries(spec, target):
    return dict.fromkeys(gp.select(spec, target, "triton").plan.binaries(Limits(2**30)))


def has_barrier_before_pipeline(code):
    """Whether a barrier lies between a prologue's last store and the pipeline's first load.

    The simulator does not see races through global memory.
    """
    opcodes = [op.partition(".")[0] for op in code.opcodes]
    prologue = [op for op in opcodes[: opcodes.index("LDGSTS")] if op in ("STG", "BAR")]
    return "STG" in prologue and prologue[-1] == "BAR"


def faults(binary, target):
    """Yield each way in which a binary falls short."""
    try:
        build, code = machine_code(binary, target)
    except compiler.TooLargeError as error:
        yield str(error).rpartition("] ")[2]
        return
    constants = binary.constants
    if build.shared_bytes > SHARED_LIMIT[target]:
        yield f"{build.shared_bytes} bytes of shared memory"
    if code.spill_bytes > 128 or code.loop_spills:
        yield f"{code.spill_bytes} bytes spilled, {code.loop_spills} accesses in the loop"
    if any(opcode.startswith("F2F") and ".RZ" in opcode for opcode in code.opcodes):
        yield "a conversion truncates, which the interpreter would not show"
    yield from code.hazards[:1]
    if code.has_grid_wait != bool(constants.get("PDL")):
        yield "its PDL says one thing about waiting for its inputs, and its code the other"
    yield from code.before_grid_wait[:1]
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
        2 * cache_dtype(binary).itemsize * constants["BLOCK_N"] * constants["BLOCK_D"]
    ):
        yield f"narrow loads of keys: {code.loop_load_bytes}"


def cache_dtype(binary):
    """In `rope_attention`, `k_ptr` is the new keys and not the cache."""
    return binary.pointers["k_cache_ptr" if "k_cache_ptr" in binary.pointers else "k_ptr"]


def weight_faults(binary, target, code):
    constants, pointers = binary.constants, binary.pointers
    weights = constants["BLOCK_N"] * constants["BLOCK_K"] * (2 if pointers.get("up_ptr") else 1)
    tile = weights * WEIGHT_BYTES[constants["FORMAT"]]
    packed = pointers["x_ptr"].itemsize == 1
    x_bytes = WEIGHT_BYTES[constants["FORMAT"]] if packed else 2
    x_tile = constants["BLOCK_M"] * constants["BLOCK_K"] * x_bytes
    if constants["WGMMA_ORDER"] and constants["BLOCK_N"] < 64 and not packed:
        # These activations are loaded in the weights' order, in pairs.
        x_tile = 0
    # Wide loads must cover the weights beyond the activations, unless those are too few to be wide.
    per_load = 16 * 32 * binary.warps
    needed = tile // per_load + x_tile // per_load
    if tile < per_load or code.loop_load_bytes.get(16, 0) < needed:
        yield f"narrow loads of weights: {code.loop_load_bytes}"
    if not packed and target != "sm100" and any(op.startswith("STS") for op in code.main_loop):
        yield "decoded weights pass through shared memory"
    if packed:
        marks = ("E2M1", "UTCOMMA") if x_bytes == 0.5 else ("E4M3", "UTCQMMA")
        if not all(any(mark in opcode for mark in marks) for opcode in code.mma):
            yield f"{code.mma} does not take packed operands"
        # Plain FP8 too, since its own instruction has half the rate there.
        if target in ("sm120", "sm121") and not all(".SF." in m for m in code.mma):
            yield f"{code.mma} is not block-scaled"


def check(specs, target):
    wanted = dict.fromkeys(binary for spec in specs for binary in binaries(spec, target))
    found = [f"{binary}: {fault}" for binary in wanted for fault in faults(binary, target)]
    assert not found, "\n".join(found)


def weighted_spec(op, k=4096, **options):
    if op == "gemm":
        return gp.GemmSpec(4096, k, **options)
    return gp.MoeSpec(128, k, 768, 8, **options)


# An MoE takes twice as long to build as a GEMM, so each of the two main targets has one.
QUICK_MOE = {("sm90", "nvfp4", "a16"), ("sm120", "mxfp8", "quantized")}


def quick(target, form, dtype, op, activations):
    """Every format on the two main targets, and one on each of the others."""
    if op == "moe" and (target, form, activations) not in QUICK_MOE:
        return False
    # The block-scaled path must be among them.
    if (target, form, activations) == ("sm120", "nvfp4", "a16"):
        return False
    others = {"sm89": "nvfp4", "sm100": "fp8_block", "sm121": "mxfp8"}
    return others.get(target, form) == form and (dtype == BF16) == (target in ("sm90", "sm120"))


@pytest.mark.parametrize(
    ("target", "form", "dtype", "op", "activations"),
    pairwise(TARGETS, FORMATS, (BF16, FP16), OPS, ACTIVATIONS, quick=quick),
)
def test_gemm_and_moe(target, form, dtype, op, activations):
    check([weighted_spec(op, format=form, dtype=dtype, activations=activations)], target)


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
        {"format": "fp8_tensor", "k": 2896, "calibrated": True},
        {"format": "mxfp8", "k": 2912},
        {"format": "mxfp4", "k": 2912},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_gemm_and_moe_with_ragged_k_row_scales_and_stored_scales(options, target, dtype):
    specs = [
        weighted_spec(op, dtype=dtype, activations=activations, **options)
        for op in OPS
        for activations in ACTIVATIONS
    ]
    check(specs, target)


# Each head size once, and the largest on the target with the least shared memory.
QUICK_ATTENTION = {
    ("sm90", 64, 16, FP16),
    ("sm90", 128, 64, BF16),
    ("sm120", 96, 16, BF16),
    ("sm120", 256, 64, FP16),
}


@pytest.mark.parametrize(
    ("target", "head_dim", "page_size", "dtype"),
    pairwise(
        TARGETS,
        (64, 96, 128, 256),
        (16, 32, 64, 256),
        (BF16, FP16),
        quick=lambda *case: case in QUICK_ATTENTION,
    ),
)
def test_attention(target, head_dim, page_size, dtype):
    check([gp.AttentionSpec(32, 4, head_dim, page_size=page_size, dtype=dtype)], target)


ATTENTION_FEATURES = {
    "fp8": gp.AttentionSpec(32, 8, 128, kv_dtype="fp8"),
    "gpt-oss": gp.AttentionSpec(64, 8, 64, window=128, sinks=True),
    "gemma": gp.AttentionSpec(16, 8, 256, window=4096, softcap=50.0),
    "fp8-64": gp.AttentionSpec(64, 8, 64, kv_dtype="fp8", window=128, sinks=True, page_size=16),
    "fp8-256": gp.AttentionSpec(16, 8, 256, kv_dtype="fp8", window=1024, dtype=FP16),
    "window": gp.AttentionSpec(32, 4, 128, window=4096, page_size=16),
}
MOE_FEATURES = {
    "gpt-oss": gp.MoeSpec(32, 2880, 2880, 4, "swigluoai", format="mxfp4", bias=True),
    "relu2": gp.MoeSpec(
        64, 2688, 1856, 6, "relu2", format="nvfp4", calibrated=True, global_experts=128
    ),
    "gelu": gp.MoeSpec(128, 2816, 704, 8, "gelu", format="fp8_block", bias=True),
    "gelu_tanh": gp.MoeSpec(128, 2816, 704, 8, "gelu_tanh"),
}


@pytest.mark.parametrize(
    ("target", "name"),
    pairwise(
        TARGETS, ATTENTION_FEATURES, quick=lambda t, name: t == "sm120" and name in ("fp8", "gemma")
    ),
)
@pytest.mark.slow
def test_attention_features(target, name):
    check([ATTENTION_FEATURES[name]], target)


@pytest.mark.parametrize(
    ("target", "name"),
    pairwise(TARGETS, MOE_FEATURES, quick=lambda *case: case == ("sm90", "gpt-oss")),
)
@pytest.mark.slow
def test_moe_features(target, name):
    check([MOE_FEATURES[name]], target)


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("group", [1, 7, 32])
def test_attention_group_sizes(target, head_dim, group):
    check([gp.AttentionSpec(2 * group, 2, head_dim, page_size=128)], target)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(FP16, marks=pytest.mark.full)], ids=str)
# FP8's `mma.sync` loop has more instructions than a `wgmma` one, and is faster on an H100.
@pytest.mark.parametrize(
    ("form", "limit"), [(form, 7 if "fp4" in form else 5.5) for form in FORMATS[1:]]
)
def test_decode_cost_on_hopper(form, limit, dtype):
    plan = gp.select(gp.GemmSpec(8192, 8192, format=form, dtype=dtype), "sm90").plan
    binary = plan.binaries(Limits(16))[0]
    weights = binary.constants["BLOCK_N"] * binary.constants["BLOCK_K"]
    instructions = len(machine_code(binary, "sm90")[1].main_loop) * 32 * binary.warps
    assert 1 < instructions / weights <= limit


@pytest.mark.parametrize("arch", [120, 121])
def test_nvfp4_prefill_is_block_scaled(arch):
    selection = gp.select(
        gp.GemmSpec(4096, 4096, format="nvfp4", calibrated=True), f"sm{arch}", "triton"
    )
    build, code = machine_code(selection.plan.binaries(Limits())[-1], f"sm{arch}")
    assert any(".SF." in opcode for opcode in code.mma)
    assert selection.routes[-1].activations == "quantized"
    assert build.cubin[49] == arch, "the ELF header names another architecture"


def test_where_triton_cannot_build_a_native_path_selection_says_so():
    selection = gp.select(gp.MoeSpec(128, 4096, 768, 8, format="nvfp4", calibrated=True), "sm100")
    native = triton_version() >= (3, 8)
    assert native == (selection.routes[-1].product == "nvfp4")
    assert native != any("cannot build its block-scaled MMA" in note for note in selection.notes)
