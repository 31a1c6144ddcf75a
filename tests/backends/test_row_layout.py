"""The layout that our kernels, cuBLASLt and b12x share."""

import itertools
import random

import pytest
import torch

from glowplug.backends.b12x.limits import check_limits
from glowplug.backends.base import Refusal
from glowplug.backends.row_layout import RowMajorLayout, shares_weights
from glowplug.backends.triton.layout import TiledLayout
from glowplug.formats import get_format
from glowplug.ops import GemmSpec
from tests.support import FORMATS, weight

QUANTIZED = [form for form in FORMATS if form != "bf16"]


def as_bytes(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def random_cases(form):
    """Yield weights, each with the arguments of a layout for it."""
    generator = random.Random(0)
    for n in 2, 127, 128, 129, 256, 300:
        w = weight(form, n, 128 * generator.randint(1, 3), calibrated=form == "nvfp4")
        row_scales = form == "fp8_block" and generator.random() < 0.5
        for wgmma_order in False, True:
            yield w.with_row_scales() if row_scales else w, (form, wgmma_order, row_scales)


@pytest.mark.parametrize("form", QUANTIZED)
def test_it_unpacks_to_the_same_bits(form):
    for w, arguments in random_cases(form):
        layout = RowMajorLayout(*arguments)
        packed = layout.pack(w)
        assert all(tensor.is_contiguous() for tensor in packed.values())
        unpacked = layout.unpack(packed, w.shape)
        assert unpacked.keys() == w.tensors().keys()
        for name, tensor in w.tensors().items():
            assert unpacked[name].shape == tensor.shape
            assert torch.equal(as_bytes(unpacked[name]), as_bytes(tensor))
            assert name == "values" or packed[name].data_ptr() != tensor.data_ptr()


@pytest.mark.parametrize("form", QUANTIZED)
def test_it_takes_no_more_memory_than_tiles(form):
    for w, arguments in random_cases(form):
        by_rows = RowMajorLayout(*arguments).pack(w).values()
        by_tiles = TiledLayout(*arguments).pack(w).values()
        assert sum(t.nbytes for t in by_rows) <= sum(t.nbytes for t in by_tiles)


@pytest.mark.parametrize("form", ["nvfp4", "mxfp4", "mxfp8"])
def test_values_and_scales_lie_where_nvidia_documents_them(form):
    n, k = 200, 256
    w = weight(form, n, k)
    packed = RowMajorLayout(form).pack(w)
    assert packed["values"].shape[0] == 256
    assert torch.equal(as_bytes(packed["values"][:n]), as_bytes(w.values))
    assert not as_bytes(packed["values"][n:]).any()

    columns = k // get_format(form).block[1]
    r, c = torch.arange(n)[:, None], torch.arange(columns)
    index = (r // 128 * (columns // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    assert torch.equal(as_bytes(packed["scales"])[index], w.scales.view(torch.uint8))


def test_one_scale_adds_alpha_and_is_another_layout():
    w = weight("nvfp4", 8, 128, calibrated=True)
    plain, one_scale = RowMajorLayout("nvfp4"), RowMajorLayout("nvfp4", one_scale=True)
    assert plain != one_scale
    assert "alpha" not in plain.pack(w)
    assert one_scale.pack(w)["alpha"] == w.global_scale[0] * w.input_scale


@pytest.mark.parametrize("arch", [120, 121])
def test_every_weight_that_b12x_takes_is_shared(arch):
    accepted = 0
    for form, activations, dtype, calibrated in itertools.product(
        QUANTIZED, ["auto", "a16", "quantized"], [torch.bfloat16, torch.float16], [False, True]
    ):
        calibrated &= get_format(form).has_global_scale
        spec = GemmSpec(
            n=128, k=256, format=form, activations=activations, dtype=dtype, calibrated=calibrated
        )
        try:
            check_limits(spec)
        except Refusal:
            continue
        accepted += 1
        assert shares_weights(spec, spec.k, arch), spec.full_name
    assert accepted > 20


@pytest.mark.parametrize(
    ("arch", "fields", "shared"),
    [
        (90, {"format": "fp8_block"}, True),
        (90, {"format": "fp8_block", "row_scales": True}, True),
        (89, {"format": "fp8_tensor", "mixed_scales": True}, True),
        (120, {"format": "nvfp4", "mixed_scales": True}, True),
        (100, {"format": "mxfp4", "activations": "quantized"}, True),
        (90, {"format": "fp8_block", "k": 192}, False),
        (90, {"format": "fp8_block", "activations": "a16"}, False),
        (90, {"format": "nvfp4", "calibrated": True}, False),
        (100, {"format": "fp8_block"}, False),
        (100, {"format": "nvfp4"}, False),
        (120, {"format": "fp8_block", "row_scales": True}, False),
        (120, {"format": "bf16"}, False),
    ],
)
def test_a_weight_is_shared_only_if_another_kernel_could_read_it(arch, fields, shared):
    spec = GemmSpec(**{"n": 64, "k": 256, **fields})
    assert shares_weights(spec, spec.k, arch) == shared
