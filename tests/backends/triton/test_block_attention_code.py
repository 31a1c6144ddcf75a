"""The machine code of the kernels that a fused block's attention adds."""

import itertools

import pytest

import glowplug as gp
from glowplug.backends.triton.rope import NormRope
from glowplug.backends.triton.rope_attention import RopeAttention
from glowplug.backends.triton.splits import MergeQuantize
from tests.backends.triton.test_block_rows_code import reader
from tests.backends.triton.test_fused import RECIPES
from tests.backends.triton.test_machine_code import ATTENTION_FEATURES, faults, machine_code
from tests.support import FP16, TARGETS, pairwise

pytestmark = pytest.mark.triton_version

# A layer, its kind of RoPE, and how many values that rotates.
LAYERS = {
    "qwen3": (gp.AttentionSpec(32, 4, 128), "half", None),
    "phi3": (gp.AttentionSpec(32, 32, 96, page_size=16, dtype=FP16), "half", None),
    "partial": (gp.AttentionSpec(28, 4, 80), "interleaved", 40),
    "no-rope": (gp.AttentionSpec(64, 2, 128), "none", None),
    **{name: (spec, "half", None) for name, spec in ATTENTION_FEATURES.items()},
}
every_layer = pytest.mark.parametrize(
    ("target", "name"), pairwise(TARGETS, LAYERS, quick=lambda *case: case == ("sm90", "qwen3"))
)


def launchers(target, name):
    spec, rope, rotary_dim = LAYERS[name]
    plan = gp.select(spec, target, "triton").plan
    return plan, NormRope(spec, plan.runtime, rope, rotary_dim)


@every_layer
def test_norm_rope_moves_heads_in_vectors(target, name):
    plan, kernel = launchers(target, name)
    assert not list(faults(kernel.binary, target))
    _, code = machine_code(kernel.binary, target)
    assert code.spill_bytes == 0
    # A thread holds 32 values: 4 loads of 16-bit parts, or 8 of float32 parts.
    assert code.load_bytes[16] >= 4 + 8
    stores = {opcode for opcode in code.opcodes if opcode.startswith("STG")}
    assert stores <= {"STG.E.128", "STG.E.64" if plan.spec.fp8_cache else "STG.E.128"}


@every_layer
def test_rope_rounds_its_products_before_it_adds_them(target, name):
    """The assembler would fuse products in 16 bits with their sum, which no simulator shows."""
    plan, kernel = launchers(target, name)
    for binary in kernel.binary, RopeAttention(plan, kernel.recipe).binary:
        _, code = machine_code(binary, target)
        assert not [opcode for opcode in code.opcodes if opcode.startswith("HMUL2")]


@every_layer
def test_the_prologue_leaves_the_main_loop_as_it_was(target, name):
    plan, kernel = launchers(target, name)
    binary = RopeAttention(plan, kernel.recipe).binary
    assert not list(faults(binary, target))
    build, code = machine_code(binary, target)
    plain_build, plain = machine_code(plan.decode_binary, target)
    assert build.shared_bytes <= plain_build.shared_bytes
    assert code.loop_load_bytes == plain.loop_load_bytes
    # The assembler may compute some addresses again in each step.
    assert len(code.main_loop) <= 1.25 * len(plain.main_loop)
    # A barrier lies between the stores of the new key and value, and the first load of any key.
    first_key_load = next(i for i, op in enumerate(code.opcodes) if op.startswith("LDGSTS"))
    before = [op for op in code.opcodes[:first_key_load] if op.startswith(("STG", "BAR"))]
    assert before[-1].startswith("BAR")


@every_layer
def test_the_prologue_keeps_most_of_a_round_of_parts_in_flight(target, name):
    plan, kernel = launchers(target, name)
    _, code = machine_code(RopeAttention(plan, kernel.recipe).binary, target)
    opcodes = [op[:4] for op in code.opcodes if op.startswith(("LDG.", "FADD", "BRA"))]
    runs = [len(list(run)) for op, run in itertools.groupby(opcodes) if op == "LDG."]
    # There is a loop for 16 bits and one for float32. A round of either is 4 parts each of q, k and
    # v. The assembler may hold back a few of those loads, but must not wait for each part in turn.
    assert sorted(runs)[-2] >= 2 * 4


def check_merge(binary, target):
    assert not list(faults(binary, target))
    _, code = machine_code(binary, target)
    # The 16 splits of a round are all asked for before the first is used.
    opcodes = [op for op in code.opcodes if op.startswith(("LDG.E.128", "FFMA", "BRA"))]
    runs = [len(list(run)) for op, run in itertools.groupby(opcodes) if op.startswith("LDG")]
    assert max(runs) >= 16


@pytest.mark.parametrize(
    ("target", "recipe"),
    pairwise(TARGETS, RECIPES, quick=lambda *case: case == ("sm90", "fp8_block/quantized")),
)
def test_the_merges_keep_a_round_of_splits_in_flight(target, recipe):
    spec = LAYERS["qwen3"][0]
    check_merge(gp.select(spec, target, "triton").plan.splitter.binary, target)
    check_merge(MergeQuantize(spec, *reader(target, recipe, 4096)).binary, target)


@pytest.mark.full
@pytest.mark.parametrize("recipe", ["fp8_channel/quantized", "nvfp4/quantized"])
@pytest.mark.parametrize("target", ["sm90", "sm120"])
def test_the_widest_whole_row_fits_in_registers(target, recipe):
    spec = gp.AttentionSpec(MergeQuantize.widest // 128, 8, 128)
    binary = MergeQuantize(spec, *reader(target, recipe, MergeQuantize.widest)).binary
    assert not list(faults(binary, target))
