"""The format `int4`: its arithmetic, its quantizer, and cutting and joining its weights."""

from dataclasses import replace
from itertools import product

import pytest
import torch

import glowplug as gp
from tests.support import uneven


def random_weight(n, k, group_size=128, *, act_order=True):
    """Return a weight with zero points, and its values worked out column by column."""
    columns = k if group_size < 0 else group_size
    groups = n, -(-k // columns)
    codes, zeros = (torch.randint(16, shape, dtype=torch.uint8) for shape in ((n, k), groups))
    scales = torch.randn(groups).half()
    order = torch.randperm(k).int() if act_order else None
    dense = torch.empty(n, k)
    for column in range(k):
        steps = codes[:, column].float() - zeros[:, column // columns]
        dense[:, order[column] if act_order else column] = steps * scales[:, column // columns]
    values = codes[:, 0::2] + 16 * codes[:, 1::2]
    return gp.QuantizedWeight("int4", values, scales, zero_points=zeros, input_order=order), dense


@pytest.mark.parametrize("group_size", [32, 64, 128, -1])
def test_dequantizing_and_multiplying(group_size):
    weight, dense = random_weight(9, 288, group_size)
    assert weight.group_size == group_size
    assert torch.equal(weight.dequantize(), dense)
    assert torch.equal(weight.rows(slice(1, None, 2)).dequantize(), dense[1::2])
    assert torch.equal(weight.with_group_size(32).dequantize(), dense)
    x = torch.randn(3, 288, requires_grad=True)
    y = gp.Linear(weight, dtype=torch.float32, backend="torch")(x)
    torch.testing.assert_close(y, x @ dense.T)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0][0], dense.sum(0))


@pytest.mark.parametrize(("group_size", "zero_points"), list(product([32, 128, -1], [False, True])))
def test_quantizing(group_size, zero_points):
    dense = uneven(2, 24, 288).float()
    dense[:, 0], dense[:, 1], dense[:, 2] = 0, dense[:, 1].abs(), -dense[:, 2].abs()
    options = {"group_size": group_size, "zero_points": zero_points}
    plain = gp.quantize(dense, "int4", **options)
    searched = gp.quantize(dense, "int4", method="search", **options)
    assert (plain.group_size, plain.zero_points is not None) == (group_size, zero_points)

    columns = 288 if group_size < 0 else group_size
    errors = [(each.dequantize() - dense).double().split(columns, -1) for each in (plain, searched)]
    for group, first, second in zip(dense.split(columns, -1), *errors, strict=True):
        low, high = group.amin(-1).clamp_max(0), group.amax(-1).clamp_min(0)
        span = high - low if zero_points else 2 * group.abs().amax(-1)
        assert (first.abs().amax(-1) <= span / 15 / 2 * 1.01).all()
        assert (second.square().sum(-1) <= first.square().sum(-1)).all()
    assert torch.cat(errors[1], -1).norm() < torch.cat(errors[0], -1).norm()
    # Saving does not round them.
    assert torch.equal(searched.scales.bfloat16().float(), searched.scales)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_extreme_weights_stay_finite(dtype):
    info = torch.finfo(dtype)
    dense = (torch.tensor([[info.max], [info.tiny]]) * torch.linspace(-1, 1, 32)).to(dtype)
    for method, zero_points in product(("max", "search"), (False, True)):
        decoded = gp.quantize(dense, "int4", method=method, zero_points=zero_points).dequantize()
        assert ((decoded - dense).abs().amax(1) <= dense.amax(1).float() / 7).all()
        assert decoded.to(dtype).isfinite().all()


def test_columns_follow_the_groups():
    for group_size, columns in (64, slice(64, 288)), (-1, slice(32, 128)):
        weight, dense = random_weight(4, 288, group_size, act_order=False)
        assert torch.equal(weight.columns(columns).dequantize(), dense[:, columns])
    with pytest.raises(ValueError, match="blocks of 128"):
        random_weight(4, 256, act_order=False)[0].columns(slice(64))
    with pytest.raises(ValueError, match="act-order"):
        random_weight(4, 256)[0].columns(slice(128))


def test_joining():
    (first, _), (other, _) = random_weight(4, 256), random_weight(4, 256)
    symmetric = gp.quantize(torch.randn(4, 256), "int4")
    parts = [replace(symmetric, input_order=first.input_order), first]
    expected = torch.cat([part.dequantize() for part in parts])
    assert torch.equal(gp.QuantizedWeight.cat(parts).dequantize(), expected)
    parts = [symmetric, first, other]
    expected = torch.stack([part.dequantize() for part in parts])
    assert torch.equal(gp.QuantizedWeight.stack(parts).dequantize(), expected)
    for second in other, symmetric:
        with pytest.raises(ValueError, match="different act-orders"):
            gp.QuantizedWeight.cat([first, second])
    with pytest.raises(ValueError, match="group_size is 32"):
        gp.QuantizedWeight.cat([first, first.with_group_size(32)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: replace(w, zero_points=w.zero_points | 16), "0 to 15"),
        (lambda w: replace(w, zero_points=w.zero_points[:1]), "zero_points"),
        (lambda w: replace(w, input_order=w.input_order + 1), "each of 0 to 255 once"),
        (lambda w: replace(w, input_order=w.input_order // 2), "each of 0 to 255 once"),
        (lambda w: replace(w, scales=w.scales / 0), "finite"),
        (lambda w: replace(w, group_size=64), "scales"),
        (lambda w: w.with_group_size(-1), "do not fit into whole rows"),
        (lambda w: gp.quantize(w.dequantize(), "int4", group_size=16), "group_size must be"),
        (lambda w: gp.quantize(w.dequantize()[:, :48], "int4"), "multiple of 32"),
        (lambda w: gp.quantize(w.dequantize(), "mxfp4", group_size=32), "does not apply"),
        (lambda w: gp.quantize(w.dequantize(), "mxfp4", zero_points=True), "takes no zero_points"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        gp.Linear(make(random_weight(4, 256)[0]))
