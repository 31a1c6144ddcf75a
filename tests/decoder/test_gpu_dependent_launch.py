"""What only a GPU shows of dependent launch."""

import pytest
import torch

from glowplug._util.graph_capture import CudaRecorder
from glowplug.decoder import check_dependent_launch, dependent_launches
from glowplug.decoder.dependent_launch import why_unavailable
from glowplug.jit.dependent import launch_mode
from glowplug.jit.runtime import runtime_for
from tests.decoder.support import DESIGNS, Stack, make_block, quantized, random_norm
from tests.jit.dependent_kernels import run_scale, scale_binary

pytestmark = pytest.mark.gpu


@pytest.fixture
def cuda():
    device = torch.device("cuda", 0)
    if reason := why_unavailable(device):
        pytest.skip(reason)
    return device


def chain(x, weight, length=64):
    """Each kernel reads what the one before wrote, and reuses the memory of the one before that."""
    for _ in range(length):
        x = run_scale(runtime_for(x.device), scale_binary(), x, weight)
    return x


@pytest.mark.parametrize("size", [100, 2**22], ids=["one program", "many waves"])
def test_a_chain_of_dependent_kernels_is_exact(cuda, size):
    x, weight = torch.randn(size, device=cuda), torch.full((size,), 2.0, device=cuda)
    count_before = launch_mode.dependent_count
    with dependent_launches(True):
        assert torch.equal(chain(x, weight), x * 2.0**64)
        assert launch_mode.dependent_count == count_before + 64
        replay, output = CudaRecorder(cuda)(lambda: chain(x, weight))
    for _ in range(32):
        x.normal_()
        replay()
        assert torch.equal(output, x * 2.0**64)


@pytest.mark.parametrize(
    "design",
    [DESIGNS["llama"], quantized(DESIGNS["llama"]), DESIGNS["qwen3-moe"], DESIGNS["gemma3"]],
    ids=["llama", "quantized", "qwen3-moe", "gemma3"],
)
@pytest.mark.parametrize("num_seqs", [1, 7])
def test_fused_blocks_give_the_same_bits_with_it(cuda, design, num_seqs):
    blocks = [make_block(design, "triton", cuda) for _ in range(4)]
    assert blocks[0].why_unfused() is None
    stack = Stack(design, blocks, random_norm(design.hidden, design).to(cuda), num_seqs, 600)
    stack.step(torch.randn(num_seqs, 599, design.hidden).to(design.dtype).unbind())
    batch, rotation = stack.describe([1] * num_seqs)
    x = torch.empty(num_seqs, design.hidden, dtype=design.dtype, device=cuda)

    def set_inputs(trial):
        x.normal_(generator=torch.Generator(cuda).manual_seed(trial))

    choice = check_dependent_launch(lambda: stack.run(x, batch, rotation), set_inputs, cuda)
    # Only a step with equal bits is timed. Which way is faster is for the benchmark to show.
    assert choice.dependent_us is not None, choice
    assert min(choice.dependent_us, choice.ordinary_us) > 0


def test_the_gpu_is_usable_after_a_failed_capture(cuda):
    x, weight = torch.ones(2, 128, device=cuda)

    def step():
        result = chain(x, weight, length=2)
        if launch_mode.dependent:
            # A capture cannot wait for the GPU.
            result.sum().item()
        return result

    stream = torch.cuda.current_stream()
    assert "its capture failed" in check_dependent_launch(step, x.fill_, cuda).reason
    assert torch.cuda.current_stream() == stream
    assert torch.equal(chain(x.normal_(), weight), x)
