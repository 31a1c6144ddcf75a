"""A KV cache never mixes old and new weights in silence, and a failed call frees its pages."""

import copy
import warnings
from functools import partial

import pytest
import torch

import glowplug as gp
from glowplug.weights.failure import set_reload_error
from tests.hf.batching.support import config, generation, one_by_one, tokens_of
from tests.hf.support import cache_of, tiny
from tests.hf.test_generation import CACHE, pages, pair, replays  # noqa: F401

full = pytest.mark.full
IDS = torch.arange(2, 9)[None]


@pytest.fixture
def model(request):
    """It has decode graphs."""
    request.getfixturevalue("replays")
    model, _ = pair("llama", cache_tokens=256)
    gp.warm_up(model, cudagraph_capture_sizes=[4], max_seq_len=64)
    return model


def pages_used(model):
    return model.model.forward.pool.used


def reload(model):
    gp.WeightManager(model).reload(tiny("llama").state_dict())


class Streamer:
    """Calls a function when it is given the third token."""

    def __init__(self, function):
        self.function, self.count = function, 0

    def put(self, tokens):
        self.count += 1
        if self.count == 4:
            self.function()

    def end(self):
        pass


def test_a_cache_from_before_a_reload_is_refused_until_it_is_reset(model):
    cache = cache_of(model(IDS))
    reload(model)
    generate = partial(model.generate, max_new_tokens=2)
    for stale in cache, copy.deepcopy(cache):
        for call, ids in (model, IDS[:, :1]), (model, IDS), (generate, IDS.repeat(1, 2)):
            with pytest.raises(ValueError, match=r"has been reloaded.*reset"):
                call(ids, **{CACHE: stale})
    assert cache.get_seq_length() == 7
    cache.reset()
    assert torch.equal(model(IDS, **{CACHE: cache}).logits, model(IDS).logits)
    model(IDS[:, :1], **{CACHE: copy.deepcopy(cache)})


def test_the_reload_of_another_model_leaves_a_cache_alone(model):
    cache = cache_of(model(IDS))
    reload(pair("llama")[0])
    model(IDS[:, :1], **{CACHE: cache})
    assert cache.get_seq_length() == 8


@pytest.mark.parametrize("do_sample", [False, True])
def test_generate_notices_a_reload_or_a_refusal_between_its_steps(model, do_sample):
    options = {"max_new_tokens": 8, "do_sample": do_sample}
    with pytest.raises(ValueError, match="has been reloaded"):
        model.generate(IDS, **options, streamer=Streamer(lambda: reload(model)))
    with pytest.raises(gp.ReloadError, match="writing"):
        model.generate(
            IDS, **options, streamer=Streamer(lambda: set_reload_error(model, "writing"))
        )


@pytest.mark.parametrize("path", ["", "model", "model.layers.1.mlp", "model.norm", "lm_head"])
def test_no_step_skips_the_refusal_of_any_part(model, path):
    expected = model(IDS[:, :1]).logits
    set_reload_error(model.get_submodule(path), "writing")
    for ids in IDS[:, :1], IDS:
        with pytest.raises(gp.ReloadError, match="writing"):
            model.forward(ids)
    set_reload_error(model, None)
    assert torch.equal(model(IDS[:, :1]).logits, expected)


def run_request_with(model, change, *, shares):
    """Make `change` before the second step of a request, and return the result."""
    manager = model.init_continuous_batching(generation(), config(allow_block_sharing=shares))
    step, steps = manager._generation_step, []

    def change_and_step():
        steps.append(None)
        if len(steps) == 2:
            change()
        step()

    manager._generation_step = change_and_step
    manager.start()
    try:
        manager.add_request([3, 4, 5])
        return manager.get_result(timeout=60)
    finally:
        manager.stop()


@pytest.fixture(params=["paged", pytest.param("stock", marks=full)])
def batched(request):
    """A model with our attention, or with transformers' own."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gp.errors.UnsupportedWarning)
        ignore = ["*.self_attn"] if request.param == "stock" else []
        model = gp.hf.convert(tiny("llama"), page_size=4, ignore=ignore)
        assert ("forward" in vars(model)) == (request.param == "paged")
        yield model


def test_a_request_in_flight_does_not_cross_a_reload_in_silence(batched):
    result = run_request_with(batched, lambda: reload(batched), shares=True)
    assert "were reloaded" in result.error
    with pytest.warns(RuntimeWarning, match="1 requests were in flight"):
        assert run_request_with(batched, lambda: reload(batched), shares=False).error is None


def test_a_batch_obeys_a_refusal_of_a_module_that_it_may_not_call(batched):
    # As under a CUDA graph, nothing calls this one.
    batched.unused = torch.nn.Identity()
    result = run_request_with(
        batched, lambda: set_reload_error(batched.unused, "writing"), shares=True
    )
    assert "writing" in result.error


@full
def test_a_persistent_manager_shares_no_prefix_across_a_reload(batched):
    prompts = [list(range(2, 30))]
    for _ in range(2):
        results = batched.generate_batch(prompts, generation(), config(), persistent_manager=True)
        assert tokens_of(results) == one_by_one(batched, prompts)
        reload(batched)


def interrupt_at(length):
    """Return a stopping criterion that raises."""

    def criterion(input_ids, scores, **_):
        if input_ids.shape[1] >= length:
            raise KeyboardInterrupt
        return torch.zeros(len(input_ids), dtype=torch.bool)

    return criterion


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True},
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 2},
        {"guidance_scale": 2.0},
        {"prefill_chunk_size": 4},
    ],
    ids=str,
)
def test_an_interrupted_generate_holds_no_pages(model, options):
    with pytest.raises(KeyboardInterrupt) as failure:
        model.generate(IDS, max_new_tokens=9, stopping_criteria=[interrupt_at(11)], **options)
    # This keeps the frames alive, as an `except` block or a notebook does.
    assert failure.tb is not None
    assert pages_used(model) == 0


def test_an_assistant_holds_no_pages_even_if_the_model_is_not_on_glowplug(model):
    with pytest.raises(KeyboardInterrupt) as failure:
        tiny("llama").generate(
            IDS, max_new_tokens=9, assistant_model=model, stopping_criteria=[interrupt_at(11)]
        )
    assert failure.tb is not None
    assert model.model.forward.pool.capacity > pages_used(model) == 0


def test_the_greedy_loop_leaves_a_given_cache_ready_for_the_same_call(model):
    expected = model.generate(IDS, max_new_tokens=8)
    cache = cache_of(model(IDS[:, :3]))
    with pytest.raises(KeyboardInterrupt):
        model.generate(IDS, **{CACHE: cache}, max_new_tokens=8, streamer=Streamer(interrupt))
    assert (cache.get_seq_length(), pages_used(model)) == (3, 1)
    assert torch.equal(model.generate(IDS, **{CACHE: cache}, max_new_tokens=8), expected)


def test_a_retry_inside_the_except_block_has_all_pages():
    model, stock = pair(cache_tokens=12)
    try:
        model.generate(IDS, max_new_tokens=20)
    except gp.hf.OutOfPagesError:
        output = model.generate(IDS, max_new_tokens=5)
    assert torch.equal(output, stock.generate(IDS, max_new_tokens=5))


def test_a_forward_that_fails_after_the_decoder_holds_no_pages(model):
    cache = cache_of(model(IDS[:, :3]))
    for arguments in {}, {CACHE: cache}:
        with pytest.raises(IndexError) as failure:
            model(IDS, labels=IDS + 96, **arguments)
        assert failure.tb is not None
        assert (cache.get_seq_length(), pages_used(model)) == (3, 1)


def test_an_interrupted_copy_of_a_shared_page_loses_no_page(model, monkeypatch):
    cache = cache_of(model(IDS))
    branch = copy.deepcopy(cache)
    with monkeypatch.context() as patch:
        patch.setattr(pages.PagePool, "copy_page", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model(IDS, **{CACHE: branch})
    assert pages_used(model) == 2
    assert torch.equal(*(model(IDS, **{CACHE: each}).logits for each in (branch, cache)))
    del cache, branch
    assert pages_used(model) == 0
