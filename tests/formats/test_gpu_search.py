"""A search gives the same bits on a GPU as on the CPU."""

import pytest
import torch

import glowplug as gp
from glowplug.formats import get_format, quantizer
from tests.formats.test_formats import same_bits
from tests.formats.test_search import DTYPES, KINDS, SEARCHED, hard_weight

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("form", SEARCHED)
@pytest.mark.parametrize("kind", KINDS)
def test_the_bits_are_those_of_the_cpu(form, kind):
    for dtype in DTYPES:
        dense = hard_weight(kind, dtype, rows=300, columns=1056)
        found = gp.quantize(dense.cuda(), form, method="search").to("cpu")
        assert same_bits(found.tensors(), gp.quantize(dense, form, method="search").tensors())


@pytest.mark.parametrize("form", SEARCHED)
def test_encoding_never_waits_for_the_device(form):
    dense = torch.randn(4096, 2048, dtype=torch.bfloat16, device="cuda")
    codec = get_format(form)
    global_scale = codec.global_scale(dense.abs().amax()) if codec.shares_global_scale else None
    torch.cuda.set_sync_debug_mode("error")
    try:
        weight = quantizer.encode_weight(dense, form, global_scale, "search")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert same_bits(weight.tensors(), gp.quantize(dense, form, method="search").tensors())
