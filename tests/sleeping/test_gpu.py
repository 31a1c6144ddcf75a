"""What only a GPU shows: memory that goes back to the driver, pinned copies, and real graphs."""

import copy
import gc

import pytest
import torch

import glowplug as gp
from tests.weights.support import Checkpoint, Model, inputs

pytestmark = pytest.mark.gpu

# Several hundred MiB of weights, so that the allocator's rounding does not count.
LARGE = {
    "vocab_size": 32768,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
}


def warmed_model(family="llama", **sizes):
    """Return a model with decode graphs, and the weights that it was made from, on the host."""
    from tests.hf.support import tiny

    stock = tiny(family, **sizes).bfloat16()
    weights = copy.deepcopy(stock.state_dict())
    model = gp.hf.convert(stock, quantize="fp8_channel", device="cuda")
    gp.warm_up(model, max_tokens=64, cudagraph_capture_sizes=[1, 4], max_seq_len=1024)
    return model, weights


def logits_of(model):
    ids = torch.arange(2, 29, device="cuda").view(3, 9)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(ids, **options).logits).cpu()


def reserved_bytes():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.mark.parametrize("keep_weights", [True, False])
def test_sleep_frees_95_percent_of_the_models_memory(keep_weights):
    # cuBLAS's workspace belongs to the process, so it is made first.
    square = torch.ones(64, 64, dtype=torch.bfloat16, device="cuda")
    torch.nn.functional.linear(square, square)
    others = reserved_bytes()
    model, _ = warmed_model(**LARGE)
    logits_of(model)
    awake = reserved_bytes() - others
    assert gp.sleep(model, keep_weights).held == ()
    asleep = torch.cuda.memory_reserved() - others
    print(f"reserved for the model: {awake} bytes awake, {asleep} asleep")
    assert asleep <= 0.05 * awake


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_graphs_give_the_same_results_after_wake_and_memory_stays_flat(family, monkeypatch):
    model, weights = warmed_model(family)
    manager = gp.WeightManager(model)
    manager.reload(weights)
    expected, replays, replay = logits_of(model), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(1) or replay(g))
    allocated = []
    with gp.freeze():
        for keep_weights in (True, False) * 3:
            gp.sleep(model, keep_weights)
            allocated.append(torch.cuda.memory_allocated())
            # A graph that still pointed to the old addresses would now read these.
            trainer = [torch.full((2**18,), torch.nan, device="cuda") for _ in range(32)]
            gp.wake(model)
            if not keep_weights:
                manager.reload(weights)
            assert torch.equal(logits_of(model), expected)
            del trainer
    assert len(replays) == 6 * 3
    assert len(set(allocated[1:])) == 1


def test_the_host_copy_is_pinned_once():
    model, arguments = Model(Checkpoint("nvfp4"), "cuda").requires_grad_(False), inputs("cuda")
    expected, num_allocations = model(*arguments), []
    for _ in range(3):
        gp.sleep(model)
        assert all(piece.is_pinned() for piece in model.norm.weight.saved.storage._host_pieces)
        gp.wake(model)
        num_allocations.append(torch.cuda.host_memory_stats()["num_host_alloc"])
    assert len(set(num_allocations)) == 1
    assert torch.equal(model(*arguments), expected)


def test_a_wake_without_enough_memory_can_be_repeated():
    model, _ = warmed_model(**LARGE)
    expected = logits_of(model)
    half_of_the_weights = gp.sleep(model).freed_bytes // 2
    allocated = torch.cuda.memory_allocated()
    _, total_bytes = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(
        (reserved_bytes() + half_of_the_weights) / total_bytes
    )
    try:
        with pytest.raises(torch.OutOfMemoryError):
            gp.wake(model)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_allocated() == allocated
    gp.wake(model)
    assert torch.equal(logits_of(model), expected)
