"""Reloads under captured graphs, on a real GPU."""

import random

import pytest
import torch
from safetensors.torch import save_file

import glowplug as gp
from glowplug.bench.reload import peak_extra_bytes
from tests.parallel import test_shares as shares
from tests.parallel.support import on_ranks
from tests.support import BF16, FORMATS, uneven
from tests.warmup.test_gpu import capture
from tests.weights.support import PRODUCTS, Checkpoint, Model, addresses, differing, inputs, stream

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("tokens", [1, 200])
def test_a_graph_replays_reloaded_weights(form, tokens):
    a, b, arguments = Checkpoint(form), Checkpoint(form), inputs("cuda", tokens)
    model = Model(a, "cuda", "triton")
    gp.warm_up(model, max_tokens=tokens)
    first, places = model(*arguments), addresses(model)
    graph, output = capture(model, arguments)
    manager, held = gp.WeightManager(model), set()
    with gp.freeze():
        second = Model(b, "cuda", "triton")(*arguments)
        for checkpoint, expected in ((b, second), (a, first)) * 5:
            manager.reload(checkpoint.tensors())
            graph.replay()
            assert torch.equal(output, expected)
            held.add(torch.cuda.memory_allocated())
    assert len(held) == 1
    assert addresses(model) == places


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("source_device", ["cuda", "cpu"])
def test_a_graph_replays_dense_weights_that_the_kernel_has_quantized(form, source_device):
    old, arguments = Checkpoint(form), inputs("cuda")
    new = Checkpoint(form, scales_like=old)
    model = Model(old, "cuda", "triton")
    gp.warm_up(model, max_tokens=3)
    graph, output = capture(model, arguments)
    source = {name: tensor.to(source_device) for name, tensor in new.dense.items()}
    with gp.freeze():
        assert gp.WeightManager(model).reload(source).graphs_valid
    graph.replay()
    fresh = Model(new, "cuda", "triton")
    assert not differing(model, fresh)
    assert torch.equal(output, fresh(*arguments))


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("is_dense", [True, False])
def test_a_graph_replays_a_stream_whose_tensors_have_waited_on_the_host(form, is_dense):
    old, arguments = Checkpoint(form), inputs("cuda")
    new = Checkpoint(form, scales_like=old if is_dense else None)
    model = Model(old, "cuda", "triton")
    gp.warm_up(model, max_tokens=3)
    graph, output = capture(model, arguments)
    tensors = new.dense if is_dense else new.tensors()
    source = {name: tensor.cuda() for name, tensor in tensors.items()}
    with gp.freeze():
        stream(gp.WeightManager(model), source, random.Random(0))
    graph.replay()
    fresh = Model(new, "cuda", "triton")
    assert not differing(model, fresh)
    assert torch.equal(output, fresh(*arguments))


@pytest.mark.parametrize("form", [form for form in FORMATS if form != "bf16"])
@pytest.mark.parametrize("method", ["max", "search"])
def test_a_product_of_llama_is_quantized_in_place_with_no_temporary(form, method):
    dense = uneven(4096, 14336, dtype=BF16).cuda()
    expected = gp.Linear(gp.quantize(dense, form, method=method), backend="triton")
    layer = gp.Linear(gp.quantize(dense.flip(0), form, method=method), backend="triton")
    manager = gp.WeightManager(layer)
    assert peak_extra_bytes(lambda: manager.reload({"weight": dense}), dense.device) < 2**20
    assert not differing(layer, expected)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_one_bad_value_is_found_on_the_gpu(value):
    dense = uneven(1024, 4096, dtype=BF16).cuda()
    layer = gp.Linear(gp.quantize(dense, "fp8_block"), backend="triton")
    dense[777, 3001] = value
    with pytest.raises(ValueError, match="weight holds NaN or infinity"):
        gp.WeightManager(layer).reload({"weight": dense})


@pytest.mark.parametrize("form", ["nvfp4", "fp8_tensor"])
def test_a_graph_replays_a_file_with_an_idle_expert_and_older_names(form, tmp_path):
    checkpoint, arguments = Checkpoint(form), inputs("cuda")
    tensors = {
        name.replace("input_scale", "act_scale").replace(".k_scale", ".output_scale"): tensor
        for name, tensor in checkpoint.tensors().items()
        if not (name.startswith("experts.1.") and name.endswith("input_scale"))
    }
    save_file(tensors, tmp_path / "model.safetensors")
    for name in PRODUCTS:
        reached, idle = (checkpoint.weights[f"experts.{e}.{name}"] for e in range(2))
        idle.input_scale.copy_(reached.input_scale)

    model = Model(Checkpoint(form), "cuda", "triton")
    gp.warm_up(model, max_tokens=3)
    graph, output = capture(model, arguments)
    assert gp.WeightManager(model).reload([tmp_path / "model.safetensors"]).graphs_valid
    graph.replay()
    assert torch.equal(output, Model(checkpoint, "cuda", "triton")(*arguments))


def test_writes_wait_for_work_that_is_queued_on_another_stream():
    model, arguments = Model(Checkpoint("fp8_block"), "cuda", "triton"), inputs("cuda")
    expected, source = model(*arguments), Checkpoint("fp8_block").tensors()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        output = model(*arguments)
    gp.WeightManager(model).reload(source)
    torch.cuda.synchronize()
    assert torch.equal(output, expected)


@pytest.mark.parametrize("method", ["max", "search"])
@pytest.mark.parametrize("form", FORMATS)
def test_the_kernel_gives_a_share_the_scales_of_the_whole(tmp_path, form, method):
    file = tmp_path / "model.safetensors"
    save_file(shares.dense_checkpoint(1), file)
    model = shares.Builder(form, method, backend="triton").model(rank=1, size=2)
    manager = gp.WeightManager(model, shard=(1, 2))
    manager.load(shares.dense_checkpoint(0), "cuda")
    gp.warm_up(model, max_tokens=1)
    with gp.freeze():
        manager.reload(file)
    expected = shares.on_one_rank(shares.Builder(form, method), file)
    shares.assert_holds_half(model, expected, 1, "reload")


def _reload_shares_over_nccl(group, file):
    rank = group.rank()
    for form in FORMATS:
        model = shares.Builder(form, backend="triton").model(rank, 2, group)
        manager = gp.WeightManager(model)
        manager.load(shares.dense_checkpoint(0), rank)
        manager.reload(file)
        expected = shares.on_one_rank(shares.Builder(form), file)
        shares.assert_holds_half(model, expected, rank, form)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs 2 GPUs")
def test_ranks_exchange_their_peaks_over_nccl(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file(shares.dense_checkpoint(1), file)
    on_ranks(2, _reload_shares_over_nccl, file, timeout=600, backend="nccl")
