"""The built-in tables fit their tiles to small batches, and fill the GPU at one token."""

import math

import pytest
import torch

import glowplug as gp
from glowplug.jit.runtime import standing_in
from glowplug.jit.toolchain import triton_version
from glowplug.models.meta_modules import decode_with, make_layer
from tests.backends.triton.test_block_product_plans import Recorder

cards = pytest.mark.parametrize("card", ["rtx5090", "h100"])
formats = pytest.mark.parametrize("form", ["fp8_block", "nvfp4"])


def tile_height(card, form, tokens, **options):
    plan = Recorder(card).plan(gp.GemmSpec(4096, 4096, format=form, **options))
    return next(span.variant.block_m for span in plan.spans if tokens <= span.last)


@cards
@formats
@pytest.mark.parametrize("options", [{}, {"activations": "a16"}], ids=["auto", "a16"])
def test_17_to_32_tokens_take_32_rows(card, form, options):
    calibrated = form == "nvfp4"
    heights = [tile_height(card, form, n, calibrated=calibrated, **options) for n in (17, 32, 33)]
    assert heights == [32, 32, 64]


@pytest.mark.triton_version
def test_nvfp4_takes_8_rows_where_the_tensor_cores_do():
    assert tile_height("rtx5090", "nvfp4", 8) == 8
    assert tile_height("h100", "nvfp4", 8) == (8 if triton_version() >= (3, 8) else 16)


@cards
@formats
def test_the_experts_of_one_token_give_every_sm_a_program(card, form):
    runtime = Recorder(card)
    with standing_in(runtime, "meta"), torch.no_grad():
        decode_with(make_layer(gp.MoeSpec(128, 2048, 768, 8, format=form), "triton"), context=1)
    kernels = [binary.kernel.name for binary, _ in runtime.launches]
    assert kernels == ["expert_gemm", "expert_gemm", "sum_routes"]
    for _, grid in runtime.launches[:2]:
        assert math.prod(grid) >= runtime.target.sm_count
