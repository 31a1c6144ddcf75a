"""Recurrent states in the cache: generating, copies, failures, speculation and sleep."""

import copy

import pytest
import torch

import glowplug as gp
from tests.hf.support import cache_of, error, padded, tiny, transformers
from tests.hf.test_generation import CACHE, replays  # noqa: F401

HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}


def stock_hybrid(**changes):
    stock = tiny("qwen3_5_text", **copy.deepcopy(HYBRID) | changes)
    for block in stock.model.layers[::2]:
        # A slow decay, so that a token too many or too few in a state changes what follows.
        block.linear_attn.A_log.fill_(-3)
    # The pad token is then never chosen. `generate` would mask it in a draft model's input.
    stock.lm_head.weight[0] = 0
    return stock


def pair(**options):
    stock = stock_hybrid()
    return gp.hf.convert(copy.deepcopy(stock), page_size=4, **options), stock


def slots_used(model):
    return model.model.forward.memory.states.used


def check_goes_on(model, stock, cache, ids):
    """Check that `cache` holds a start of `ids`, by the logits of the rest."""
    start = cache.get_seq_length()
    logits = model(ids[:, start:], **{CACHE: cache}).logits
    assert error(logits, stock(ids, use_cache=False).logits[:, start:]) < 1e-4


def fail(*_):
    raise KeyboardInterrupt


@pytest.fixture
def ids():
    return torch.randint(2, 96, (2, 9))


@pytest.fixture
def events(request):
    return request.getfixturevalue("replays")


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}],
    ids=["greedy", "sampling", "beams"],
)
def test_generate_on_graphs_matches_stock(options, events):
    model, stock = pair()
    gp.warm_up(model, cudagraph_capture_sizes=[8], max_seq_len=128)
    # The second batch gets the slots that the first has used.
    for batch in padded(9, 6), padded(4):
        outputs = []
        for each in model, stock:
            torch.manual_seed(1)
            outputs.append(each.generate(**batch, max_new_tokens=7, **options))
        assert torch.equal(*outputs)
    assert (events, slots_used(model)) == (["capture"] + [8] * 12, 0)


def test_copies_and_selected_rows_go_their_own_ways(ids):
    model, stock = pair()
    cache = cache_of(model(ids[:, :5]))
    branch = copy.deepcopy(cache)
    assert slots_used(model) == 2
    branch.batch_select_indices(torch.tensor([1, 1, 0]))
    check_goes_on(model, stock, branch, torch.cat([ids[[1, 1, 0], :5], ids[0].view(3, 3)], 1))
    check_goes_on(model, stock, cache, ids)
    assert slots_used(model) == 5


def test_crop_is_refused_and_changes_nothing(ids):
    model, stock = pair()
    cache = cache_of(model(ids[:, :5]))
    assert not cache.is_croppable
    with pytest.raises(ValueError, match="recurrent layers cannot be cropped"):
        cache.crop(-1)
    cache.crop(0)
    assert cache.get_seq_length() == 5
    check_goes_on(model, stock, cache, ids)


@pytest.mark.parametrize("call", ["model", "decoder", "generate", "generate, later", "lookup"])
def test_a_call_that_fails_between_two_layers_leaves_the_states_as_they_were(call, ids):
    (model, stock), options = pair(), {"max_new_tokens": 20}
    if call == "lookup" and not getattr(model, "_is_stateful", False):
        ids, options["prompt_lookup_num_tokens"] = ids[:1].repeat(1, 2), 2
    cache = cache_of(model(ids[:, :5]))
    steps = iter([lambda: None] * 3 * (call in ("generate, later", "lookup")) + [fail])
    hook = model.model.layers[1].register_forward_hook(lambda *_: next(steps)())
    calls = {
        "model": lambda: model(ids[:, 5:], **{CACHE: cache}),
        "decoder": lambda: model.model(ids[:, 5:], **{CACHE: cache}),
    }
    with pytest.raises(KeyboardInterrupt):
        calls.get(call, lambda: model.generate(ids, **options, **{CACHE: cache}))()
    hook.remove()
    assert (cache.get_seq_length(), slots_used(model)) == (5, len(ids))
    check_goes_on(model, stock, cache, ids)


def test_a_replay_spoils_the_cache_only_if_it_fails_after_it_has_run(ids, events, monkeypatch):
    model, stock = pair()
    gp.warm_up(model, cudagraph_capture_sizes=[2], max_seq_len=64)
    cache = cache_of(model(ids[:, :5]))
    graph = model.model.forward.state.current_graphs(with_head=True).for_rows(2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(graph.inputs, "update", fail)
        model(ids[:, 5:6], **{CACHE: cache})
    check_goes_on(model, stock, cache, ids[:, :6])

    replay = graph.replay
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setitem(vars(graph), "replay", lambda: fail(replay()))
        model(ids[:, 6:7], **{CACHE: cache})
    with pytest.raises(ValueError, match="has lost its recurrent states"):
        model(ids[:, 6:7], **{CACHE: cache})
    cache.reset()
    check_goes_on(model, stock, cache, ids)


def test_the_greedy_loop_leaves_no_needless_step_in_a_returned_cache(ids, events):
    model, stock = pair()
    gp.warm_up(model, cudagraph_capture_sizes=[1], max_seq_len=64)
    prompt = ids[:1]
    new_tokens = stock.generate(prompt, max_new_tokens=8)[0, 9:].tolist()
    end = max(new_tokens[:6], key=new_tokens.index)
    options = {"max_new_tokens": 8, "eos_token_id": end}
    output = model.generate(prompt, **options, return_dict_in_generate=True)
    num_steps = new_tokens.index(end)
    assert events == ["capture"] + [1] * num_steps
    check_goes_on(model, stock, cache_of(output), output.sequences)
    # A cache that is dropped may be a step ahead.
    del output
    events.clear()
    assert model.generate(prompt, **options)[0, 9:].tolist() == new_tokens[: num_steps + 1]
    assert events == [1] * (num_steps + 1)


def speculate(model, prompt, **options):
    """Return the output, and the input of each step: a token and the drafts after it."""
    steps = []
    with model.register_forward_pre_hook(
        lambda _, __, call: steps.append(call["input_ids"][0].tolist()), with_kwargs=True
    ):
        return model.generate(prompt, max_new_tokens=16, **options), steps


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["prompt lookup", "hybrid model"])
def test_speculation_drafts_accepts_and_caches_as_stock_does(draft, events):
    model, stock = pair(cache_tokens=256)
    gp.warm_up(model, cudagraph_capture_sizes=[1], max_seq_len=128)
    prompt, cache = torch.randperm(94)[None, :60] + 2, gp.hf.PagedCache()
    ours = theirs = {"prompt_lookup_num_tokens": 4, "max_matching_ngram_size": 1}
    if draft == "hybrid model":
        similar = copy.deepcopy(stock)
        similar.lm_head.weight[1:] += 0.05 * torch.randn(95, 64)
        similar.generation_config.update(assistant_confidence_threshold=0, num_assistant_tokens=3)
        theirs = {"assistant_model": similar}
        ours = {"assistant_model": gp.hf.convert(copy.deepcopy(similar))}
    if getattr(model, "_is_stateful", False):
        # Older transformers refuse, whatever the cache can do.
        with pytest.raises(ValueError, match="stateful"):
            speculate(model, prompt, **ours)
        return
    output, steps = speculate(model, prompt, **ours, **{CACHE: cache})
    expected, expected_steps = speculate(stock, prompt, **theirs)
    assert (output.tolist(), steps) == (expected.tolist(), expected_steps)
    assert sum(map(len, steps)) > cache.get_seq_length(), "no draft was rejected"
    check_goes_on(model, stock, cache, output)
    assert events == ["capture", 1]


def test_sleep_frees_the_states_and_wake_brings_the_graphs_back(ids, events):
    model, stock = pair()
    gp.warm_up(model, cudagraph_capture_sizes=[4], max_seq_len=64)
    cache, layer = cache_of(model(ids)), model.model.layers[0].linear_attn.recurrent
    gp.sleep(model, keep_weights=True)
    assert not hasattr(layer.states, "tensors")
    gp.wake(model)
    with pytest.raises(ValueError, match="the model has slept"):
        model(ids[:, :1], **{CACHE: cache})
    assert torch.equal(*(each.generate(ids, max_new_tokens=4) for each in (model, stock)))
    assert events == ["capture"] * 2 + [4] * 3


def test_continuous_batching_is_refused():
    with pytest.raises(ValueError, match="state is not keys and values"):
        pair()[0].init_continuous_batching(transformers.GenerationConfig())
