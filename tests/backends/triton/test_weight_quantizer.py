"""A dense reload on the kernel leaves the bytes of a new layer that `gp.quantize` has filled."""

from itertools import product

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import glowplug as gp
from glowplug.backends.layout import Layout
from glowplug.backends.quantizing import DenseWeight, Placement
from glowplug.backends.row_layout import RowMajorLayout
from glowplug.backends.triton import weight_quantizer as launchers
from glowplug.backends.triton.kernels.weight_io import DenseRows
from glowplug.backends.triton.kernels.weight_rounding import sum_by_halves
from glowplug.backends.triton.kernels.weight_scales import sum_of_chunks
from glowplug.backends.triton.layout import TiledLayout
from glowplug.formats import get_format
from glowplug.jit.binary import Kernel
from glowplug.jit.runtime import runtime_for
from tests.formats.search_oracle import stated_error
from tests.formats.test_formats import same_bits
from tests.support import BF16, FORMATS, FP16, pairwise, uneven
from tests.weights.support import addresses, differing

pytestmark = pytest.mark.kernel

QUANTIZED = tuple(form for form in FORMATS if form != "bf16")
METHODS = ("max", "search")
DTYPES = (BF16, FP16, torch.float32)
TARGETS = ("sm90", "sm120")
ROLES = ("gate", "up", "down")


def only(*cases):
    """For `pairwise`: these cases run without `--full`."""
    return lambda *case: case in cases


def awkward(*shape, dtype=BF16):
    """Random weights with a row and groups of zeros, both zeros, and exact ties between codes."""
    dense = uneven(*shape)
    dense[..., 1, :] = 0
    dense[..., 2, :32] = 0
    dense[..., 2, 5] = -0.0
    dense[..., 3, :] = torch.randint(-24, 25, dense.shape[-1:]) / 4
    dense[..., 4, ::2] *= 2.0**-12
    return dense.to(dtype)


def ragged_k(form, whole):
    """A K past `whole` that the format allows, and that is no multiple of 8 if it may be."""
    return whole + max(get_format(form).k_multiple, 3)


def linear(weight, device, activations="auto"):
    return gp.Linear(weight.to(device), backend="triton", activations=activations)


def scramble(model):
    """Leave what `to_empty` may, so that a byte which the reload does not write shows."""
    for name, buffer in model.named_buffers():
        if not name.endswith("input_scale") or name.endswith("shared_input_scale"):
            buffer.view(-1).view(torch.uint8).fill_(0x7F)


def reload(model, source, launched, *, launches, partial=False, shard=None):
    places = addresses(model)
    launched.clear()
    gp.WeightManager(model, shard=shard).reload(source, partial=partial)
    assert [binary.kernel.name for binary in launched] == ["quantize_weight"] * launches
    assert addresses(model) == places


def check_linear(dense, form, method, device, launched, activations="auto"):
    expected = linear(gp.quantize(dense.cpu(), form, method=method), device, activations)
    layer = linear(gp.quantize(torch.ones(dense.shape), form, method=method), device, activations)
    scramble(layer)
    reload(layer, {"weight": dense.to(device)}, launched, launches=1)
    assert not differing(layer, expected)
    return layer


SIMULATED = {
    ("fp8_tensor", "max", FP16, "sm120"),
    ("fp8_channel", "search", BF16, "sm90"),
    ("fp8_block", "max", torch.float32, "sm120"),
    ("mxfp8", "max", BF16, "sm120"),
    ("mxfp4", "search", FP16, "sm90"),
    ("nvfp4", "search", BF16, "sm120"),
}


@pytest.mark.variants
@pytest.mark.parametrize(
    ("form", "method", "dtype", "target"),
    [
        pytest.param(*case, marks=pytest.mark.simulated if case in SIMULATED else pytest.mark.full)
        for case in product(QUANTIZED, METHODS, DTYPES, TARGETS)
    ],
    ids=str,
)
def test_ragged_tiles_and_blocks_of_zeros(device, launched, form, method, dtype, target):
    is_block = form == "fp8_block"
    dense = awkward(131 if is_block else 5, ragged_k(form, 512), dtype=dtype)
    dense[:128, 128:256] = 0
    layer = check_linear(dense, form, method, device, launched)
    assert isinstance(layer.packed_layout, TiledLayout)


@pytest.mark.parametrize(
    ("form", "target"), pairwise(QUANTIZED, TARGETS, quick=only(("nvfp4", "sm120")))
)
def test_rows_that_other_libraries_read(device, launched, form, target):
    dense = awkward(131, 256)
    layer = check_linear(dense, form, "max", device, launched, activations="quantized")
    # Hopper keeps the block-scaled formats in tiles.
    if form.startswith("fp8") or runtime_for(device).target.arch == 120:
        assert isinstance(layer.packed_layout, RowMajorLayout)


@pytest.mark.full
@pytest.mark.parametrize("size", ["subnormal", "tiny", "largest", "zero", "mixed"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("form", QUANTIZED)
def test_the_ends_of_each_dtype(device, launched, form, method, dtype, size):
    limits, dense = torch.finfo(dtype), awkward(128, 128, dtype=torch.float64)
    dense /= dense.abs().max()
    exponents = torch.rand(128, 8).repeat_interleave(16, 1).double()
    factor = {
        "subnormal": limits.tiny,
        "tiny": limits.tiny * 2.0**12,
        "largest": limits.max,
        "zero": 0.0,
        "mixed": limits.max ** (1 - exponents) * (limits.tiny * limits.eps) ** exponents,
    }[size]
    dense = (dense * factor).to(dtype)
    if size == "largest":
        dense[64:, ::16] = limits.max
    check_linear(dense, form, method, device, launched)


@pytest.mark.full
@pytest.mark.parametrize("form", QUANTIZED)
def test_quotients_beside_a_tie(device, launched, form):
    """A quotient that is off by one bit shows only where it lies between two codes."""
    fp4 = get_format(form).weights_per_value == 2
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    codes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]) if fp4 else codes
    ties = (codes[:-1] + codes[1:]) / 2
    scales = 1 + torch.rand(())
    if form == "fp8_channel":
        scales = 1 + torch.rand(256, 1)
    dense = ties[torch.randint(len(ties), (256, 512))] * scales
    dense = (dense.view(torch.int32) + torch.randint(-2, 3, dense.shape).int()).view(torch.float32)
    dense[:, ::16] = codes[-1] * scales
    check_linear(dense, form, "max", device, launched)


@pytest.mark.full
@pytest.mark.parametrize("k", [8, 256, 264, 2560, 14336])
def test_rows_are_searched_at_any_length(device, launched, k):
    check_linear(awkward(8, k), "fp8_channel", "search", device, launched)


@triton.jit
def row_error(x_ptr, out_ptr, k: tl.int32, peak: tl.float32, scale: tl.float32):
    """One candidate's error for a row of float32."""
    FLOAT32: tl.constexpr = 2
    zero = tl.zeros((1,), tl.int32)
    row = DenseRows(x_ptr, tl.full((), FLOAT32, tl.int32), zero, zero == 0, k)
    terms = sum_of_chunks(row, 0, peak, scale, CHUNK=256, STRIDE=256, MAX_K=2**14)
    tl.store(out_ptr, tl.sum(sum_by_halves(terms)))


ROW_ERROR = Kernel(row_error, multiples={"k": 8}).binary(x_ptr=torch.float32, out_ptr=torch.float32)


@pytest.mark.simulated
@pytest.mark.parametrize("k", [pytest.param(200, marks=pytest.mark.full), 1288])
def test_errors_are_added_in_the_stated_order(device, k):
    """Another order changes only an error's last bits, and so hardly ever the winner."""
    out = torch.empty(1, device=device)
    for row in uneven(6, k):
        peak = row.abs().max()
        scale = peak / 400
        decoded = (row / scale).to(torch.float8_e4m3fn).float() * scale
        arguments = row.to(device), out, k, peak.item(), scale.item()
        runtime_for(device).launch(ROW_ERROR, (1, 1, 1), *arguments)
        assert out.item() == stated_error(decoded.numpy(), row.numpy())


def transposed(dense):
    return dense.mT.contiguous().mT


def unaligned(dense):
    return torch.cat([dense.new_zeros(1), dense.flatten()])[1:].view(dense.shape)


def in_wider_rows(dense):
    """In float32 these rows start on 16 bytes, and yet not on a multiple of 8 values."""
    return nn.functional.pad(dense, (0, 4), value=torch.nan)[..., :-4]


def on_the_host(dense):
    return transposed(dense).cpu()


VIEWS = {view.__name__: view for view in (transposed, unaligned, in_wider_rows, on_the_host)}


@pytest.mark.parametrize(
    ("form", "view"),
    pairwise(["nvfp4", "fp8_block"], VIEWS, quick=lambda form, _: form == "fp8_block"),
)
def test_a_source_that_is_copied_in_pieces(device, launched, monkeypatch, form, view):
    monkeypatch.setattr(launchers, "_PIECE_VALUES", 128 * 32)
    dense = awkward(130, 32, dtype=torch.float32)
    layer = linear(gp.quantize(-dense, form), device)
    scramble(layer)
    reload(layer, {"weight": VIEWS[view](dense.to(device))}, launched, launches=2)
    assert not differing(layer, linear(gp.quantize(dense, form), device))


@pytest.mark.parametrize(
    ("form", "dim"), pairwise(["nvfp4", "fp8_block"], [0, 1], quick=only(("fp8_block", 1)))
)
def test_a_shard_is_read_where_it_lies(device, launched, monkeypatch, form, dim):
    monkeypatch.delattr(launchers, "_readable")
    dense = awkward(16, 256)
    whole = gp.quantize(dense, form)
    share = whole.columns(slice(128, None)) if dim else whole.rows(slice(8, None))
    layer = linear(share, device)
    scramble(layer)
    reload(layer, {"weight": dense.to(device)}, launched, launches=1, shard=(1, 2))
    assert not differing(layer, linear(share, device))


@pytest.mark.parametrize(
    ("form", "activations", "target"),
    pairwise(
        QUANTIZED,
        ["a16", "quantized"],
        TARGETS,
        quick=only(
            ("fp8_block", "a16", "sm120"),
            ("fp8_block", "quantized", "sm90"),
            ("fp8_tensor", "a16", "sm120"),
        ),
    ),
)
def test_the_parts_of_a_fused_layer_and_one_alone(device, launched, form, activations, target):
    def model(weights):
        layer = linear(gp.QuantizedWeight.cat(weights), device, activations)
        return nn.ModuleDict({"qkv_proj": layer})

    # They meet within a tile, and so `fp8_block` has a scale for each row.
    sizes = {"q_proj": 105, "k_proj": 14, "v_proj": 14}
    parts = {f"{name}.weight": awkward(rows, 128).to(device) for name, rows in sizes.items()}
    layer = model(gp.quantize([torch.ones_like(part) for part in parts.values()], form))
    scramble(layer)
    reload(layer, parts, launched, launches=3)
    weights = gp.quantize(list(parts.values()), form)
    assert not differing(layer, model(weights))

    keys = 3 * awkward(14, 128).to(device)
    reload(layer, {"k_proj.weight": keys}, launched, launches=1, partial=True)
    weights[1] = gp.quantize(keys, form)
    assert not differing(layer, model(weights))


def test_parts_that_share_a_block_are_quantized_as_one(device, launched):
    dense = awkward(48, 128)
    model = nn.ModuleDict({"gate_up_proj": linear(gp.quantize(-dense, "fp8_block"), device)})
    source = {"gate_proj.weight": dense[:24], "up_proj.weight": dense[24:]}
    reload(model, source, launched, launches=1)
    assert not differing(model["gate_up_proj"], linear(gp.quantize(dense, "fp8_block"), device))


def moe(dense, form, device):
    input_scale = torch.tensor([0.5, 0.25]) if form in ("nvfp4", "fp8_tensor") else None
    gate, up = gp.quantize([dense["gate"], dense["up"]], form, input_scale=input_scale)
    down = gp.quantize(dense["down"], form, input_scale=input_scale)
    weights = (weight.to(device) for weight in (gate, up, down))
    return nn.ModuleDict({"experts": gp.MoE(*weights, top_k=1, backend="triton")})


@pytest.mark.parametrize(
    ("form", "source"),
    pairwise(
        QUANTIZED,
        ["stacked", "pieces", "one_by_one"],
        quick=only(("fp8_tensor", "stacked"), ("fp8_block", "pieces"), ("fp8_block", "one_by_one")),
    ),
)
def test_experts(device, launched, monkeypatch, form, source):
    shapes = {"gate": (32, 64), "up": (32, 64), "down": (64, 32)}
    dense = {role: awkward(2, *shape) * torch.rand(2, 1, 1) for role, shape in shapes.items()}
    model = moe({role: -2 * stack for role, stack in dense.items()}, form, device)
    scramble(model)
    tensors = {
        "experts.gate_up_proj": torch.cat([dense["gate"], dense["up"]], 1).to(device),
        "experts.down_proj": dense["down"].to(device),
    }
    if source == "pieces":
        monkeypatch.setattr(launchers, "_PIECE_VALUES", 32 * 64)
        tensors = {name: transposed(stack) for name, stack in tensors.items()}
    elif source == "one_by_one":
        tensors = {
            f"experts.{expert}.{role}_proj.weight": dense[role][expert].to(device)
            for role in ROLES
            for expert in range(2)
        }
    reload(model, tensors, launched, launches=3 if source == "stacked" else 6)
    assert not differing(model, moe(dense, form, device))


@pytest.mark.parametrize(
    ("form", "target"), pairwise(QUANTIZED, TARGETS, quick=only(("mxfp4", "sm120")))
)
def test_a_layout_that_the_kernel_cannot_write(device, launched, form, target):
    spec = gp.GemmSpec(6, 64, format=form)
    quantizer = launchers.weight_quantizer(spec, runtime_for(device), Layout())
    assert not quantizer.writes_in_place
    dense = awkward(6, 64).to(device)
    expected = gp.quantize(dense, form, method="search")
    scale = expected.global_scale[:1] if get_format(form).shares_global_scale else None
    weight = quantizer.quantize(DenseWeight(dense, form, "search", scale), device)
    assert tuple(launched) == quantizer.binaries
    assert same_bits(weight.tensors(), expected.tensors())


@pytest.mark.parametrize(
    "disguise", [AsyncCollectiveTensor, lambda x: torch._neg_view(-x)], ids=["wrapper", "negated"]
)
def test_a_source_whose_values_are_not_at_its_address(device, disguise):
    """Gathering a DTensor may give a subclass that wraps another tensor, and has address zero."""
    spec = gp.GemmSpec(8, 128, format="fp8_block")
    quantizer = launchers.weight_quantizer(spec, runtime_for(device), Layout())
    dense = awkward(8, 128).to(device)
    weight = quantizer.quantize(DenseWeight(disguise(dense), "fp8_block", "max", None), device)
    assert same_bits(weight.tensors(), gp.quantize(dense, "fp8_block").tensors())


def test_a_product_of_scales_follows_the_new_weight(device):
    layout = RowMajorLayout("fp8_tensor", one_scale=True)
    dense = awkward(8, 128).to(device)
    old, new = (gp.quantize(each, "fp8_tensor", input_scale=0.3) for each in (dense / 4, dense))
    buffers = layout.pack_layer({"weight": old})
    spec = gp.GemmSpec(8, 128, format="fp8_tensor")
    quantizer = launchers.weight_quantizer(spec, runtime_for(device), layout)
    weight = DenseWeight(dense, "fp8_tensor", "max", new.global_scale[:1])
    quantizer.write(weight, buffers, Placement("weight"), dense.shape)
    assert same_bits(buffers, layout.pack_layer({"weight": new}))


def test_a_backward_pass_notices_the_reload(device):
    dense = awkward(8, 128).to(device)
    layer = linear(gp.quantize(dense, "fp8_block"), device)
    output = layer(uneven(1, 128, dtype=BF16).to(device).requires_grad_())
    gp.WeightManager(layer).reload({"weight": dense})
    with pytest.raises(RuntimeError, match="weights"):
        output.sum().backward()
