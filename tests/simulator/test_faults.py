"""Each check of the simulator catches a fault that is planted in a real kernel's PTX."""

from dataclasses import replace

import pytest

import glowplug as gp
from glowplug.jit.runtime import standing_in
from glowplug.ops.gemm import reference
from tests.decoder.support import DESIGNS, make_block, run_in_steps
from tests.simulator import errors
from tests.simulator.comparing import comparing
from tests.simulator.planting import SWAPPED_MMA_OPERANDS, Fault
from tests.simulator.runtime import SimulatedRuntime, simulating
from tests.support import BF16, Batch, PoisonedMemory, assert_rows_close, uneven, weight

pytestmark = [pytest.mark.simulator, pytest.mark.simulated]

_STORE_ADDRESS = r"(st\.global\S+\s+\[\s*%rd\d+)[^\]]*\]"
# By name: the target, the fault, the error, and what its message must say.
FAULTS = {
    "unknown instruction": (
        "sm120",
        Fault("gemm", r"\bret;", "nanosleep.u32 10; ret;"),
        errors.Unsupported,
        "nanosleep.u32 is not simulated",
    ),
    "store past the end": (
        "sm120",
        Fault("gemm", _STORE_ADDRESS, r"\1 + 16]"),
        errors.OutOfBounds,
        "16 bytes at offset 384 of out_ptr, which has 384 bytes",
    ),
    "misaligned store": (
        "sm120",
        Fault("gemm", _STORE_ADDRESS, r"\1 + 2]"),
        errors.Misaligned,
        "16 bytes at an address that is 2 past",
    ),
    "no wait for cp.async": (
        "sm120",
        Fault("gemm", r"cp\.async\.wait_group\s+\d+;", ""),
        errors.MissingWait,
        "before its cp.async has been waited for",
    ),
    "no barrier": (
        "sm120",
        Fault("gemm", r"(cp\.async\.wait_group\s+\d+;[^;]*?)bar(rier)?\.sync[^;]*;", r"\1", 1),
        errors.MissingBarrier,
        "reads what another warp wrote",
    ),
    "no store": (
        "sm120",
        Fault("gemm", r"(@%p\d+\s+)?st\.global[^;]*;", ""),
        errors.UnwrittenOutput,
        "no kernel wrote 192 of the 192 elements",
    ),
    "no wait for wgmma": (
        "sm90",
        Fault("gemm", r"wgmma\.wait_group[^;]*;", ""),
        errors.MissingWait,
        "wgmma",
    ),
    "no fence for wgmma": (
        "sm90",
        Fault("gemm", r"wgmma\.fence[^;]*;", ""),
        errors.MissingFence,
        "no wgmma.fence",
    ),
}


def runtime_with(fault, target):
    # With one SM, K is not split, and the GEMM itself writes the result.
    return SimulatedRuntime(replace(gp.Target.parse(target), sm_count=1), edit=fault)


def small_gemm():
    """Return the result of a 3 x 64 GEMM, and the reference's."""
    w, x = weight("bf16", 64, 256), uneven(3, 256, dtype=BF16)
    return gp.Linear(w, backend="triton")(x), reference(x, w)


@pytest.mark.parametrize("target", ["sm90", "sm120"])
def test_the_kernel_passes_with_no_fault(target):
    with simulating(runtime_with(None, target)):
        assert_rows_close(*small_gemm())


@pytest.mark.parametrize(("target", "fault", "error", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_raises_its_own_error(target, fault, error, message):
    with simulating(runtime_with(fault, target)), pytest.raises(error, match=message):
        small_gemm()


def step_a_block(name, tokens):
    design = replace(DESIGNS[name], hidden=128, heads=1, kv_heads=1, width=128)
    x = uneven(tokens, design.hidden, dtype=design.dtype)
    run_in_steps(design, [make_block(design, "triton")], None, [x], [(tokens,)])


@pytest.mark.parametrize(
    ("kernel", "name", "tokens"),
    [
        ("add_norm", "llama", 3),
        pytest.param("joined_gemm", "llama", 3, marks=pytest.mark.full),
        pytest.param("norm_rope", "llama", 3, marks=pytest.mark.full),
        pytest.param("rope_attention", "llama", 1, marks=pytest.mark.full),
        pytest.param("gated_gemm", "llama", 1, marks=pytest.mark.full),
        pytest.param("route_tokens", "qwen3-moe", 1, marks=pytest.mark.full),
    ],
)
def test_a_fused_blocks_kernel_must_write_its_result(kernel, name, tokens):
    no_store = Fault(kernel, r"(@%p\d+\s+)?st\.global[^;]*;", "")
    with simulating(runtime_with(no_store, "sm120")), pytest.raises(errors.UnwrittenOutput):
        step_a_block(name, tokens)


def test_an_error_names_the_source_line_and_the_binary():
    target, fault, error, _ = FAULTS["misaligned store"]
    with simulating(runtime_with(fault, target)), pytest.raises(error) as raised:
        small_gemm()
    raised.match(r"in gemm, at `.*st\.global.*` from \w+\.py:\d+")
    assert raised.value.__notes__[0].startswith("in the launch of gemm[bf16")


def test_operands_in_the_wrong_order_give_wrong_values():
    with simulating(runtime_with(SWAPPED_MMA_OPERANDS, "sm120")):
        actual, expected = small_gemm()
    with pytest.raises(AssertionError, match="is off by"):
        assert_rows_close(actual, expected, tolerance=0.5)


@pytest.mark.parametrize(
    ("fault", "agrees"),
    [(None, True), (SWAPPED_MMA_OPERANDS, False), (FAULTS["no store"][1], False)],
    ids=["no fault", "wrong values", "no store"],
)
def test_the_comparison_with_a_gpu_notices_a_difference(fault, agrees):
    """A second simulator plays the GPU."""
    gpu = runtime_with(fault, "sm120")
    with standing_in(gpu, "cpu"), PoisonedMemory(), comparing(gpu) as comparisons:
        actual, _ = small_gemm()
    [output] = [each for each in comparisons if each.argument == "out_ptr"]
    assert output.elements == actual.numel()
    assert (output.too_far == 0) == agrees
    assert (output.equal_bits == output.elements) == agrees


@pytest.mark.full
def test_the_comparison_skips_an_output_that_only_views_the_other():
    gpu = runtime_with(None, "sm120")
    with standing_in(gpu, "cpu"), PoisonedMemory(), comparing(gpu) as comparisons:
        step_a_block("llama", tokens=3)
    assert {each.argument for each in comparisons if "gemm" in each.kernel} == {"out_ptr"}


def test_a_split_with_no_keys_hides_no_difference_in_the_others():
    # Only the log-sum-exp is stored one word at a time. Adding 1 leaves an empty split's as it is.
    word_store = r"@%p\d+ st\.global\.b32 \[[^\]]*\], \{ (%r\d+)"
    fault = Fault("attention", word_store, r"add.f32 \1, \1, 0f3F800000; \g<0>")
    gpu = SimulatedRuntime(gp.Target.parse("sm120"), edit=fault)
    with standing_in(gpu, "cpu"), PoisonedMemory(), comparing(gpu) as comparisons:
        layer = gp.PagedAttention(4, 2, 64, backend="triton")
        # The second split holds only the last key, which the first of the two queries does not see.
        layer(*Batch.make(layer.spec, [(2, 65)], width=8).on("cpu"), max_query_len=2)
    [lse] = [each for each in comparisons if each.argument == "lse_ptr"]
    assert lse.equal_bits == lse.elements / 4
    assert lse.too_far == lse.elements - lse.equal_bits
