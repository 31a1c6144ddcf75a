"""`out=` and `return_lse=` on Triton's kernels."""

import pytest
import torch

import glowplug as gp
from tests.layers.calls import KINDS, check_every_place, check_overlaps, layer_and_inputs
from tests.layers.test_lse import check_merging
from tests.support import BF16, uneven, weight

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
