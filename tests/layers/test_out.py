"""`out=` on the three layers. `test_on_kernels.py` has the same on Triton's kernels."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import glowplug as gp
from glowplug.layers.outputs import can_write_directly
from tests.layers.calls import (
    KINDS,
    UNTOUCHED,
    check_every_place,
    check_overlaps,
    layer_and_inputs,
)
from tests.support import BF16, uneven, weight

kinds = pytest.mark.parametrize("kind", KINDS)


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


@pytest.mark.parametrize("form", ["bf16", "fp8_block"])
@kinds
def test_any_view_gets_the_result_and_nothing_else_is_written(kind, form):
    layer, inputs = layer_and_inputs(kind, form=form)
    check_every_place(layer, inputs)
    check_overlaps(layer, inputs)


@pytest.mark.parametrize("shape", [(32,), (2, 3, 32), (1, 2, 1, 32)])
def test_a_linear_keeps_leading_dimensions(shape):
    layer, x = gp.Linear(weight("bf16", 24, 32)), uneven(*shape, dtype=BF16)
    expected = layer(x)
    wide = expected.new_zeros(2, *shape[:-1], 48)
    for out in torch.empty_like(expected), wide[0, ..., :24], wide[1, ..., ::2]:
        assert layer(x, out=out) is out
        assert torch.equal(out, expected)


@kinds
def test_an_empty_batch_returns_out(kind):
    layer, inputs = layer_and_inputs(kind, tokens=0)
    out = torch.empty_like(inputs[0])
    assert layer(*inputs, out=out) is out


def test_attention_with_no_pages_clears_out():
    layer, inputs = layer_and_inputs("attention")
    inputs[3] = inputs[3][:, :0]
    assert not layer(*inputs, out=torch.ones_like(inputs[0])).any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda out: out[:2], ValueError, r"out must be \[3, .*\], got \[2, "),
        (lambda out: out[None], ValueError, r"out must be \[3, .*\], got \[1, 3, "),
        (lambda out: out.float(), TypeError, "out must be bfloat16, got float32"),
        (lambda out: out.to("meta"), ValueError, "out must be on cpu, got meta"),
        (lambda out: [out], TypeError, "out must be a tensor, got list"),
        (lambda out: out[:1].expand(out.shape), ValueError, "must not be an expanded tensor"),
    ],
)
def test_a_bad_out_is_refused_before_any_write(change, error, message):
    for kind in KINDS:
        layer, inputs = layer_and_inputs(kind, form="bf16")
        out = torch.full_like(inputs[0], UNTOUCHED)
        with pytest.raises(error, match=message):
            layer(*inputs, out=change(out))
        assert (out == UNTOUCHED).all()


@kinds
def test_inference_mode(kind):
    layer, inputs = layer_and_inputs(kind)
    expected, ordinary = layer(*inputs), torch.empty_like(inputs[0])
    with torch.inference_mode():
        made_inside = torch.empty_like(ordinary)
        for out in ordinary, made_inside:
            assert torch.equal(layer(*inputs, out=out), expected)
    with pytest.raises(ValueError, match=r"out was made in torch\.inference_mode"):
        layer(*inputs, out=made_inside)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.full)])
@kinds
def test_an_input_that_requires_gradients_works_and_out_joins_its_graph(kind, compile):
    layer, inputs = layer_and_inputs(kind)
    expected, out = layer(*inputs), torch.empty_like(inputs[0])
    call = compiled(layer) if compile else layer
    inputs[0].requires_grad_()
    with torch.no_grad():
        assert torch.equal(call(*inputs, out=out), expected)
    assert not out.requires_grad
    assert torch.equal(call(*inputs, out=out.zero_()), expected)
    if kind == "attention":
        with pytest.raises(RuntimeError, match="no backward pass"):
            out.sum().backward()
    else:
        found, plain = (torch.autograd.grad(y.sum(), inputs[0]) for y in (out, layer(*inputs)))
        assert torch.equal(*found, *plain)


def test_the_test_for_overlap_agrees_with_the_elements():
    """It may see an overlap between the rows of a strided input, but must never miss one."""
    buffer = torch.arange(256, dtype=torch.int32)
    for _ in range(300):
        start, size, offset, rows, stride = torch.randint(1, 12, (5,)).tolist()
        out = buffer[4 * start : 4 * start + size]
        value = buffer.as_strided((rows, 2), (stride, 1), 5 * offset)
        is_apart = value.max() < out.min() or out.max() < value.min()
        assert can_write_directly(out, [7, value]) == is_apart


@kinds
def test_triton_neither_allocates_the_result_nor_copies_it(kind):
    operations = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operations.append(function)
            return function(*args, **(kwargs or {}))

    def allocations(**options):
        operations.clear()
        with Record():
            layer(*inputs, **options)
        assert torch.ops.aten.copy_.default not in operations
        return operations.count(torch.ops.aten.new_empty.default)

    with gp.offline("sm120"), pytest.MonkeyPatch.context() as patch:
        layer, inputs = layer_and_inputs(kind, device="meta", backend="triton")
        # Only the host's work is looked at, so nothing need be compiled.
        patch.setattr(layer.selection.plan.runtime, "launch", lambda *arguments: None)
        layer(*inputs)
        out = inputs[0] if kind == "moe" else torch.empty_like(inputs[0])
        assert allocations(out=out) == allocations() - 1
    # Autograd can tell that a tensor which it has saved was overwritten.
    assert out._version == 1


@pytest.mark.parametrize(
    ("kind", "options"), [*((kind, {}) for kind in KINDS), ("attention", {"return_lse": True})]
)
def test_a_late_compile_is_reported_with_its_spec(kind, options, monkeypatch):
    with gp.offline("sm120"):
        layer, inputs = layer_and_inputs(kind, device="meta", backend="triton")
        runtime = layer.selection.plan.runtime
        monkeypatch.setattr(runtime, "_launchers", {})
        monkeypatch.setattr(runtime, "is_ready", lambda binary: False)
        with gp.freeze() as frozen, pytest.raises(gp.LateCompileError):
            layer(*inputs, out=torch.empty_like(inputs[0]), **options)
    assert frozen._calls[layer.spec].max_tokens == 3


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_torch_compile_writes_to_slices_and_in_place_in_one_graph(backend):
    linear, _ = layer_and_inputs("linear")
    moe, _ = layer_and_inputs("moe")
    attention, _ = layer_and_inputs("attention")

    def step(buffer, x, routes, batch):
        tokens = x.shape[0]
        q = linear(x[None], out=buffer[None, :tokens, :128]).view(tokens, 2, 64)
        y = attention(q, *batch, out=torch.empty_like(q))
        y, lse = attention(y, *batch, out=y, return_lse=True)
        y = y.flatten(1)
        return moe(y, *routes, out=y), lse

    compiled_step = compiled(step, backend, dynamic=True)
    for tokens, stance in (3, "default"), (5, "fail_on_recompile"):
        x, *routes = layer_and_inputs("moe", tokens)[1]
        _, *batch = layer_and_inputs("attention", tokens)[1]
        buffer, twin = (torch.full((7, 200), UNTOUCHED, dtype=BF16) for _ in range(2))
        with torch.compiler.set_stance(stance):
            results = compiled_step(buffer, x, routes, batch)
        torch.testing.assert_close(results, step(twin, x, routes, batch), rtol=0, atol=0)
        assert torch.equal(buffer, twin)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@kinds
def test_a_compiled_layer_takes_any_view(kind, backend):
    layer, inputs = layer_and_inputs(kind)
    check_every_place(compiled(layer, backend), inputs)
    # torch compiles in the offsets of inputs that overlap, and does not guard on them.
    for shift in (0, 1):
        check_overlaps(compiled(layer, backend), inputs, shifts=[shift])
    layer, inputs = layer_and_inputs(kind, tokens=0)
    out = torch.empty_like(inputs[0])
    assert compiled(layer, backend)(*inputs, out=out) is out
