"""Ranks generate the same text and stop together, whatever their seeds, clocks and users' code."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch

import glowplug as gp
from tests.hf.exports import stock_load
from tests.hf.parallel.support import IDS, PROMPTS, load, saved
from tests.hf.support import transformers
from tests.hf.test_generation import stand_in_for_cuda
from tests.parallel.support import on_ranks

pytestmark = pytest.mark.slow


def add_noise(input_ids, scores):
    return scores + torch.randn_like(scores)


def stop_at_ten(input_ids, scores, **kwargs):
    return torch.full((len(input_ids),), input_ids.shape[1] >= 10)


def generate_in_all_ways(model, rank):
    """Only rank 0 has the seed of the oracle, and only one rank has each piece of user's code."""
    first, last = rank in (None, 0), rank in (None, 1)
    ways = {
        "sampling": {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
        "beams": {"num_beams": 3},
        "sampled beams": {"num_beams": 2, "do_sample": True},
        "processor": {"do_sample": True, "logits_processor": [add_noise] if first else []},
        "criterion": {"stopping_criteria": [stop_at_ten] if last else None},
        "strided prompt": {
            "input_ids": IDS[:, :1],
            "attention_mask": torch.ones(1, 1, dtype=torch.long).expand(2, 1),
        },
        "lookup": {
            "prompt_lookup_num_tokens": 3,
            "input_ids": IDS[:1].repeat(1, 2),
            "attention_mask": torch.ones(1, 14, dtype=torch.long),
        },
    }
    texts = {}
    for name, options in ways.items():
        torch.manual_seed(100 + (rank or 0))
        texts[name] = model.generate(**PROMPTS | options, max_new_tokens=6)
        # Rank 0 goes on as one rank would.
        texts[f"random number after {name}"] = torch.rand(1)
    return texts


class Collector:
    def put(self, tokens):
        pass

    def end(self):
        pass


def generate_on_rank(group, folder):
    model, rank = load(folder, group, page_size=4), group.rank()
    texts = generate_in_all_ways(model, rank)

    def draw_on_rank_1(*args):
        torch.rand(7 * rank)

    # Rank 1 then samples from other numbers, as a GPU of another kind would.
    hook = model.register_forward_hook(draw_on_rank_1)
    torch.manual_seed(100 + rank)
    options = {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2, "max_new_tokens": 6}
    assert torch.equal(model.generate(**PROMPTS, **options), texts["sampling"])
    with pytest.raises(RuntimeError, match="rank 1 has chosen other tokens"):
        model.generate(**PROMPTS, **options, streamer=Collector())
    hook.remove()

    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            patch.setattr(transformers.MaxTimeCriteria, "__call__", staticmethod(stop_at_ten))
        assert model.generate(**PROMPTS, max_new_tokens=6, max_time=1000).shape == (2, 10)

    for name, options in {
        "input_ids": {"input_ids": IDS + rank},
        "max_new_tokens": {"input_ids": IDS, "max_new_tokens": 3 + rank},
        "max_length": {"input_ids": IDS, "max_length": np.int64(9 + rank)},
        "generation_config": {
            "input_ids": IDS,
            "generation_config": transformers.GenerationConfig(num_beams=1 + rank),
        },
    }.items():
        with pytest.raises(ValueError, match=f"same {name} in generate: rank 0 has"):
            model.generate(**options)
    with pytest.raises(ValueError, match="cannot generate with assistant_model"):
        model.generate(IDS[:1], assistant_model=model)
    return texts


def test_ranks_generate_what_rank_0_would_alone(tmp_path):
    folder = saved(tmp_path, "llama")
    expected = generate_in_all_ways(stock_load(folder), None)
    first, second = on_ranks(2, generate_on_rank, folder)
    own_number = torch.rand(1, generator=torch.Generator().manual_seed(101))
    for name, text in expected.items():
        assert torch.equal(first[name], text), name
        assert torch.equal(second[name], own_number if "random" in name else text), name


def replay_on_rank(group, folder):
    events = stand_in_for_cuda(pytest.MonkeyPatch())
    model, rank = load(folder, group, page_size=4), group.rank()
    gp.warm_up(model, max_seq_len=16, cudagraph_capture_sizes=[4])
    pool = model.model.forward.pool

    def generate():
        events.clear()
        return model.generate(**PROMPTS, max_new_tokens=6)

    text = generate()
    assert events.count(4) == 5

    # Only rank 1 keeps a cache, as if its collector were late. All must grow and capture again.
    capacity = pool.capacity
    kept = model(IDS[:1].repeat(1, 4)[:, : 4 * capacity - 4], None, None, gp.hf.PagedCache())
    kept = kept if rank == 1 else None
    assert torch.equal(generate(), text)
    assert (events.count("capture"), pool.capacity > capacity) == (1, True)
    del kept

    if rank == 1:
        model.model.norm.weight.data = model.model.norm.weight.data.clone()
    assert torch.equal(generate(), text)
    assert events.count("capture") == 1

    for module in model.model.layers[0], model:
        hook = module.register_forward_hook(lambda *args: None) if rank == 0 else None
        with pytest.raises(ValueError, match="same parts that hooks leave to CUDA graphs"):
            generate()
        if hook is not None:
            hook.remove()
    assert torch.equal(generate(), text)
    run_out_of_pages(group, folder)
    return text, pool.capacity


def run_out_of_pages(group, folder):
    rank = group.rank()
    model = load(folder, group, page_size=4, cache_tokens=16)
    cache = gp.hf.PagedCache()
    model(IDS[:1], None, None, cache)
    # The original has to copy its last page only where this is still there.
    duplicate = copy.deepcopy(cache)
    duplicate = duplicate if rank == 1 else None
    model(IDS[:1, :1], None, None, cache)
    with pytest.raises(gp.hf.OutOfPagesError, match="needs 5 pages"):
        model(IDS[:1], None, None, cache)
    del duplicate
    model(IDS[:1], None, None, cache)

    def run_out(*args):
        raise torch.OutOfMemoryError("no memory")

    model = load(folder, group, page_size=4)
    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            patch.setattr(model.model.forward.pool, "_new_tensor", run_out)
        with pytest.raises(gp.hf.OutOfPagesError, match="one of the ranks has no room"):
            model(IDS)
    model(IDS)


def slide_on_rank(group, folder):
    """Rank 1 frees no pages at first, since a loop of its own could crop the cache."""
    sizes, stock_loop = [], transformers.GenerationMixin._beam_search

    def own_loop(*args, **kwargs):
        return stock_loop(*args, **kwargs)

    for loop in own_loop if group.rank() == 1 else stock_loop, stock_loop:
        model = load(folder, group, page_size=4)
        with mock.patch.object(transformers.GenerationMixin, "_beam_search", loop):
            text = model.generate(**PROMPTS, max_new_tokens=30, num_beams=2)
        sizes.append([pool.capacity for pool in model.model.forward.memory.pools])
    return text, sizes


def test_ranks_keep_their_pools_alike_while_they_free_pages_behind_windows(tmp_path):
    folder = saved(tmp_path, "qwen3")
    expected = stock_load(folder).generate(**PROMPTS, max_new_tokens=30, num_beams=2)
    (text, sizes), (other_text, other_sizes) = on_ranks(2, slide_on_rank, folder)
    assert text.tolist() == other_text.tolist() == expected.tolist()
    assert sizes == other_sizes
    (_, kept), (_, freed) = sizes
    assert freed < kept


def test_ranks_capture_replay_grow_and_run_out_of_pages_together(tmp_path):
    folder = saved(tmp_path, "llama")
    expected = stock_load(folder).generate(**PROMPTS, max_new_tokens=6)
    first, second = on_ranks(2, replay_on_rank, folder, timeout=30)
    assert torch.equal(first[0], expected)
    assert torch.equal(second[0], expected)
    assert first[1] == second[1]
