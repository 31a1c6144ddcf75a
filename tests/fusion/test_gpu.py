"""Fusion under Inductor and CUDA graphs, on a real GPU. The `kernel` tests check the values."""

import pytest
import torch

import glowplug as gp
from glowplug.blocks import Fusion
from tests.backends.triton.cases import parse
from tests.backends.triton.test_fused import RECIPES
from tests.fusion.engine import LONG_PAGES, ROPES, make_inputs
from tests.fusion.test_launch_counts import attention_model
from tests.fusion.test_patterns import Block, K
from tests.support import BF16, assert_rows_close, uneven
from tests.warmup.test_gpu import capture

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("recipe", [*RECIPES, "fp8_block/auto"])
def test_fused_blocks_run_frozen_and_replay(recipe):
    torch.compiler.reset()
    form, activations, calibrated = parse(recipe)
    model = Block("sdpa", form=form, calibrated=calibrated, activations=activations).cuda()
    fusion = Fusion(model)
    compiled = torch.compile(model, backend=fusion, fullgraph=True, dynamic=True)
    gp.warm_up(model, max_tokens=300)
    # Inductor's own kernels, for one token and for more.
    for tokens in 1, 2:
        compiled(uneven(tokens, K, dtype=BF16).cuda())
    assert fusion.report.triton_counts == {"rms_norm": 2, "silu_mul": 1}
    for tokens in 1, 8, 9, 33, 300:
        x = uneven(tokens, K, dtype=BF16).cuda()
        with gp.freeze():
            y = compiled(x)
        # A value that rounds the other way moves its row by a step of the format.
        assert_rows_close(y, model(x).float(), 0.15)
        graph, output = capture(compiled, [x])
        graph.replay()
        assert torch.equal(output, y)


@pytest.mark.parametrize(
    ("rope", "norm", "recipe"),
    [("rotate_half", "qwen3", "fp8_block/quantized"), ("partly", "gemma3", "nvfp4/static")],
)
def test_fused_attention_runs_frozen_and_replays(rope, norm, recipe):
    torch.compiler.reset()
    model = attention_model(rope, norm, recipe, "cuda")
    _, table_width, rotary_dim = ROPES[rope]
    fusion = Fusion(model, rotary_dim=rotary_dim)
    compiled = torch.compile(model, backend=fusion, fullgraph=True, dynamic=True)
    gp.warm_up(model, max_tokens=300)
    # Dynamo's graphs, for one token and for more.
    for tokens in 1, 7:
        compiled(*make_inputs(model, tokens, table_width, LONG_PAGES).copy_to("cuda"))
    counts = fusion.report.triton_counts
    assert (counts["norm_rope"], counts["attention_quant"]) == (1, 1)
    for tokens in 1, 3, 33, 300:
        inputs = make_inputs(model, tokens, table_width, LONG_PAGES).copy_to("cuda")
        twin = inputs.copy_to("cuda")
        with gp.freeze():
            y = compiled(*inputs)
        assert_rows_close(y, model(*twin).float(), 0.15)
        assert_rows_close(inputs.k_cache, twin.k_cache.float())
        assert torch.equal(inputs.v_cache, twin.v_cache)
        graph, output = capture(compiled, list(inputs))
        graph.replay()
        assert torch.equal(output, y)
