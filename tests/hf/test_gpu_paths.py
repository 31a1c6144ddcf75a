"""What only a GPU shows of process groups, graph capture, RoPE and fallbacks."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import glowplug as gp
from glowplug._util.resources import spare_gpu_bytes
from glowplug.errors import UnsupportedWarning
from tests.hf.support import padded, tiny
from tests.hf.test_rotary import MODELS
from tests.support import python

pytestmark = pytest.mark.gpu

EXCHANGE = """
import datetime, sys, torch, torch.distributed as dist
from glowplug.parallel.ranks import BackgroundRankGroup, RankGroup, _timeout_of

timeout = datetime.timedelta(seconds=47)
dist.init_process_group(sys.argv[2] or None, "file://" + sys.argv[1], timeout, 1, 0)
group = dist.group.WORLD
assert RankGroup(group).device == torch.device("cuda", 0), RankGroup(group).device
assert _timeout_of(group) == timeout, _timeout_of(group)
# `gather` needs no collective for one rank, but `gather_bytes` always runs them.
for ranks in RankGroup(group), BackgroundRankGroup(group):
    assert ranks.gather_bytes(b"hello") == [b"hello"]
dist.destroy_process_group()
"""


@pytest.mark.parametrize("backend", ["", "nccl"], ids=["unnamed", "nccl"])
def test_ranks_exchange_on_the_gpu(backend, tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    result = python("-c", EXCHANGE, tmp_path / "store", backend, check=False, **loopback)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def recorder():
    from glowplug._util.graph_capture import CudaRecorder

    return CudaRecorder(torch.device("cuda", 0))


def allocated_outside_graph_pools():
    segments = torch.cuda.memory_snapshot()
    return sum(s["allocated_size"] for s in segments if tuple(s["segment_pool_id"]) == (0, 0))


def test_a_graph_survives_torch_freeing_its_cublas_workspaces(recorder):
    # A long K and few outputs, so that cuBLAS is likely to split K through its workspace.
    x = torch.randn(8, 65536, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(64, 65536, device="cuda", dtype=torch.bfloat16)
    expected = (x.float() @ weight.float().T).cpu()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    replay, output = recorder(lambda: x @ weight.T)

    # This is what Inductor does whenever it records a graph of its own.
    before = allocated_outside_graph_pools()
    torch._C._cuda_clearCublasWorkspaces()
    assert allocated_outside_graph_pools() == before, "the graph points to memory that was freed"
    torch.cuda.empty_cache()
    bystander = torch.ones(2**26, dtype=torch.uint8, device="cuda")
    replay()
    assert bystander.eq(1).all()
    assert (output.float().cpu() - expected).norm() < 0.02 * expected.norm()


def test_a_dropped_graph_is_not_collected_during_a_capture(recorder):
    x = torch.ones(8, device="cuda")
    held = [recorder(lambda: x + 1)]

    def run():
        if torch.cuda.is_current_stream_capturing():
            # Leave the first graph in a cycle, and allocate enough to start a collection.
            cycle = [held.pop()]
            cycle.append(cycle)
            del cycle
            _ = [[] for _ in range(10 * gc.get_threshold()[0])]
        return x * 2

    replay, output = recorder(run)
    replay()
    assert output.tolist() == [2] * 8
    assert gc.isenabled()


def during_capture(recorder, work):
    """Run `work` in another thread while a graph is being captured, and return its future."""
    x, futures = torch.ones(8, device="cuda"), []

    def run():
        if torch.cuda.is_current_stream_capturing():
            futures.append(pool.submit(work))
            futures[0].exception(timeout=60)
        return x * 2

    with ThreadPoolExecutor(1) as pool:
        # Load the kernel beforehand.
        pool.submit(work).result()
        replay, output = recorder(run)
    replay()
    assert output.tolist() == [2] * 8
    return futures[0]


def test_another_thread_can_draw_from_its_own_generator_during_capture(recorder):
    generator, values = torch.Generator("cuda"), torch.empty(64, device="cuda")
    during_capture(recorder, lambda: values.zero_().uniform_(1, 2, generator=generator)).result()
    assert values.min() >= 1


def test_the_default_generator_during_capture_is_as_documented(recorder):
    values = torch.empty(64, device="cuda")
    error = during_capture(recorder, values.uniform_).exception()
    if torch.__version__ >= (2, 13):
        assert error is None
    elif torch.__version__ < (2, 12):
        assert "Offset increment outside graph capture" in str(error)
    assert values.uniform_(1, 2).min() >= 1


@pytest.mark.parametrize("family", ["gemma3_text", "olmo3"])
def test_rope_for_each_layer_type_compiles_nothing(family):
    model = gp.hf.convert(tiny(family, **MODELS[family]).bfloat16(), device="cuda")
    gp.warm_up(model, max_tokens=256, cudagraph_capture_sizes=[1, 4], max_seq_len=256)
    with gp.freeze():
        for lengths in (1,), (6, 2), (48,), (33, 5, 9):
            batch = {name: tensor.cuda() for name, tensor in padded(*lengths).items()}
            tokens = model.generate(**batch, max_new_tokens=3)
            assert tokens.shape == (len(lengths), max(lengths) + 3)


def test_a_described_family_that_reads_the_host_runs_eagerly():
    model = gp.hf.convert(tiny("starcoder2").bfloat16(), device="cuda")
    batch = {name: tensor.cuda() for name, tensor in padded(6, 2).items()}
    expected = model.generate(**batch, max_new_tokens=3)
    model.model.norm.forward = lambda x, norm=model.model.norm.forward: (x.sum().item(), norm(x))[1]
    with pytest.warns(UnsupportedWarning, match="cannot be captured"):
        gp.warm_up(model, max_tokens=256, cudagraph_capture_sizes=[1, 4], max_seq_len=256)
    assert torch.equal(model.generate(**batch, max_new_tokens=3), expected)
    assert model.generate(**batch, max_new_tokens=3, do_sample=True).shape[0] == 2
    torch.cuda.empty_cache()


def test_attention_that_falls_to_torch_warns():
    with pytest.warns(gp.FallbackWarning, match="at most 256; it is 520"):
        gp.warm_up(gp.PagedAttention(2, 2, 520, device="cuda"), max_tokens=1)


def test_spare_memory_is_within_the_device():
    device = torch.device("cuda", 0)
    assert 0 < spare_gpu_bytes(device) <= torch.cuda.get_device_properties(device).total_memory
