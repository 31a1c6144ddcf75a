"""CUDA graphs, late compiles and the offline cache, on a real GPU."""

import json

import pytest
import torch

import glowplug as gp
from glowplug.formats import get_format
from glowplug.jit.runtime import runtime_for
from tests.samples import Block, block_inputs
from tests.support import FORMATS, assert_rows_close, python, triton_compiles

pytestmark = pytest.mark.gpu

formats = pytest.mark.parametrize("form", FORMATS)


def warm_block(form, **options):
    block = Block(form, "cuda", **options)
    assert gp.warm_up(block, max_tokens=4096).on_gpu
    return block


def capture(block, inputs):
    graph = torch.cuda.CUDAGraph()
    with gp.freeze(), torch.cuda.graph(graph):
        output = block(*inputs)
    return graph, output


@formats
@pytest.mark.parametrize("sequences", [[(1, 900)], [(1, 70)] * 24, [(300, 400), (1, 900)]])
def test_a_graph_captured_with_no_rehearsal_follows_its_inputs(form, sequences):
    block, inputs = warm_block(form, backend="triton"), block_inputs(sequences, "cuda")
    graph, output = capture(block, inputs)
    for _ in range(3):
        for held, new in zip(inputs[:-1], block_inputs(sequences, "cuda"), strict=False):
            held.copy_(new)
        graph.replay()
        assert output.isfinite().all()
        assert torch.equal(output, block(*inputs))
        # A far larger call must not disturb the graph's scratch memory.
        block(*block_inputs([(4096, 4096)], "cuda"))


@formats
def test_a_graph_replays_weights_that_were_loaded_after_it(form):
    block, other = warm_block(form, backend="triton"), Block(form, "cuda", backend="triton")
    inputs = block_inputs([(1, 100)], "cuda")
    graph, output = capture(block, inputs)
    block.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(output, other(*inputs))


@formats
def test_no_late_compile_and_no_host_read(form):
    runtime_for(torch.device("cuda"))._launchers.clear()
    block = warm_block(form)
    batches = [block_inputs([(n, n + 600)], "cuda") for n in (*range(1, 70), 129, 257, 1000, 4096)]
    with triton_compiles() as events, gp.freeze():
        torch.cuda.set_sync_debug_mode("error")
        try:
            outputs = [block(*inputs) for inputs in batches]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert events == []
    assert all(output.isfinite().all() for output in outputs)


def test_a_cache_built_with_no_gpu_is_hit(tmp_path):
    command = "-m", "glowplug", "warmup", "--json", "--max-tokens", 16, "--cache-dir", tmp_path
    target = f"sm{gp.Target.detect().arch}"
    built = json.loads(python(*command, "--target", target, CUDA_VISIBLE_DEVICES="").stdout)
    served = json.loads(python(*command).stdout)
    assert built["compiled"] > 0
    assert (served["on_gpu"], served["compiled"], served["cached"]) == (True, 0, built["compiled"])


def test_moving_a_layer_repacks_it():
    layer = Block("nvfp4").linear
    x = torch.randn(4, 512, dtype=torch.bfloat16)
    expected = layer(x)
    assert layer.cuda().backend == "triton"
    assert_rows_close(layer(x.cuda()), expected.float())
    torch.cuda._sleep(10**8)
    assert torch.equal(layer.to("cpu", non_blocking=True)(x), expected)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_warmup_leaves_the_callers_state_alone(backend):
    block = Block("bf16", "cuda", backend=backend)
    inputs = block_inputs([(3, 90)], "cuda")

    def state():
        held = (t.reshape(-1).view(torch.uint8).clone() for t in (*block.buffers(), *inputs[:-1]))
        return [*held, torch.cuda.get_rng_state()]

    before = state()
    gp.warm_up(block, max_tokens=64)
    assert all(map(torch.equal, before, state()))


def test_torch_compile_and_side_streams():
    block, inputs = warm_block("fp8_block"), block_inputs([(9, 90)], "cuda")
    expected, stream = block(*inputs), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        output = torch.compile(block, fullgraph=True)(*inputs)
    stream.synchronize()
    assert torch.equal(output, expected)


@pytest.mark.parametrize("form", FORMATS[1:])
def test_quantizing_gives_the_same_bits_as_on_the_cpu(form):
    x, rounding = torch.randn(512, 2048).bfloat16().float(), get_format(form).round_activations
    assert torch.equal(rounding(x.cuda(), None).cpu(), rounding(x, None))
    weights = (gp.quantize(dense, form).dequantize().cpu() for dense in (x.cuda(), x))
    assert torch.equal(*weights)
