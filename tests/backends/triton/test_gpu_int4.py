"""INT4 on a GPU, at the sizes of real models."""

import pytest
import torch

import glowplug as gp
from glowplug.backends.triton.block.products import gated_product_for, product_for
from glowplug.jit.dependent import dependent_launches
from tests.backends.triton.int4_weights import KINDS, int4_experts, int4_weight
from tests.backends.triton.product_layers import Layers
from tests.backends.triton.test_int4 import check_moe
from tests.support import BF16, FP16, assert_rows_close, routing, uneven

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize(
        ("kind", "dtype"), [("g128-zeros", FP16), ("g32-zeros-act-order", BF16)], ids=str
    ),
]


def test_linear_at_every_size_and_in_a_graph_with_dependent_launch(kind, dtype):
    weight, dense = int4_weight(KINDS[kind], 1024, 11008)
    layer = gp.Linear(weight.to("cuda"), dtype=dtype, backend="triton")
    for tokens in (1, 8, 9, 17, 33, 65, 1100):
        x = uneven(tokens, 11008, dtype=dtype).cuda()
        assert_rows_close(layer(x), x.float().cpu() @ dense.T)
    x = x[:16].clone()
    graph = torch.cuda.CUDAGraph()
    with dependent_launches(True), torch.cuda.graph(graph):
        y = layer(x)
    # With new inputs each time, a kernel that started too early would read the last round's.
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(y, layer(x))


def test_the_products_of_a_block(kind, dtype):
    def layers_of(*widths):
        weights = [int4_weight(KINDS[kind], n, 4096)[0] for n in widths]
        return Layers(torch.device("cuda"), weights, [True] * len(widths), dtype=dtype)

    qkv = layers_of(2048, 512, 512)
    for tokens in (1, 16, 129):
        qkv.check(product_for(qkv.plans, qkv.runtime), tokens)
    gate_up = layers_of(2048)
    gated = gated_product_for(gate_up.plans, "silu", gate_up.runtime)
    for tokens in (1, 16, 32):
        gate_up.check_gated(gated, "silu", tokens)


def test_moe_at_every_size(kind, dtype):
    weights, dense = int4_experts(KINDS[kind], 4, 2048, 768)
    layer = gp.MoE(*(each.to("cuda") for each in weights), top_k=2, dtype=dtype, backend="triton")
    for tokens in (2, 24, 64, 100, 300):
        check_moe(layer, dense, *routing(tokens, 4, 2))
