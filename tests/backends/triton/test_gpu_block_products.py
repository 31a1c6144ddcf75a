"""A fused block's products on a GPU, at the sizes of Llama-3.1-8B."""

import pytest
import torch

from glowplug.backends.triton.block.products import gated_product_for, product_for
from glowplug.jit.dependent import dependent_launches
from tests.backends.triton.product_layers import Layers

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("recipe", ["fp8_block/auto", "nvfp4/auto"])]

HIDDEN, INTERMEDIATE = 4096, 14336


def make_layers(recipe, widths, k=HIDDEN):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("these formats need SM89 or newer")
    return Layers.of(torch.device("cuda"), recipe, widths, k, [True] * len(widths))


def test_q_k_and_v_at_every_size(recipe):
    layers = make_layers(recipe, (HIDDEN, 1024, 1024))
    product = product_for(layers.plans, layers.runtime)
    for tokens in (1, 16, 17, 64, 129, 1000):
        layers.check(product, tokens)


def test_an_mlp_gives_the_same_bits_in_a_graph_with_dependent_launch(recipe):
    gate_up = make_layers(recipe, (INTERMEDIATE, INTERMEDIATE))
    down = make_layers(recipe, [HIDDEN], k=INTERMEDIATE)
    gated = gated_product_for(gate_up.plans, "silu", gate_up.runtime)
    product = product_for(down.plans, down.runtime)
    assert gated.covers(16)
    gate_up.check_gated(gated, "silu", 16)
    down.check(product, 16)

    def mlp(x):
        return product.run(down.buffers, [(gated.run(gate_up.buffers, x), None, None)])[0]

    x = gate_up.rows(16).cuda()
    graph = torch.cuda.CUDAGraph()
    with dependent_launches(True), torch.cuda.graph(graph):
        parts = mlp(x)
    # With new inputs each time, a product that started too early would read the last round's.
    for _ in range(50):
        x.copy_(gate_up.rows(16))
        graph.replay()
        assert torch.equal(parts, mlp(x))
