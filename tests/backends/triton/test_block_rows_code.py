"""The machine code of a block's norm and activation kernels."""

import itertools

import pytest

import glowplug as gp
from glowplug.backends.triton.block.activation import GatedActivation
from glowplug.backends.triton.block.norms import AddNorm
from glowplug.ops.block import MLP_ACT_FNS
from tests.backends.triton.cases import parse
from tests.backends.triton.test_fused import RECIPES
from tests.backends.triton.test_machine_code import faults, machine_code
from tests.support import BF16, FP16, TARGETS, pairwise

pytestmark = pytest.mark.triton_version

# At one token, "auto" leaves the rows in 16 bits.
FORMS = (*RECIPES, "fp8_block/auto")
QUICK = {("sm90", "fp8_block/auto", FP16), ("sm120", "nvfp4/static", BF16)}
every_form = pytest.mark.parametrize(
    ("target", "recipe", "dtype"),
    pairwise(TARGETS, FORMS, (BF16, FP16), quick=lambda *case: case in QUICK),
)
# Those that take the most registers.
WIDE_FORMS = ("fp8_block/quantized", "fp8_channel/quantized", "nvfp4/quantized", "nvfp4/static")


def reader(target, recipe, k, dtype=BF16):
    form, activations, calibrated = parse(recipe)
    spec = gp.GemmSpec(
        4096, k, format=form, activations=activations, calibrated=calibrated, dtype=dtype
    )
    return spec, gp.select(spec, target, "triton").plan.activations_at(1)


def check(binary, target):
    """Return the most loads that are issued with no addition or branch between them."""
    assert not list(faults(binary, target))
    build, code = machine_code(binary, target)
    assert code.spill_bytes == 0
    # Only the three input scales and the stream's scale are loaded in less than 16 bytes.
    narrow_loads = {size: n for size, n in code.load_bytes.items() if size != 16}
    assert narrow_loads.pop(2, 0) == ("stream_scale_ptr" in binary.pointers)
    assert narrow_loads in ({}, {4: 3})
    # Scales and partial sums pass through shared memory, but no row does.
    assert build.shared_bytes <= binary.constants["BLOCK"] // 4
    opcodes = [op for op in code.opcodes if op.startswith(("LDG.E.128", "FADD", "BRA"))]
    return max(len(list(run)) for op, run in itertools.groupby(opcodes) if op.startswith("LDG"))


def check_add_norm(target, *form):
    binary = AddNorm(*reader(target, *form)).binary
    # A thread's float32 values of one chunk take two loads.
    loads_per_round = 2 * binary.constants["CHUNKS"] * binary.constants["PARTS_AT_ONCE"]
    assert check(binary, target) >= loads_per_round


@every_form
def test_add_norm(target, recipe, dtype):
    check_add_norm(target, recipe, 4096, dtype)


@every_form
def test_activation(target, recipe, dtype):
    binary = GatedActivation(*reader(target, recipe, 4096, dtype), "silu").binary
    assert check(binary, target) >= 2 * 2 * binary.constants["PARTS_AT_ONCE"]


@pytest.mark.full
@pytest.mark.parametrize("k", [2048, 6144, 8192, 12288, 16384])
@pytest.mark.parametrize("recipe", WIDE_FORMS)
@pytest.mark.parametrize("target", ["sm90", "sm120"])
def test_add_norm_at_every_width(target, recipe, k):
    check_add_norm(target, recipe, k)


@pytest.mark.full
@pytest.mark.parametrize("act_fn", MLP_ACT_FNS)
@pytest.mark.parametrize(
    ("recipe", "k"), [("fp8_channel/quantized", 28672), ("nvfp4/quantized", 16384)]
)
@pytest.mark.parametrize("target", ["sm90", "sm120"])
def test_the_widest_activated_rows_stay_in_registers(target, recipe, k, act_fn):
    [binary] = GatedActivation(*reader(target, recipe, k), act_fn).binaries
    check(binary, target)
