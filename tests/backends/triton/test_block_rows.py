"""A block's norm and activation kernels: against an oracle, and against the plain quantizers."""

import math

import pytest
import torch

import glowplug as gp
from glowplug.backends.base import Refusal
from glowplug.backends.triton.activations import Activations
from glowplug.backends.triton.block.activation import GatedActivation
from glowplug.backends.triton.block.norms import AddNorm
from glowplug.jit.runtime import runtime_for
from glowplug.ops.block import MLP_ACT_FNS, NORMS, Branch, Norm, Residual
from tests.backends.triton.cases import marked, parse
from tests.backends.triton.test_fused import LAYOUTS, RECIPES, assert_same_operand, quantizer_for
from tests.support import BF16, FP16, pairwise, uneven

pytestmark = pytest.mark.kernel

FP32 = torch.float32
TOKENS = 3
# The smallest scale clips.
INPUT_SCALES = (1e-4, 0.02, 0.5)


def make_parts(count, k, dtype, device):
    """A view into a wider and taller tensor, which holds NaN everywhere else."""
    whole = torch.full((count + 1, TOKENS + 1, k + 16), torch.nan, dtype=dtype, device=device)
    parts = whole[:count, :TOKENS, 8:-8]
    return parts.copy_(uneven(count, TOKENS, k) / math.sqrt(max(count, 1)))


def make_norm(kind, k, dtype, device, eps=0.25):
    return Norm(torch.randn(k).to(device, dtype), kind, eps)


def rounded(x, dtype):
    return x.to(dtype).float()


def sum_of(parts, dtype):
    return rounded(parts.cpu().double().sum(0), dtype)


def norm_oracle(x, norm):
    dtype, weight = norm.weight.dtype, norm.weight.cpu().float()
    y = x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    if norm.kind == "rms":
        y = rounded(y, dtype)
    return rounded(y * (weight + 1 if norm.kind == "rms_plus_one" else weight), dtype)


def stream_oracle(residual):
    hidden, (parts, post_norm, scale, stream_scale) = residual
    branch = sum_of(parts, hidden.dtype)
    if post_norm is not None:
        branch = norm_oracle(branch, post_norm)
    stream = rounded(hidden.cpu().float() + rounded(branch * scale, hidden.dtype), hidden.dtype)
    return stream if stream_scale is None else rounded(stream * stream_scale.item(), hidden.dtype)


def activation_oracle(gate, up, act_fn, dtype):
    x = sum_of(gate, dtype).double()
    if act_fn == "silu":
        activated = x / (1 + (-x).exp())
    elif act_fn == "gelu":
        activated = x / 2 * (1 + (x / math.sqrt(2)).erf())
    else:
        activated = x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return rounded(rounded(activated, dtype) * sum_of(up, dtype), dtype)


def assert_rounded_alike(found, expected):
    """Nearly all values are equal. The others fell on the other side of some rounding step."""
    step = torch.finfo(found.dtype).eps
    found = found.cpu().float()
    torch.testing.assert_close(found, expected, rtol=2 * step, atol=step * expected.abs().max())
    assert (found != expected).sum() <= 1 + 0.01 * found.numel()


def sixteen_bit(k, dtype, device):
    """Return a launcher's `spec` and `activations`, for rows that are not quantized."""
    spec = gp.GemmSpec(8, k, format="fp8_block", dtype=dtype)
    return spec, Activations(spec, runtime_for(device))


def quantized(recipe, layout, k, dtype, device):
    """Return a launcher's `spec` and `activations`, and three input scales if they take any."""
    form, _, static = parse(recipe)
    spec = gp.GemmSpec(8, k, format=form, dtype=dtype, calibrated=static)
    scales = [torch.tensor(scale, device=device) for scale in INPUT_SCALES if static]
    return spec, quantizer_for(spec, device, layout), scales


def check_add_norm(device, residual, norm):
    hidden = residual.hidden
    before = hidden.clone()
    launcher = AddNorm(*sixteen_bit(hidden.shape[1], hidden.dtype, device))
    stream, [(values, *scales)], rows = launcher.run(residual, norm, [], keep_rows=True)
    assert torch.equal(hidden, before)
    assert rows is values
    assert scales == [None, None]
    if residual.pending is None:
        assert stream is hidden
    else:
        assert_rounded_alike(stream, stream_oracle(residual))
    assert_rounded_alike(rows, norm_oracle(stream.cpu().float(), norm))


def test_add_norm_scales_the_stream(device):
    hidden, part = torch.randn(2, 3, 264).to(device, BF16)
    # A block's factor may lie anywhere in memory.
    stream_scale = torch.tensor([9.0, 0.7]).to(device, BF16)[1:]
    residual = Residual(hidden, Branch(part[None], stream_scale=stream_scale))
    check_add_norm(device, residual, make_norm("rms", 264, BF16, device))


@pytest.mark.parametrize(
    ("k", "dtype", "parts_dtype"),
    marked(
        pairwise(
            (8, 248, 256, 264, 2048, 2056, 4096, 5120, 6152, 8192, 16384),
            (BF16, FP16),
            (FP32, None),
            quick=lambda k, *_: k in (8, 264, 5120),
        ),
        simulated=[(264, BF16, FP32)],
    ),
)
def test_add_norm_at_every_width(device, launched, k, dtype, parts_dtype):
    parts = make_parts(5, k, parts_dtype or dtype, device)
    branch = Branch(parts, make_norm("rms_plus_one", k, dtype, device, eps=2.0), 0.22)
    hidden = uneven(TOKENS, k, dtype=dtype).to(device)
    check_add_norm(device, Residual(hidden, branch), make_norm("rms", k, dtype, device))
    assert len(launched) == 1


@pytest.mark.parametrize(("count", "parts_dtype"), pairwise((0, 1, 3, 4, 5, 16, 64), (FP32, BF16)))
def test_add_norm_sums_any_number_of_parts(device, count, parts_dtype):
    hidden = uneven(TOKENS, 264, dtype=BF16).to(device)
    residual = Residual(hidden, Branch(make_parts(count, 264, parts_dtype, device)))
    check_add_norm(device, residual, make_norm("rms", 264, BF16, device))


@pytest.mark.parametrize(("kind", "post_kind", "scale"), pairwise(NORMS, (None, *NORMS), (1, 0.22)))
def test_forms_of_the_norms(device, kind, post_kind, scale):
    post_norm = make_norm(post_kind, 264, BF16, device, eps=2.0) if post_kind else None
    branch = Branch(make_parts(2, 264, FP32, device), post_norm, scale)
    hidden = uneven(TOKENS, 264, dtype=BF16).to(device)
    check_add_norm(device, Residual(hidden, branch), make_norm(kind, 264, BF16, device))


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("offset", [1, 8])
def test_add_norm_takes_any_view(device, offset, adds):
    def view(*shape, dtype=BF16):
        return uneven(*shape, 264 + offset, dtype=dtype).to(device)[..., offset:]

    pending = Branch(view(2, TOKENS, dtype=FP32), Norm(view(), "rms", 0.5)) if adds else None
    check_add_norm(device, Residual(view(TOKENS), pending), Norm(view(), "rms", 0.25))


def test_without_a_norm_only_the_stream_is_returned(device, launched):
    launcher = AddNorm(*sixteen_bit(264, BF16, device))
    hidden = uneven(TOKENS, 264, dtype=BF16).to(device)
    assert launcher.run(Residual(hidden), None, [])[0] is hidden
    assert not launched
    residual = Residual(hidden, Branch(make_parts(2, 264, FP32, device)))
    stream, *others = launcher.run(residual, None, [])
    assert_rounded_alike(stream, stream_oracle(residual))
    assert others == [[], None]


@pytest.mark.parametrize(
    ("act_fn", "dtype", "k", "counts"),
    marked(
        pairwise(
            MLP_ACT_FNS, (BF16, FP16), (8, 1016, 1024, 2056), ((1, 1), (2, 5), (3, 2), (16, 16))
        ),
        simulated=[("gelu_tanh", BF16, 2056, (2, 5))],
    ),
)
def test_gated_activation(device, launched, act_fn, dtype, k, counts):
    # Gate and up may come from different back ends, and so in different dtypes.
    gate, up = (make_parts(count, k, dtype if count % 2 else FP32, device) for count in counts)
    rows, *scales = GatedActivation(*sixteen_bit(k, dtype, device), act_fn).run(gate, up, [])
    assert_rounded_alike(rows, activation_oracle(gate, up, act_fn, dtype))
    assert scales == [None, None]
    assert len(launched) == 1


QUICK = {
    ("fp8_block/quantized", "wgmma", BF16),
    ("fp8_block/quantized", "b12x", FP16),
    ("fp8_channel/quantized", "tiled", BF16),
    ("fp8_tensor/static", "wgmma", FP16),
    ("mxfp8/quantized", "b12x", BF16),
    ("mxfp4/quantized", "tiled", FP16),
    ("nvfp4/quantized", "emulated", BF16),
    ("nvfp4/static", "tiled", BF16),
}
operand_forms = pytest.mark.parametrize(
    ("recipe", "layout", "dtype"),
    marked(
        pairwise(RECIPES, LAYOUTS, (BF16, FP16), quick=lambda *case: case in QUICK),
        simulated=[("nvfp4/static", "tiled", BF16)],
    ),
)
# It ends inside a tile, and inside a second chunk or a third program.
RAGGED_K = 2208


def make_residual(k, dtype, device):
    """Its second row is all zeros."""
    hidden = uneven(TOKENS, k, dtype=dtype).to(device)
    parts = make_parts(2, k, FP32, device)
    hidden[1] = parts[:, 1] = 0
    return Residual(hidden, Branch(parts))


def nbytes(*tensors):
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


@operand_forms
def test_add_norm_gives_the_operands_of_the_plain_quantizers(device, recipe, layout, dtype):
    spec, activations, scales = quantized(recipe, layout, RAGGED_K, dtype, device)
    residual = make_residual(RAGGED_K, dtype, device)
    norm = make_norm("rms", RAGGED_K, dtype, device)
    launcher = AddNorm(spec, activations)
    stream, operands, rows = launcher.run(residual, norm, scales, keep_rows=True)
    assert_rounded_alike(stream, stream_oracle(residual))
    assert_rounded_alike(rows, norm_oracle(stream.cpu().float(), norm))
    for operand, scale in zip(operands, scales or [None], strict=True):
        assert_same_operand(operand, activations.prepare(rows, scale), layout)


@pytest.mark.parametrize("copies", [1, 2])
def test_fewer_input_scales_and_no_rows_to_keep(device, copies):
    spec, activations, scales = quantized("nvfp4/static", "tiled", 272, BF16, device)
    residual = Residual(uneven(TOKENS, 272, dtype=BF16).to(device))
    before = residual.hidden.clone()
    norm = make_norm("rms", 272, BF16, device)
    launcher = AddNorm(spec, activations)
    _, operands, no_rows = launcher.run(residual, norm, scales[:copies])
    assert no_rows is None
    assert torch.equal(residual.hidden, before)
    rows = launcher.run(residual, norm, scales, keep_rows=True)[2]
    for operand, scale in zip(operands, scales[:copies], strict=True):
        assert_same_operand(operand, activations.prepare(rows, scale), "tiled")


def check_activation_operand(device, launched, recipe, layout, k, dtype):
    """Return the launcher, once its operand has proved to be the plain quantizer's."""
    spec, activations, scales = quantized(recipe, layout, k, dtype, device)
    scale = scales[1] if scales else None
    gate, up = make_parts(2, k, FP32, device), make_parts(1, k, dtype, device)
    up[:, 1] = 0
    launcher = GatedActivation(spec, activations, "silu")
    operand = launcher.run(gate, up, scales[1:2])
    assert launched == list(launcher.binaries)
    assert nbytes(*operand) <= launcher.scratch_bytes(TOKENS)
    rows = GatedActivation(*sixteen_bit(k, dtype, device), "silu").run(gate, up, [])[0]
    assert_same_operand(operand, activations.prepare(rows, scale), layout)
    return launcher


@operand_forms
def test_activation_gives_the_operand_of_the_plain_quantizer(
    device, launched, recipe, layout, dtype
):
    launcher = check_activation_operand(device, launched, recipe, layout, RAGGED_K, dtype)
    assert launcher.binaries == (launcher.binary,)


@pytest.mark.parametrize(
    ("recipe", "k", "launches"),
    [
        ("nvfp4/quantized", 16400, 2),
        pytest.param("nvfp4/quantized", 16384, 1, marks=pytest.mark.full),
        pytest.param("nvfp4/quantized", 28672, 2, marks=pytest.mark.full),
        pytest.param("nvfp4/static", 28672, 1, marks=pytest.mark.full),
        pytest.param("fp8_channel/quantized", 28672, 1, marks=pytest.mark.full),
        pytest.param("fp8_channel/quantized", 28688, 2, marks=pytest.mark.full),
    ],
)
def test_activation_takes_any_width(device, launched, recipe, k, launches):
    launcher = check_activation_operand(device, launched, recipe, "tiled", k, BF16)
    assert len(launcher.binaries) == launches
    assert len(launcher.notes) == launches - 1


def test_nan_stays_in_its_row(device):
    form = sixteen_bit(264, BF16, device)
    residual, norm = make_residual(264, BF16, device), make_norm("rms", 264, BF16, device)
    parts = residual.pending.parts

    def results():
        normalized = AddNorm(*form).run(residual, norm, [], keep_rows=True)[2]
        return normalized, GatedActivation(*form, "gelu").run(parts, parts, [])[0]

    clean = results()
    parts[1, 1, 5] = torch.nan
    for found, expected in zip(results(), clean, strict=True):
        assert torch.equal(found[::2], expected[::2])
        assert found[1, 5].isnan()


def test_no_tokens_launch_nothing(device, launched):
    form = sixteen_bit(264, BF16, device)
    hidden = torch.empty(0, 264, dtype=BF16, device=device)
    norm = make_norm("rms", 264, BF16, device)
    stream, [operand], _ = AddNorm(*form).run(Residual(hidden, Branch(hidden[None])), norm, [])
    activated = GatedActivation(*form, "silu").run(hidden[None], hidden[None], [])
    assert stream.shape == operand[0].shape == activated[0].shape == (0, 264)
    assert not launched


def test_refusals(device):
    with pytest.raises(Refusal, match="up to 16384 values; got 16392"):
        AddNorm(*sixteen_bit(16392, BF16, device))
    with pytest.raises(Refusal, match="8 divides; got 260"):
        AddNorm(*sixteen_bit(260, BF16, device))
    with pytest.raises(Refusal, match="8 divides; got 260"):
        GatedActivation(*sixteen_bit(260, BF16, device), "silu")
    with pytest.raises(Refusal, match="got relu2"):
        GatedActivation(*sixteen_bit(264, BF16, device), "relu2")
