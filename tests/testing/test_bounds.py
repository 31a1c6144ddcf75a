"""The interpreter's check of loads and stores, on addresses that no kernel uses."""

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from glowplug.testing import bounds

pytestmark = pytest.mark.triton_version


def access(tensor, offsets, mask):
    addresses = [tensor.data_ptr() + offset * tensor.itemsize for offset in offsets]
    pointers = TensorHandle(np.array(addresses, np.uint64), tl.pointer_type(tl.float32))
    bounds._check_access(pointers, TensorHandle(np.array(mask), tl.int1))


@pytest.mark.parametrize("offset", [-1, 8])
def test_an_element_outside_the_tensor_is_refused_unless_it_is_masked(offset):
    tensor = torch.zeros(2, 4)
    with bounds.confined_to([tensor]):
        access(tensor, [0, 7, offset], mask=[True, True, False])
        access(tensor, [offset], mask=[False])
        with pytest.raises(IndexError, match="outside its tensors"):
            access(tensor, [0, offset], mask=[True, True])
    # Other people's launches are not checked.
    access(tensor, [offset], mask=[True])
