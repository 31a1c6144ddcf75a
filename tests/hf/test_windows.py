"""Sliding-window layers free the pages behind their window, where nothing can need them again."""

import copy

import pytest
import torch

import glowplug as gp
from tests.hf.support import cache_of, error, padded, tiny, transformers
from tests.hf.test_generation import CACHE, replays  # noqa: F401


def pair(family="qwen3", page_size=4, cache_tokens=None, **changes):
    """Qwen3's first block has full attention, and its second a window of 6."""
    stock = tiny(family, **changes)
    options = {"page_size": page_size, "cache_tokens": cache_tokens}
    return gp.hf.convert(copy.deepcopy(stock), **options), stock


def pages_used(model):
    return [pool.used for pool in model.model.forward.memory.pools]


def pool_sizes(model):
    """Return the pages that each layer has memory for."""
    return [len(block.self_attn.paged.pages.k) for block in model.model.layers]


class Usage:
    """A streamer that notes the pages in use at each token."""

    def __init__(self, model):
        self.model, self.used, self.sizes = model, [], []

    def put(self, tokens):
        self.used.append(pages_used(self.model))
        self.sizes.append(pool_sizes(self.model) if any(self.used[-1]) else None)

    def end(self):
        pass


@pytest.mark.parametrize(
    ("window", "page_size", "early", "late"),
    [(8, 4, 25, 100), pytest.param(128, 64, 400, 4000, marks=pytest.mark.full)],
)
def test_a_windowed_layer_holds_no_more_pages_late_than_early(window, page_size, early, late):
    model, stock = pair(page_size=page_size, sliding_window=window)
    batch, usage = padded(5), Usage(model)
    ours = model.generate(**batch, max_new_tokens=late, streamer=usage)
    assert torch.equal(ours, stock.generate(**batch, max_new_tokens=late))
    assert usage.used[early] == [-(-(early + 4) // page_size), 3]
    assert usage.used[late] == [-(-(late + 4) // page_size), 3]
    assert usage.sizes[early][1] == usage.sizes[late][1] == 5


@pytest.mark.parametrize("has_graphs", [False, True], ids=["eager", "graphs"])
def test_the_first_decode_step_frees_the_pages_of_a_long_prompt(has_graphs, request):
    model, stock = pair(page_size=8)
    if has_graphs:
        request.getfixturevalue("replays")
        gp.warm_up(model, cudagraph_capture_sizes=[2], max_seq_len=128, max_tokens=128)
    batch, usage = padded(41, 26), Usage(model)
    ours = model.generate(**batch, max_new_tokens=2, streamer=usage)
    assert torch.equal(ours, stock.generate(**batch, max_new_tokens=2))
    assert usage.used[-1] == [6 + 4, 2 + 2]


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((9, 2, 5), {}),
        ((9, 2), {"do_sample": True, "num_return_sequences": 2}),
        ((9, 2), {"num_beams": 3}),
        ((50, 41), {"prefill_chunk_size": 4}),
        ((12,), {"prompt_lookup_num_tokens": 5, "max_matching_ngram_size": 1}),
    ],
    ids=["greedy", "sampling", "beams", "chunks", "prompt lookup"],
)
@pytest.mark.parametrize(
    "has_graphs", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "graphs"]
)
def test_generate_frees_pages_and_matches_stock(lengths, options, has_graphs, request):
    model, stock = pair()
    if has_graphs:
        events = request.getfixturevalue("replays")
        gp.warm_up(model, cudagraph_capture_sizes=[8], max_seq_len=256, max_tokens=16)
    batch, outputs, used = padded(*lengths), [], []
    hook = model.model.layers[0].self_attn.paged.register_forward_hook
    if not has_graphs:
        hook(lambda *_: used.append(pages_used(model)))
    for each in model, stock:
        torch.manual_seed(1)
        outputs.append(each.generate(**batch, max_new_tokens=40, **options))
    assert torch.equal(*outputs)
    assert pages_used(model) == [0, 0]
    if has_graphs:
        assert 8 in events
    else:
        full, windowed = used[-1]
        assert windowed <= full / 2


@pytest.mark.slow
def test_a_draft_model_with_a_window():
    (model, stock), (assistant, _) = pair(), pair()
    batch = padded(9)
    assistant.generation_config.assistant_confidence_threshold = 0
    assistant.generation_config.num_assistant_tokens = 12
    ours = model.generate(**batch, max_new_tokens=24, assistant_model=assistant)
    assert torch.equal(ours, stock.generate(**batch, max_new_tokens=24))


@pytest.mark.parametrize("way", ["given", "returned", "custom", "patched loop"])
def test_a_cache_that_the_user_can_reach_is_cropped_to_any_length(way, monkeypatch):
    model, stock = pair()
    batch, caches = padded(5), [gp.hf.PagedCache()]

    def decode(model, input_ids, **arguments):
        caches.append(arguments[CACHE])
        return sample(model, input_ids, **arguments)

    sample = type(model)._sample
    if way == "patched loop":
        sample = transformers.GenerationMixin._sample
        monkeypatch.setattr(transformers.GenerationMixin, "_sample", decode)
    options = {
        "given": {CACHE: caches[0]},
        "returned": {"return_dict_in_generate": True},
        "custom": {"custom_generate": decode},
    }
    ids = model.generate(**batch, max_new_tokens=30, **options.get(way, {}))
    if way == "returned":
        ids, caches = ids.sequences, [cache_of(ids)]
    caches[-1].crop(-25)
    logits = model(ids[:, 9:12], **{CACHE: caches[-1]}).logits
    assert error(logits, stock(ids[:, :12]).logits[:, 9:]) < 1e-4


@pytest.mark.parametrize("hooked", ["", "model"], ids=["model", "decoder"])
def test_a_hook_that_keeps_the_cache_may_go_on_but_not_crop_to_freed_pages(hooked):
    (model, stock), caches = pair(), []
    model.get_submodule(hooked).register_forward_hook(
        lambda *call: caches.append(cache_of(call[-1]))
    )
    ids = model.generate(**padded(5), max_new_tokens=30)
    assert pages_used(model) == [9, 3]
    with pytest.raises(ValueError, match="freed the pages behind its sliding window"):
        caches[-1].crop(-25)
    assert caches[-1].get_seq_length() == 34
    logits = model(ids[:, 34:], **{CACHE: caches[-1]}).logits
    assert error(logits, stock(ids).logits[:, 34:]) < 1e-4


@pytest.mark.slow
def test_a_model_with_an_adapter_frees_pages():
    peft = pytest.importorskip("peft")
    (model, stock), batch = pair(), padded(5)
    usage, outputs = Usage(model), []
    for each, streamer in (model, usage), (stock, None):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False
        )
        adapted = peft.get_peft_model(each, config).eval()
        outputs.append(adapted.generate(**batch, max_new_tokens=30, streamer=streamer))
    assert torch.equal(*outputs)
    assert usage.used[-1] == [9, 3]


def test_a_model_with_only_windows_generates_past_cache_tokens():
    model, stock = pair("mistral", cache_tokens=16, sliding_window=5)
    batch = padded(7)
    assert torch.equal(*(m.generate(**batch, max_new_tokens=40) for m in (model, stock)))
    with pytest.raises(gp.hf.OutOfPagesError):
        model.generate(**batch, max_new_tokens=40, **{CACHE: gp.hf.PagedCache()})


@pytest.mark.parametrize(("cache_tokens", "sizes"), [(None, [100, 11]), (200, [50, 51])])
def test_warmup_and_wake_reserve_room_for_windows_only(cache_tokens, sizes, request):
    events = request.getfixturevalue("replays")
    model, stock = pair(cache_tokens=cache_tokens)
    gp.warm_up(model, cudagraph_capture_sizes=[2], max_seq_len=400, max_tokens=16)
    assert pool_sizes(model) == sizes
    gp.sleep(model, keep_weights=True)
    gp.wake(model)
    batch = padded(8, 5)
    assert torch.equal(*(m.generate(**batch, max_new_tokens=30) for m in (model, stock)))
    assert (pool_sizes(model), events.count("capture")) == (sizes, 2)


def check_freeing_changes_no_bit(model, lengths, steps):
    """Compare the logits of a `generate` that frees pages with those of one that keeps them."""
    batch = {name: tensor.to(model.device) for name, tensor in padded(*lengths).items()}
    runs = []
    for options in {}, {CACHE: gp.hf.PagedCache()}:
        logits, usage = [], Usage(model)
        record = [lambda _, scores, logits=logits: logits.append(scores.clone()) or scores]
        model.generate(
            **batch, max_new_tokens=steps, logits_processor=record, streamer=usage, **options
        )
        runs.append((torch.stack(logits), usage.used[-1][-1]))
    (freeing, pages_left), (keeping, all_pages) = runs
    assert pages_left < all_pages
    assert torch.equal(freeing, keeping)


@pytest.mark.kernel
@pytest.mark.full
@pytest.mark.not_simulated
@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"batch_invariant": True}], ids=str)
def test_the_kernels_need_no_freed_page(options, device):
    stock = tiny("qwen3").half()
    model = gp.hf.convert(stock, device=device, backend="triton", page_size=16, **options)
    check_freeing_changes_no_bit(model, lengths=(47, 31), steps=4)
