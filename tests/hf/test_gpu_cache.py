"""Sliding windows and recurrent states under real CUDA graphs."""

import copy

import pytest
import torch

import glowplug as gp
from tests.hf.support import cache_of, error, tiny
from tests.hf.test_generation import CACHE
from tests.hf.test_recurrent_cache import stock_hybrid
from tests.hf.test_windows import check_freeing_changes_no_bit

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("fuse", [True, False])
def test_graphs_need_no_page_behind_a_window(fuse):
    stock = tiny("qwen3", sliding_window=100, head_dim=64).half()
    model = gp.hf.convert(stock, device="cuda", fuse=fuse)
    gp.warm_up(model, max_tokens=256, cudagraph_capture_sizes=[4], max_seq_len=1024)
    with gp.freeze():
        check_freeing_changes_no_bit(model, lengths=(70, 5, 33), steps=400)


def test_copies_and_speculation_leave_the_right_states():
    stock = stock_hybrid(linear_key_head_dim=16, linear_value_head_dim=16)
    model = gp.hf.convert(copy.deepcopy(stock).half(), device="cuda")
    gp.warm_up(model, max_tokens=256, cudagraph_capture_sizes=[4], max_seq_len=1024)
    ids = torch.randperm(94)[None, :70].cuda() + 2
    with gp.freeze():
        if getattr(model, "_is_stateful", False):
            cache = cache_of(model(ids[:, :-1]))
        else:
            cache = gp.hf.PagedCache()
            lookup = {"prompt_lookup_num_tokens": 4, "max_matching_ngram_size": 1}
            ids = model.generate(ids, max_new_tokens=16, **lookup, **{CACHE: cache})
        expected = stock(ids.cpu(), use_cache=False).logits[:, -1:]
        branch = copy.deepcopy(cache)
        branch.batch_repeat_interleave(3)
        for each, num_rows in (branch, 3), (cache, 1):
            logits = model(ids[:, -1:].expand(num_rows, 1), **{CACHE: each}).logits
            assert error(logits, expected.expand(num_rows, 1, -1)) < 3e-2
