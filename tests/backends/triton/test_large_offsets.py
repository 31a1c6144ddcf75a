"""Offsets past 2**31. On the CPU, pages that are never touched cost no memory."""

import os
from dataclasses import replace

import pytest
import torch
from filelock import FileLock

import glowplug as gp
from glowplug.backends.quantizing import DenseWeight, Placement
from glowplug.backends.row_layout import RowMajorLayout
from glowplug.backends.triton.kernels.moe import SUM_ROUTES
from glowplug.backends.triton.split_k import Tiling
from glowplug.jit.runtime import runtime_for
from tests.backends.triton.test_block_attention import Step
from tests.formats.test_formats import same_bits
from tests.support import BF16, INTERPRETING, Batch, assert_rows_close, experts, uneven, weight

pytestmark = pytest.mark.kernel


@pytest.fixture(autouse=True)
def _one_at_a_time():
    """Each of these takes up to 16 GB of a GPU."""
    with FileLock(os.path.join(os.environ["GLOWPLUG_CACHE_DIR"], "large.lock")):
        yield
        torch.cuda.empty_cache()


def spread(tensor, stride):
    """A copy whose first dimension has the given stride."""
    strides = (stride, *tensor.stride()[1:])
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor)


def test_cache_pages(device):
    layer = gp.PagedAttention(4, 2, 64, page_size=16, device=device, backend="triton")
    q, k_cache, v_cache, *metadata = Batch.make(layer.spec, [(1, 40), (20, 30)]).on(device)
    both = spread(torch.stack([k_cache, v_cache], 1), 2**30)
    new = torch.randn(2, 2, 64, dtype=BF16, device=device)
    slots = metadata[0][:, 0] * 16 + 1
    results = []
    for caches in (k_cache, v_cache), both.unbind(1):
        layer.write(new, -new, *caches, slots)
        results.append(layer(q, *caches, *metadata, max_query_len=20))
    assert torch.equal(*results)


@pytest.mark.full
@pytest.mark.parametrize("max_query_len", [1, 2])
def test_cache_pages_and_parts_of_a_fused_block(device, max_query_len):
    layer = gp.PagedAttention(4, 2, 64, page_size=16, device=device, backend="triton")
    step = Step(layer, [(1, 40), (1, 3), (1, 17)])
    inputs = list(step.device_inputs(max_query_len))
    both = spread(torch.stack(inputs[6:8], 1), 2**29)
    expected, _, _ = step.launcher.run(*inputs)
    inputs[3] = spread(inputs[3][0], 2**30 + 8)[None]
    inputs[6:8] = both.unbind(1)
    assert torch.equal(step.launcher.run(*inputs)[0], expected)


def test_input_rows(device):
    x = uneven(3, 128, dtype=BF16).to(device)
    for form, activations in ("nvfp4", "a16"), ("nvfp4", "quantized"), ("fp8_block", "quantized"):
        layer = gp.Linear(
            weight(form, 64, 128).to(device), backend="triton", activations=activations
        )
        assert torch.equal(layer(spread(x, 2**30 + 8)), layer(x))


def test_experts(device):
    small = gp.MoE(
        *(w.to(device) for w in experts("fp8_block", 1, 128, 128)), top_k=1, backend="triton"
    )
    count = 2**31 // 128**2 + 2
    spec = gp.MoeSpec(count, 128, 128, 1, format="fp8_block")
    plan = gp.selection.select_on(spec, runtime_for(device), "triton").plan
    buffers = {}
    for name, buffer in small.named_buffers():
        buffers[name] = torch.empty(count, *buffer.shape[1:], dtype=buffer.dtype, device=device)
        buffers[name][-1] = buffer[0]
    x, scores = uneven(2, 128, dtype=BF16).to(device), torch.ones(2, 1, device=device)
    ids = torch.zeros(2, 1, dtype=torch.int32, device=device)
    assert torch.equal(plan.run(buffers, x, ids + count - 1, scores), small(x, ids, scores))


@pytest.mark.full
@pytest.mark.skipif(not INTERPRETING, reason="only there can a test replace a kernel's function")
@pytest.mark.parametrize("form", ["fp8_channel", "nvfp4"])
def test_the_last_rows_of_a_row_major_weight(device, monkeypatch, form):
    small = gp.Linear(weight(form, 128, 512), backend="triton", activations="quantized")
    x = uneven(1, 512, dtype=BF16)
    expected = small(x)
    n = 2**31 // small.weight_values.shape[1] + 128
    plan = gp.selection.select_on(replace(small.spec, n=n), runtime_for(device), "triton").plan
    assert isinstance(plan.layout, RowMajorLayout)
    buffers = {}
    for name, buffer in small.named_buffers():
        buffers[name] = torch.empty(n, *buffer.shape[1:], dtype=buffer.dtype)
        buffers[name][-128:] = buffer

    # Launch only the programs of those rows.
    programs = 128 // plan.configs[0].variant.block_n
    monkeypatch.setattr(Tiling, "grid", lambda *_: (programs, 1, 1))
    monkeypatch.setattr(
        "glowplug.backends.triton.kernels.gemm.grouped_tile",
        lambda index, row_tiles, column_tiles: (index * 0, column_tiles - 1 - index),
    )
    assert_rows_close(plan.run(buffers, x)[:, -128:], expected.float())


def test_routed_rows(device):
    n, runtime = 2**30, runtime_for(device)
    routed = torch.empty(4, n, dtype=BF16, device=device)
    out = torch.empty(4, n, dtype=BF16, device=device)
    routed[:, :64] = torch.randn(4, 64)
    ids = torch.zeros(4, dtype=torch.int32, device=device)
    pointers = {"routed_ptr": BF16, "ids_ptr": torch.int32, "out_ptr": BF16}
    binary = SUM_ROUTES.binary(**pointers, TOP_K=1, BLOCK=64, PDL=False, warps=1)
    runtime.launch(binary, (4, 1, 1), routed, ids, out, n, 1, 1)
    assert torch.equal(out[:, :64], routed[:, :64])


def test_output_rows(device):
    layer = gp.Linear(weight("nvfp4", 128, 128).to(device), backend="triton")
    binary = layer.selection.plan.configs[0].binary
    x, n = uneven(4, 128, dtype=BF16).to(device), 2**30 - 128
    out = torch.empty(4, n, dtype=BF16, device=device)
    weights = layer.weight_values, layer.weight_scales, layer.weight_global_scale
    # Only the first column tile is launched, so the weight need not be as wide as the output.
    tensors = x, None, None, *weights, out, out, torch.empty(4, device=device)
    runtime_for(device).launch(binary, (1, 1, 1), *tensors, 4, n, 128, 128, 0, 0)
    assert torch.equal(out[:, :128], layer(x))


@pytest.mark.parametrize("form", ["fp8_block", "nvfp4"])
def test_quantizing_from_far_rows_into_a_far_expert(device, form):
    dense = uneven(3, 128, dtype=BF16).to(device)
    quantized = gp.quantize(dense, form)
    count = 2**32 // 128**2 + 2
    spec = gp.MoeSpec(count, 128, 128, 1, format=form)
    plan = gp.selection.select_on(spec, runtime_for(device), "triton").plan
    expected = plan.layout.pack_layer({"up": quantized})
    buffers = {
        name: torch.empty(count, *buffer.shape, dtype=buffer.dtype, device=device)
        for name, buffer in expected.items()
    }
    scale = quantized.global_scale[:1] if form == "nvfp4" else None
    far_rows = DenseWeight(spread(dense, 2**30 + 8), form, "max", scale)
    place, shape = Placement("up", expert=count - 1), torch.Size((count, 3, 128))
    plan.weight_quantizer.write(far_rows, buffers, place, shape)
    assert same_bits({name: buffer[-1] for name, buffer in buffers.items()}, expected)
