"""The gradients of `Linear` and `MoE`, against autograd on decoded weights."""

import pytest
import torch
import torch.nn.functional as F

import glowplug as gp
from glowplug.layers import gradients
from tests.support import ALL_FORMATS, BF16, FP16, assert_rows_close, experts, routing, weight

FP32 = torch.float32
LIMIT = 0.8


def dense_activation(name, gate, up):
    if name in ("swigluoai", "clamped_silu"):
        gate, up = gate.clamp(max=LIMIT), up.clamp(-LIMIT, LIMIT)
    function = {
        "silu": F.silu,
        "clamped_silu": F.silu,
        "gelu": F.gelu,
        "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
        "relu2": lambda x: F.relu(x) ** 2,
        "swigluoai": lambda x: x * torch.sigmoid(1.702 * x),
    }[name]
    return function(up) if gate is None else function(gate) * (up + (name == "swigluoai"))


def check_linear(form, dtype, device="cpu", wrap=lambda layer: layer, **options):
    packed = weight(form, 200, 384, dtype=dtype)
    layer = gp.Linear(packed.to(device), torch.randn(200).to(device), dtype=dtype, **options)
    x = torch.randn(2, 3, 384, dtype=dtype, device=device, requires_grad=True)
    grad = torch.randn(2, 3, 200, dtype=dtype)
    y = wrap(layer)(x)
    # PEFT and others add to the result in place.
    y += 1
    y.backward(grad.to(device))
    expected = grad.float() @ packed.dequantize()
    assert_rows_close(x.grad.flatten(0, 1), expected.flatten(0, 1), 1e-5 if dtype == FP32 else 1e-2)


def check_moe(form, dtype, device="cpu", wrap=lambda layer: layer, *, gated=True, **options):
    """Ids name five experts, of which the layer has three. Some ids repeat, and some are -1."""
    packed = dict(zip(("gate", "up", "down"), experts(form, 3, 256, 128, dtype=dtype), strict=True))
    if not gated:
        del packed["gate"]
    biases = {role: torch.randn(w.shape[:2]).to(dtype) / 4 for role, w in packed.items()}
    expert_map = [2, -1, 0, 1, -1]
    layer = gp.MoE(
        *(packed[role].to(device) if role in packed else None for role in ("gate", "up", "down")),
        **{f"{role}_bias": bias.to(device) for role, bias in biases.items()},
        top_k=3,
        expert_map=expert_map,
        swiglu_limit=LIMIT,
        dtype=dtype,
        **options,
    )
    ids, route_weights = routing(9, 5, 3)
    x, grad = torch.randn(2, 9, 256).to(dtype)

    ours = [tensor.to(device, copy=True).requires_grad_() for tensor in (x, route_weights)]
    wrap(layer)(ours[0], ids.to(device), ours[1]).backward(grad.to(device))

    theirs = [tensor.float().clone().requires_grad_() for tensor in (x, route_weights)]
    dense = {role: w.dequantize() for role, w in packed.items()}
    for expert_id, expert in enumerate(expert_map):
        if expert < 0:
            continue
        parameters = {role: (dense[role][expert], biases[role][expert].float()) for role in dense}
        gate = F.linear(theirs[0], *parameters["gate"]) if gated else None
        up = F.linear(theirs[0], *parameters["up"])
        y = F.linear(dense_activation(layer.spec.act_fn, gate, up), *parameters["down"])
        (y * (theirs[1] * (ids == expert_id)).sum(1, keepdim=True)).backward(grad.float())

    for found, expected in zip(ours, theirs, strict=True):
        error = (found.grad.float().cpu() - expected.grad).norm() / expected.grad.norm()
        assert error < (1e-5 if dtype == FP32 else 2e-2)


@pytest.mark.parametrize("form", ALL_FORMATS)
def test_every_format_in_pieces(form, monkeypatch):
    monkeypatch.setattr(gradients, "_VALUES_PER_PIECE", 200 * 256)
    check_linear(form, FP32)
    check_moe(form, FP32)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_16_bits_and_quantized_activations(dtype):
    check_linear("nvfp4", dtype, activations="quantized")
    check_moe("fp8_block", dtype)


@pytest.mark.parametrize(
    ("act_fn", "gated"),
    [
        *((name, True) for name in ("gelu", "gelu_tanh", "relu2", "swigluoai", "clamped_silu")),
        *((name, False) for name in ("silu", "gelu", "relu2")),
    ],
)
def test_every_activation(act_fn, gated):
    check_moe("mxfp4", FP32, act_fn=act_fn, gated=gated)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(backend):
    torch.compiler.reset()
    for check in check_linear, check_moe:
        check("nvfp4", FP32, wrap=lambda m: torch.compile(m, backend=backend, fullgraph=True))


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm90", "sm120"])
@pytest.mark.parametrize("form", ALL_FORMATS)
def test_the_layouts_of_the_kernels_are_decoded(form, target):
    packed, grad = weight(form, 200, 384), torch.randn(3, 200)
    with gp.offline(target):
        layer = gp.Linear(packed.to("meta"), backend="triton")
        x = torch.empty(0, 384, dtype=BF16, device="meta", requires_grad=True)
        layer(x).sum().backward()
    layout = layer.packed_layout
    buffers = layout.pack_layer({"weight": packed})
    found = gradients.linear_gradient(layer.spec, layout, buffers, grad)
    assert_rows_close(found, grad @ packed.dequantize(), 1e-5)


def test_a_linear_saves_no_tensor_and_experts_only_their_inputs():
    linear, moe = gp.Linear(weight("nvfp4", 64, 64)), gp.MoE(*experts("nvfp4", 2, 64, 64), top_k=2)
    x, saved = torch.randn(3, 64, dtype=BF16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda t: t):
        moe(linear(x), *routing(3, 2, 2))
    assert saved == [(3, 64), (3, 2), (3, 2)]


def test_empty_batches_and_layers_made_in_inference_mode():
    with torch.inference_mode():
        linear = gp.Linear(weight("nvfp4", 64, 64))
        moe = gp.MoE(*experts("nvfp4", 2, 64, 64), top_k=2)
    for tokens in 0, 2:
        x = torch.randn(tokens, 64, dtype=BF16, requires_grad=True)
        moe(linear(x), torch.zeros(tokens, 2).int(), torch.ones(tokens, 2)).sum().backward()
        assert x.grad.shape == x.shape
        assert x.grad.any() == (tokens > 0)


def test_a_reload_between_forward_and_backward_is_refused():
    layer = gp.Linear(weight("nvfp4", 64, 64))
    y = layer(torch.randn(3, 64, dtype=BF16, requires_grad=True))
    gp.WeightManager(layer).reload({"weight": torch.randn(64, 64)})
    with pytest.raises(RuntimeError, match="changed since the forward pass"):
        y.sum().backward()


def test_autocast_casts_an_input_of_another_dtype():
    linear, moe = gp.Linear(weight("nvfp4", 64, 64)), gp.MoE(*experts("nvfp4", 2, 64, 64), top_k=2)
    x = torch.randn(3, 64, requires_grad=True)
    for layer, others in (linear, ()), (moe, routing(3, 2, 2)):
        with pytest.raises(TypeError, match="x must be"):
            layer(x, *others)
        with torch.autocast("cpu", BF16):
            y = layer(x, *others)
        assert torch.equal(y, layer(x.to(BF16), *others))
        assert torch.autograd.grad(y.sum(), x)[0].any()
        with torch.autocast("cpu", FP16):
            assert torch.equal(layer(x.to(BF16).half(), *others), y.half())
