"""The kernels of a split block on gathered operands, on the simulator or on one GPU too."""

from dataclasses import replace

import pytest

from tests.decoder.support import DESIGNS, make_block, quantized
from tests.decoder.twins import as_twin, check_every_way_on_twins

pytestmark = [pytest.mark.kernel, pytest.mark.full]


@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
def test_every_way_to_communicate_gives_the_same(name, device):
    design = quantized(replace(DESIGNS[name], hidden=128, heads=2, kv_heads=1, width=128))
    check_every_way_on_twins(design, as_twin(make_block(design, "triton", device)), chunk=3)
