"""What the tests of batch invariance share."""

import numpy as np
import pytest
import torch

from tests.support import INTERPRETING


@pytest.fixture
def exact_tiles(device, monkeypatch):
    use_exact_tiles(monkeypatch)


def use_exact_tiles(monkeypatch):
    """Have the interpreter add up each `tl.dot` in float64, as the simulator does an instruction.

    NumPy's float32 product adds in an order that depends on the shape of the tile and on the CPU.
    """
    if not INTERPRETING:
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from glowplug.testing.numerics import _decode, _dequantize

    def add_product(accumulator, left, right):
        total = left.astype(np.float64) @ right.astype(np.float64) + accumulator.data
        return TensorHandle(total.astype(np.float32), accumulator.dtype.scalar)

    def dot(builder, left, right, accumulator, *options):
        return add_product(accumulator, _decode(left).data, _decode(right).data)

    def dot_scaled(builder, left, left_scales, left_format, right, scales, format, *others):
        left_rows = _dequantize(_decode(left).data, left_scales, left_format.name)
        right_rows = _dequantize(_decode(right).data.T, scales, format.name)
        return add_product(others[-1], left_rows, right_rows.T)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
    monkeypatch.setattr(InterpreterBuilder, "create_dot_scaled", dot_scaled)


def have_same_bits(left, right):
    left, right = (each.contiguous().view(torch.uint8) for each in (left, right))
    return torch.equal(left, right)


def assert_same_bits(left, right):
    # Two results that nobody wrote would be equal too.
    assert not left.isnan().any()
    assert have_same_bits(left, right), f"{int((left != right).sum())} of {left.numel()} differ"
