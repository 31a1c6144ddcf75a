"""`out=`, `return_lse=` and gradients on Triton's kernels."""

import pytest
import torch

import glowplug as gp
from tests.layers.calls import KINDS, check_every_place, check_overlaps, layer_and_inputs
from tests.layers.test_gradients import check_linear, check_moe
from tests.layers.test_lse import check_merging
from tests.support import BF16, assert_rows_close, uneven, weight

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [
        *((kind, 1) for kind in KINDS),
        *(pytest.param(kind, 70, marks=pytest.mark.full) for kind in KINDS),
    ],
)
def test_any_view_gets_the_result_and_nothing_else_is_written(device, kind, tokens):
    layer, inputs = layer_and_inputs(kind, tokens, device, backend="triton")
    check_every_place(layer, inputs)
    check_overlaps(layer, inputs)


def test_a_linear_whose_output_is_padded(device):
    layer = gp.Linear(weight("bf16", 21, 64).to(device), backend="triton")
    check_every_place(layer, [uneven(2, 3, 64, dtype=BF16).to(device)])


def test_out_may_be_part_of_a_cache_that_the_call_reads(device):
    layer, inputs = layer_and_inputs("attention", 30, device, backend="triton")
    q, _, v_cache, page_table, *_ = inputs
    expected = layer(*inputs)
    first_page = int(page_table[0, 0])
    out = v_cache[first_page:].flatten()[: q.numel()].view(q.shape)
    assert torch.equal(layer(*inputs, out=out), expected)


def test_results_over_disjoint_keys_merge_into_the_whole(device):
    check_merging(device, cut=4, backend="triton")


@pytest.mark.full
def test_gradients_after_a_forward_pass_on_the_kernels(device):
    check_linear("nvfp4", BF16, device, backend="triton")
    check_moe("fp8_block", BF16, device, backend="triton")
    # This result is a view of padded rows, and must still take a change in place.
    packed = weight("bf16", 21, 64)
    x = torch.randn(2, 64, dtype=BF16, device=device, requires_grad=True)
    gp.Linear(packed.to(device), backend="triton")(x).mul_(2).sum().backward()
    assert_rows_close(x.grad, 2 * packed.dequantize().sum(0).expand(2, -1))
