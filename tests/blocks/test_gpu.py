"""Offload on a real GPU: the order of its streams, and its memory."""

import copy
from functools import partial

import pytest
import torch

import glowplug as gp
from glowplug.blocks import chunk_modules, offload_blocks, regionally_compile, restore_blocks
from glowplug.blocks.forward import BlockForward
from tests.blocks.support import Block, Model, packed, rows
from tests.support import FORMATS, assert_rows_close

pytestmark = pytest.mark.gpu

STALL = 5 * 10**7


def pair(count=6, width=1024, **options):
    """Return a model on the GPU, and an offloaded copy."""
    plain = Model(count, partial(Block, width)).requires_grad_(False)
    model = offload_blocks(copy.deepcopy(plain), "cuda", **options)
    return plain.cuda(), model


def stall(stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(STALL)


def copy_stream(model):
    return BlockForward.installed_on(model.blocks[0]).streamer._copy_stream


@pytest.mark.parametrize("slots", [1, 2, 3])
@pytest.mark.parametrize("slow", ["compute", "copy"])
def test_neither_stream_overtakes_the_other(slots, slow):
    plain, model = pair(slots=slots)
    x = torch.randn(4, 1024, device="cuda")
    expected = plain(x)
    for block in model.blocks:
        if slow == "copy":
            block.register_forward_pre_hook(lambda *_: stall(copy_stream(model)))
        else:
            block.norm.register_forward_pre_hook(lambda *_: stall(torch.cuda.current_stream()))
    for stream in torch.cuda.current_stream(), torch.cuda.Stream():
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            outputs = [model(x) for _ in range(2)]
        torch.cuda.synchronize()
        assert all(torch.equal(output, expected) for output in outputs)


def test_the_next_block_arrives_while_this_one_runs():
    model, x = pair(2)[1], torch.randn(4, 1024, device="cuda")
    model(x)
    torch.cuda.synchronize()
    model.blocks[0].mlp.register_forward_hook(lambda *_: torch.cuda._sleep(40 * STALL))
    model.blocks[0](x)
    copy_stream(model).synchronize()
    assert not torch.cuda.current_stream().query()


def test_a_load_does_not_reach_a_call_that_has_returned():
    (plain, model), other = pair(), Model(6, partial(Block, 1024)).requires_grad_(False)
    x = torch.randn(4, 1024, device="cuda")
    model.blocks[-1].register_forward_pre_hook(lambda *_: stall(copy_stream(model)))
    for block in model.blocks:
        block.norm.register_forward_pre_hook(lambda *_: stall(torch.cuda.current_stream()))
    output = model(x)
    model.blocks.load_state_dict(other.blocks.state_dict())
    assert torch.equal(output, plain(x))
    plain.blocks.load_state_dict(other.blocks.state_dict())
    assert torch.equal(model(x), plain(x))


@pytest.mark.parametrize("slots", [1, 2])
def test_peak_memory_is_that_of_the_slots(slots):
    model, block_bytes = Model(12, partial(Block, 2048)).requires_grad_(False), 4 * 2048**2
    x = torch.randn(4, 2048, device="cuda")
    # cuBLAS keeps a workspace from its first call.
    Block(2048).cuda()(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    offload_blocks(model, "cuda", slots=slots)(x)
    assert slots <= (torch.cuda.max_memory_allocated() - before) / block_bytes < slots + 0.5
    assert all(parameter.is_pinned() for parameter in model.blocks.parameters())
    restore_blocks(model)
    assert torch.cuda.memory_allocated() == before
    assert not any(parameter.is_pinned() for parameter in model.parameters())


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("start", ["cpu", "cuda"])
def test_packed_layers_run_and_reload_on_the_gpu_s_back_end(form, start):
    plain, other, x = packed(form).cuda(), packed(form).cuda(), rows(5, "cuda")
    model = offload_blocks(copy.deepcopy(plain).to(start), "cuda")
    assert model.blocks[0].experts.backend == plain.blocks[0].experts.backend != "torch"
    gp.warm_up(model, max_tokens=5)
    with gp.freeze():
        assert torch.equal(model(x), plain(x))
        for load, source in (gp.WeightManager(model).reload, other), (model.load_state_dict, plain):
            load(source.state_dict())
            assert torch.equal(model(x), source(x))
    assert all(buffer.is_pinned() for buffer in model.blocks.buffers())
    assert torch.equal(restore_blocks(model, "cuda")(x), plain(x))


def test_all_tools_together():
    plain, x = packed("fp8_block", activations="a16"), rows(8, "cuda")
    model = chunk_modules(offload_blocks(copy.deepcopy(plain), "cuda"), "blocks.*", 4)
    gp.warm_up(regionally_compile(model, example_inputs=x), max_tokens=8)
    with torch.no_grad(), gp.freeze():
        output = model(x)
    assert_rows_close(output, plain.cuda()(x), 3e-2)


def test_graph_capture_is_refused():
    model, x = pair(2)[1], torch.randn(4, 1024, device="cuda")
    with pytest.raises(ValueError, match="records CUDA graphs"):
        regionally_compile(model, mode="reduce-overhead")
    with pytest.raises(RuntimeError, match="cannot be captured"):  # noqa: SIM117
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            model(x + 1)
