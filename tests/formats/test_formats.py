import math
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import glowplug as gp
from glowplug.backends.triton.layout import TiledLayout
from glowplug.formats import get_format, quantizer
from tests.support import ALL_FORMATS, FORMATS, SHARED, needs_shared, uneven, weight

FP8 = torch.float8_e4m3fn
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
PREFIX = "model.layers.0.mlp.down_proj."


def same_bits(a, b):
    return a.keys() == b.keys() and all(
        a[name].shape == b[name].shape
        and torch.equal(
            a[name].reshape(-1).view(torch.uint8), b[name].reshape(-1).view(torch.uint8)
        )
        for name in a
    )


@needs_shared
def test_nvfp4_agrees_with_modelopt():
    file = load_file(SHARED / "golden/modelopt_nvfp4.safetensors")
    fields = (file[PREFIX + name] for name in ("weight", "weight_scale", "weight_scale_2"))
    assert torch.equal(gp.QuantizedWeight("nvfp4", *fields).dequantize(), file["dequantized"])
    ours = gp.quantize(file["source"], "nvfp4").dequantize()
    assert (ours - file["source"]).norm() < 1.01 * (file["dequantized"] - file["source"]).norm()


@needs_shared
def test_ragged_block_fp8_agrees_with_transformers():
    file = load_file(SHARED / "golden/hf_fp8_block.safetensors")
    stored = gp.QuantizedWeight(
        "fp8_block", file[PREFIX + "weight"], file[PREFIX + "weight_scale_inv"]
    )
    assert torch.equal(stored.dequantize(), file["dequantized"])
    ours = gp.quantize(file["source"], "fp8_block").dequantize()
    assert (ours - file["source"]).norm() < 1.01 * (file["dequantized"] - file["source"]).norm()


def test_nvfp4_picks_the_nearest_code_and_the_even_one_on_ties():
    dense = torch.cat([torch.arange(-24, 24).reshape(3, 16) / 4, 12 * torch.rand(30, 16) - 6])
    dense = torch.cat([dense[:, :15], dense[:, 1:]])
    dense = torch.cat([torch.full((len(dense), 1), 6.0), dense], 1) * 448
    w = gp.quantize(dense, "nvfp4")
    assert (w.global_scale == 1).all()
    for value, rounded in zip(dense.flatten() / 448, w.dequantize().flatten() / 448, strict=True):
        code = min(range(8), key=lambda c: (abs(E2M1[c] - abs(float(value))), c % 2))
        assert rounded == math.copysign(E2M1[code], value)


@pytest.mark.parametrize(
    ("form", "limit"),
    (
        dict.fromkeys(FORMATS, 0.03) | {"bf16": 0, "nvfp4": 0.11, "mxfp4": 0.13, "int4": 0.14}
    ).items(),
)
@pytest.mark.parametrize("shape", [(130, 160), (3, 20, 288)])
def test_error_is_that_of_the_format(form, limit, shape):
    dense = uneven(*shape)
    w = gp.quantize(dense, form)
    assert w.shape == shape
    assert limit / 2 <= (w.dequantize() - dense).norm() / dense.norm() <= limit


@pytest.mark.parametrize("form", ALL_FORMATS)
@pytest.mark.parametrize("shape", [(300, 160), (5, 130, 32)])
def test_working_in_pieces_and_on_meta_changes_nothing(form, shape, monkeypatch):
    dense = uneven(*shape)
    whole, meta = gp.quantize(dense, form), gp.quantize(dense.to("meta"), form)
    monkeypatch.setattr(quantizer, "_CHUNK_WEIGHTS", (1, 1))
    assert same_bits(whole.tensors(), gp.quantize(dense, form).tensors())
    for real, fake in zip(whole.tensors().values(), meta.tensors().values(), strict=True):
        assert (real.shape, real.dtype, True) == (fake.shape, fake.dtype, fake.is_meta)


def test_a_list_shares_one_global_scale_per_expert():
    small, large = torch.randn(2, 8, 32), 50 * torch.randn(2, 8, 32)
    gate, up = gp.quantize([small, large], "nvfp4")
    assert torch.equal(gate.global_scale, up.global_scale)
    assert torch.equal(gate.global_scale[:, 0], large.abs().amax((1, 2)) / 2688)


@pytest.mark.parametrize("form", ALL_FORMATS)
def test_cat_and_stack_never_requantize(form):
    generator = random.Random(0)
    for _ in range(10):
        rows = [generator.choice([1, 72, 128, 256, 130]) for _ in range(3)]
        parts = [gp.quantize(uneven(n, 160) * 10**i, form) for i, n in enumerate(rows)]
        joined = gp.QuantizedWeight.cat(parts)
        assert torch.equal(joined.dequantize(), torch.cat([p.dequantize() for p in parts]))
        other = weight(form, sum(rows), 160, dtype=torch.float32)
        stacked = gp.QuantizedWeight.stack([joined, other])
        assert torch.equal(stacked.dequantize()[0], joined.dequantize())
        assert torch.equal(stacked[1].dequantize(), other.dequantize())


@pytest.mark.parametrize("form", FORMATS)
def test_the_kernel_layout_unpacks_to_the_same_bits(form):
    generator = random.Random(0)
    for _ in range(20):
        lead = generator.choice([(), (2,)])
        shape = (
            *lead,
            generator.randint(2, 300),
            (32 if "mx" in form else 16) * generator.randint(1, 20),
        )
        w = weight(form, *shape, calibrated=form == "nvfp4")
        per_row = form == "fp8_block" and generator.random() < 0.5
        w = w.with_row_scales() if per_row else w
        layout = TiledLayout(form, form != "bf16" and generator.random() < 0.5, per_row)
        packed = layout.pack(w)
        assert same_bits(layout.unpack(packed, w.shape), w.tensors())
        assert not {t.data_ptr() for t in packed.values()} & {
            t.data_ptr() for t in w.tensors().values()
        }


@pytest.mark.parametrize(("form", "largest"), [("mxfp4", 6), ("mxfp8", 448)])
def test_an_mx_scale_is_the_smallest_that_clips_nothing(form, largest):
    peaks = torch.tensor([0, largest, largest * 1.001, largest / 2, 2.0**-140, 3e38])
    w = gp.quantize(peaks[:, None] * torch.eye(32)[:1], form)
    assert w.scales[:5, 0].tolist() == [0, 127, 128, 126, 0]
    assert w.dequantize()[:2, 0].tolist() == [0, largest]
    ones = gp.quantize(torch.full((2, 32), float(largest)), form)
    ends = replace(
        ones, scales=torch.tensor([[0], [200]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    )
    assert ends.dequantize()[:, 0].tolist() == [largest * 2.0**-127, largest * 2.0**73]
    with pytest.raises(ValueError, match="scales must be finite"):
        gp.Linear(replace(ones, scales=ones.scales | 255))


@pytest.mark.parametrize("form", ALL_FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_largest_values_of_a_dtype_stay_finite(form, dtype):
    peaks = torch.linspace(0.7, 1, 31, dtype=torch.float64) * torch.finfo(dtype).max
    dense = (peaks[:, None] * torch.tensor([1, -1] * 16)).to(dtype)
    weights = gp.quantize(dense, form).dequantize().to(dtype)
    activations = get_format(form).round_activations(dense.float(), None)
    # Clipping costs at most one step of the format: from 8 to 6 in FP4, and 512 to 448 in FP8.
    tolerance = 0.25 if "fp4" in form else 0.125
    for rounded in weights, activations:
        torch.testing.assert_close(rounded.double(), dense.double(), rtol=tolerance, atol=0)


@pytest.mark.parametrize("form", ["mxfp4", "mxfp8"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_clipping_does_not_hide_activations_that_are_not_finite(form, value):
    assert get_format(form).round_activations(torch.full((1, 32), value), None).isnan().all()


def test_fp8_scales_by_matrix_or_by_row():
    dense = torch.tensor([[448.0, 1.0], [-896.0, 2.0], [0.0, 0.0]])
    assert gp.quantize(dense, "FP8_Tensor").global_scale.tolist() == [2, 2, 2]
    by_row = gp.quantize(dense, "fp8_channel")
    assert by_row.global_scale[:2].tolist() == [1, 2]
    assert torch.equal(by_row.dequantize(), dense)


@pytest.mark.parametrize("form", ALL_FORMATS)
def test_rows_keep_their_scales(form):
    generator, w = random.Random(0), weight(form, 2, 300, 160)
    for _ in range(20):
        start = generator.choice([0, 1, 128, 200])
        rows = slice(start, generator.choice([None, start + 1, 256]), generator.choice([1, 1, 2]))
        assert torch.equal(w.rows(rows).dequantize(), w.dequantize()[:, rows])


BYTES, SCALES = torch.zeros(4, 16, dtype=torch.uint8), torch.ones(4, 2).to(FP8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gp.quantize(torch.ones(4, 24), "nvfp4"), "multiple of 16, got 24"),
        (lambda: gp.quantize(torch.ones(4, 16), "int3"), "unknown format 'int3'"),
        (lambda: gp.quantize(torch.ones(16), "bf16"), r"\[N, K\] or \[E, N, K\], got \[16\]"),
        (lambda: gp.quantize(torch.ones(0, 16), "bf16"), "non-empty"),
        (lambda: gp.quantize(torch.ones(4, 16).int(), "nvfp4"), "got int32"),
        (lambda: gp.quantize(torch.full((4, 16), torch.nan), "nvfp4"), "NaN or infinity"),
        (lambda: gp.quantize(-torch.ones(4, 16) / 0, "fp8_block"), "NaN or infinity"),
        (lambda: gp.quantize([], "nvfp4"), "at least one"),
        (lambda: gp.quantize([[1.0]], "nvfp4"), "must be a tensor, got list"),
        (lambda: gp.quantize([torch.ones(2, 4, 16), torch.ones(4, 16)], "nvfp4"), r"\[2, N, K\]"),
        (lambda: gp.quantize(torch.ones(4, 16), "fp8_block", input_scale=1.0), "takes no"),
        (lambda: gp.QuantizedWeight("nvfp4", BYTES, SCALES), "global_scale must be a tensor"),
        (lambda: gp.QuantizedWeight("nvfp4", BYTES, SCALES[:, :1], 1.0), r"must be \[4, 2\]"),
        (lambda: gp.Linear(gp.QuantizedWeight("nvfp4", BYTES, SCALES, -1.0)), "not negative"),
        (lambda: gp.QuantizedWeight.cat([weight("nvfp4", 4, 16), weight("bf16", 4, 16)]), "format"),
        (lambda: gp.QuantizedWeight.cat([weight("bf16", 4, 16), weight("bf16", 4, 32)]), "shape"),
        (lambda: gp.QuantizedWeight.stack([]), "at least one"),
    ],
)
def test_bad_weights_are_refused_with_the_cause(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
