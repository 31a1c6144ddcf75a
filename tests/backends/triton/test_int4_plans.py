"""INT4's layout, its plans, and their machine code."""

import pytest
import torch

import glowplug as gp
from glowplug.backends.b12x.limits import check_limits
from glowplug.backends.base import Refusal
from glowplug.backends.choices import Subject
from glowplug.backends.triton.block.products import product_for
from glowplug.backends.triton.int4_layout import Int4Layout
from glowplug.ops.limits import Limits
from tests.backends.triton.int4_weights import KINDS, int4_weight
from tests.backends.triton.test_block_product_plans import check_machine_code
from tests.backends.triton.test_machine_code import check, faults, machine_code, weighted_spec
from tests.support import BF16, FP16, TARGETS, pairwise


def plan_for(kind, target="sm90", n=8192, k=8192, **options):
    spec = gp.GemmSpec(n, k, format="int4", **KINDS[kind]._asdict(), **options)
    return gp.select(spec, target, "triton").plan


@pytest.mark.parametrize("wgmma_order", [False, True])
@pytest.mark.parametrize("shape", [(1, 32), (128, 128), (2, 131, 416)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_unpacking_gives_back_every_bit(kind, shape, wgmma_order):
    kind = KINDS[kind]
    groups = int4_weight(kind, *shape)[0].scales.shape
    # Any finite float32 at all, so that one row has both subnormal and huge scales.
    magnitudes = torch.randint(0x7F800000, groups, dtype=torch.int32).view(torch.float32)
    scales = magnitudes * (torch.randint(2, groups) * 2 - 1)
    weight, _ = int4_weight(kind, *shape, scales=scales)
    before = {name: tensor.clone() for name, tensor in weight.tensors().items()}
    layout = Int4Layout(kind.group_size, kind.zero_points, wgmma_order)
    packed = layout.pack(weight)
    assert all(tensor.is_contiguous() for tensor in packed.values())
    unpacked = layout.unpack(packed, weight.shape)
    # Neither the weight nor a state dict may change with the layer's buffers.
    for tensor in packed.values():
        tensor.fill_(1)
    for fields in unpacked, weight.tensors():
        torch.testing.assert_close(fields, before, rtol=0, atol=0)


def test_whole_rows_and_groups_of_128_share_their_binaries():
    whole_rows, groups = (
        plan_for(kind).binaries(Limits()) for kind in ("rows-zeros", "g128-zeros")
    )
    assert whole_rows == groups


def test_each_kind_is_tuned_by_itself():
    assert len({Subject.of(plan_for(kind).spec, "triton", False) for kind in KINDS}) == len(KINDS)


def test_layers_of_different_kinds_run_one_by_one():
    plans = [plan_for("g128"), plan_for("g128-zeros")]
    (note,) = product_for(plans, plans[0].runtime).notes
    assert "zero points" in note


@pytest.mark.parametrize("op", ["gemm", "moe"])
def test_b12x_refuses_by_name(op):
    with pytest.raises(Refusal, match=f"b12x has no {op} kernel for int4"):
        check_limits(weighted_spec(op, format="int4"))


@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("kind", "dtype", "k"),
    pairwise(
        ("g128", "g128-zeros", "g64-act-order", "g32-zeros"),
        (BF16, FP16),
        (8192, 2912),
        quick=lambda *case: case in [("g128-zeros", BF16, 8192), ("g32-zeros", FP16, 2912)],
    ),
)
def test_decode_takes_at_most_4_instructions_per_weight_on_hopper(kind, dtype, k):
    for config in plan_for(kind, k=k, dtype=dtype).configs:
        if config.span.first <= 16:
            binary = config.binary
            weights = binary.constants["BLOCK_N"] * binary.constants["BLOCK_K"]
            instructions = len(machine_code(binary, "sm90")[1].main_loop) * 32 * binary.warps
            assert 1 < instructions / weights <= 4
            assert not list(faults(binary, "sm90"))


QUICK = [("sm90", "gemm", "g128-zeros", BF16, 4096), ("sm120", "moe", "g32-zeros", FP16, 4096)]


@pytest.mark.slow
@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("target", "op", "kind", "dtype", "k"),
    pairwise(
        ("sm80", *TARGETS),
        ("gemm", "moe"),
        ("g128", "g128-zeros", "g64-act-order", "g32-zeros", "g32-zeros-act-order"),
        (BF16, FP16),
        (4096, 2912),
        quick=lambda *case: case in QUICK,
    ),
)
def test_every_variant_fits_and_has_a_clean_loop(target, op, kind, dtype, k):
    check([weighted_spec(op, k, format="int4", dtype=dtype, **KINDS[kind]._asdict())], target)


@pytest.mark.full
@pytest.mark.triton_version
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("kind", "dtype"), [("g128-zeros", BF16), ("g32-zeros", FP16)], ids=str)
def test_so_do_the_joined_and_the_gated_products(target, kind, dtype):
    check_machine_code(target, format="int4", dtype=dtype, **KINDS[kind]._asdict())
