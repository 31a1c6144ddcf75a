"""The whole decode step on a graph: the head, hooks, metadata and the greedy loop."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug._util.graph_capture import garbage_collection_paused
from glowplug.backends import choices
from glowplug.ops.limits import Limits
from tests.hf.support import cache_of, error, padded, transformers
from tests.hf.test_generation import CACHE, pair, replays  # noqa: F401

greedy = pytest.importorskip("glowplug.hf.greedy")
step = pytest.importorskip("glowplug.hf.step")
decoder = pytest.importorskip("glowplug.hf.decoder")

pytestmark = pytest.mark.usefixtures("replays")


@pytest.fixture
def events(request):
    """The captures so far, and the batch size of each replay."""
    return request.getfixturevalue("replays")


def warmed(family="llama", sizes=(1, 4), max_seq_len=64, cache_tokens=512):
    model, stock = pair(family, cache_tokens=cache_tokens)
    gp.warm_up(model, cudagraph_capture_sizes=sizes, max_seq_len=max_seq_len)
    return model, stock


def decode_once(model, ids, **options):
    """Return the output for the last of `ids`, after a prefill of the others."""
    cache = cache_of(model(ids[:, :-1]))
    return model(ids[:, -1:], **{CACHE: cache}, **options)


@pytest.fixture
def ids():
    return torch.randint(2, 96, (3, 6))


@pytest.mark.parametrize("family", ["gemma2", "granitemoe"])
def test_the_graph_gives_the_logits_as_the_model_scales_them(family, events, ids, monkeypatch):
    model, stock = pair(family, cache_tokens=512)
    model.config.final_logit_softcapping = stock.config.final_logit_softcapping = 0.7
    gp.warm_up(model, cudagraph_capture_sizes=[4], max_seq_len=64)
    for options in {}, {"logits_to_keep": 1}, {"attention_mask": torch.ones(3, 6)}:
        ours, theirs = decode_once(model, ids, **options), decode_once(stock, ids, **options)
        assert (type(ours), list(ours), ours.loss) == (type(theirs), list(theirs), None)
        assert error(ours.logits, theirs.logits) < 1e-4
    logits, cache = decode_once(model, ids, return_dict=False)
    assert events == ["capture"] + [4] * 4

    # With a replay that does nothing, no head runs, and the logits are those of the last step.
    graph = model.model.forward.state.current_graphs(with_head=True).for_rows(3)
    monkeypatch.setitem(vars(graph), "replay", lambda: None)
    assert torch.equal(model(ids[:, :1], **{CACHE: cache}).logits, logits)


def test_a_warmup_captures_again_only_after_tuning_has_chosen(events, monkeypatch):
    model, _ = warmed(sizes=(4,))
    gp.warm_up(model, cudagraph_capture_sizes=(4,), max_seq_len=64)
    assert events == ["capture"]
    chosen = {choices.Subject("a spec", "triton", False): (choices.Choice(1, 8, "vendor"),)}
    monkeypatch.setitem(choices._in_force, None, chosen)
    gp.warm_up(model, cudagraph_capture_sizes=(4,), max_seq_len=64)
    assert events == ["capture"] * 2


def test_calls_that_need_more_than_logits_still_work(events, ids):
    model, stock = warmed()
    for options, field, expected_events in (
        ({"labels": ids[:, :1], "shift_labels": ids[:, :1].clone()}, "loss", []),
        ({"logits_to_keep": torch.tensor([0, 0])}, "logits", ["capture", 4]),
        ({"output_hidden_states": True}, "hidden_states", []),
        ({}, "logits", [4]),
    ):
        events.clear()
        ours, theirs = (decode_once(m, ids, **options)[field] for m in (model, stock))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
        assert events == expected_events
    ours, theirs = (decode_once(m.model, ids).last_hidden_state for m in (model, stock))
    assert error(ours, theirs) < 1e-4
    assert events == [4, 4]


def test_a_wrong_mask_is_refused_at_a_decode_step(ids):
    model, _ = warmed()
    cache = cache_of(model.generate(ids, max_new_tokens=2, return_dict_in_generate=True))
    for mask, message in (torch.eye(3, 8), "differs from the one"), (torch.ones(3, 9), "must be"):
        with pytest.raises(ValueError, match=message):
            model(ids[:, :1], attention_mask=mask, **{CACHE: cache})
    assert cache.get_seq_length() == 7


@pytest.mark.parametrize(
    ("path", "events_with_hook"),
    [
        ("model.layers.1.mlp", []),
        ("lm_head", ["capture", 4, 4]),
        ("model", ["capture", 4, 4]),
        ("", [4, 4]),
    ],
)
def test_a_hook_fires_at_every_step_and_the_graphs_return(path, events_with_hook, events, ids):
    (model, stock), calls = warmed(), []
    expected = stock.generate(ids, max_new_tokens=3)
    events.clear()
    with model.get_submodule(path).register_forward_hook(lambda *_: calls.append(1)):
        assert torch.equal(model.generate(ids, max_new_tokens=3), expected)
    assert (len(calls), events) == (3, events_with_hook)
    events.clear()
    assert torch.equal(model.generate(ids, max_new_tokens=3), expected)
    assert events == [4, 4]


def test_a_global_hook_keeps_steps_eager(events, ids):
    model, _ = warmed()
    with nn.modules.module.register_module_forward_pre_hook(lambda *_: None):
        decode_once(model, ids)
    assert events == ["capture"]


class CountingHead(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def test_changes_to_the_head_are_followed(events, ids):
    model, stock = warmed("gemma2")

    def check(expected_events):
        events.clear()
        assert error(decode_once(model, ids).logits, decode_once(stock, ids).logits) < 1e-4
        assert events == expected_events

    model.lm_head = stock.lm_head = nn.Linear(64, 96).requires_grad_(False)
    check(["capture", 4])
    model.lm_head.weight.data = torch.randn(96, 64)
    check(["capture", 4])
    model.config.final_logit_softcapping = stock.config.final_logit_softcapping = 0.3
    check(["capture", 4])
    model.lm_head.requires_grad_(True)
    assert decode_once(model, ids).logits.requires_grad
    assert events[-2:] == ["capture", 4]
    # A user's class stays out of the graph: only the two prefills and the two steps call it.
    model.lm_head = stock.lm_head = CountingHead(64, 96).requires_grad_(False)
    check([4])
    assert model.lm_head.calls == 4


def test_a_change_between_a_prefill_and_its_decode_step_is_followed(events, ids):
    model, _ = warmed()
    # Making any layer has the next step look at the model's layers again.
    gp.Linear(torch.zeros(8, 8))
    cache = cache_of(model(ids))
    model.lm_head = nn.Linear(64, 96).requires_grad_(False)
    events.clear()
    model(ids[:, :1], **{CACHE: cache})
    assert events == ["capture", 4]


def test_copies_have_their_own_graphs_and_a_deleted_model_is_freed(events, ids, monkeypatch):
    model, stock = warmed()
    expected = stock.generate(ids, max_new_tokens=3)
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.model.norm.weight.zero_()
    for twin in twins:
        events.clear()
        gp.warm_up(twin, cudagraph_capture_sizes=[4], max_seq_len=64)
        assert torch.equal(twin.generate(ids, max_new_tokens=3), expected)
        assert events == ["capture", 4, 4]

    # A real graph keeps no Python objects.
    monkeypatch.setattr(decoder.graphs.CudaRecorder, "__call__", lambda _, run: (list, run()))
    gp.warm_up(model, cudagraph_capture_sizes=[3], max_seq_len=64)
    model.generate(ids, max_new_tokens=3)
    gc.collect()
    weight = weakref.ref(model.lm_head.weight)
    with garbage_collection_paused():
        del model
        assert weight() is None


@pytest.mark.parametrize("copied", [False, True])
def test_forward_outlives_its_model(copied, events, ids):
    model, stock = warmed()
    if copied:
        model = copy.deepcopy(model)
    forward, gone = model.forward, weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None
    torch.testing.assert_close(forward(ids).logits, stock(ids).logits, atol=1e-4, rtol=1e-4)


def test_forward_looks_like_the_method_that_it_replaces(events, ids):
    model, stock = warmed()
    forward = model.forward
    assert (forward.__name__, forward.__self__) == ("forward", model)
    assert (forward.__func__, forward.__code__) == (stock.forward.__func__, stock.forward.__code__)
    model.forward = torch.compile(forward, backend="eager")
    torch.testing.assert_close(model(ids).logits, stock(ids).logits, atol=1e-4, rtol=1e-4)


def test_the_default_sizes_reach_64_or_the_limit():
    assert decoder._capture_sizes(Limits()) == (1, 2, 4, 8, 16, 32, 48, 64)
    assert decoder._capture_sizes(Limits(max_seqs=20)) == (1, 2, 4, 8, 16, 20)
    assert decoder._capture_sizes(Limits(max_seqs=1)) == (1,)


def test_caches_that_take_turns_on_a_graph_stay_apart(events):
    model, stock = warmed(sizes=[4])
    first, second = torch.randint(96, (3, 12)), torch.randint(96, (2, 12))
    caches = [cache_of(model(rows[:, :3])) for rows in (first, second)]
    batches = [(first, caches[0]), (second, caches[1])]
    for end in range(4, 11):
        if end == 6:
            # A copy shares a half-filled page, and goes on with other tokens.
            fork = torch.cat([first[:, :5], torch.randint(96, (3, 7))], dim=1)
            batches.append((fork, copy.deepcopy(caches[0])))
        if end == 8:
            caches[1].reorder_cache(torch.tensor([1, 0]))
            second.copy_(second.flip(0))
        if end == 10:
            caches[0].crop(-6)
            model(first[:, 3:9], **{CACHE: caches[0]})
        for rows, cache in batches:
            logits = model(rows[:, end - 1 : end], **{CACHE: cache}).logits
            assert error(logits, stock(rows[:, :end]).logits[:, -1:]) < 1e-4
    assert events == ["capture"] + [4] * 19


@pytest.mark.parametrize("sizes", [[2], [1]], ids=["graph", "eager"])
def test_only_new_pages_are_sent_to_the_device(sizes, monkeypatch):
    model, _ = warmed(sizes=sizes)
    batch = padded(15, 13)
    cache, sent = cache_of(model(**batch)), []
    model(batch["input_ids"][:, :1], **{CACHE: cache})

    def upload(values, device):
        if values.ndim == 2:
            sent.append(values.shape[1])
        return torch.from_numpy(values)

    monkeypatch.setattr(step, "upload", upload)
    for _ in range(4):
        model(batch["input_ids"][:, :1], **{CACHE: cache})
    # An eager step's table is as wide as its longest row, and is made anew when that changes.
    # Then all 9 pages are sent, except for page 0.
    assert sent == ([1, 1] if sizes == [2] else [8, 1])


class Streamer:
    def __init__(self):
        self.received = []

    def put(self, tokens):
        self.received.append((tokens.dtype, tokens.tolist()))

    def end(self):
        self.received.append("end")


@pytest.fixture
def reads(monkeypatch):
    """One entry for each step of the greedy loop."""
    waits, wait = [], greedy.Download.wait
    monkeypatch.setattr(greedy.Download, "wait", lambda self: waits.append(1) or wait(self))
    return waits


@pytest.mark.parametrize(
    ("lengths", "eos_steps", "max_seq_len"),
    [
        ((5,), [3], 64),
        ((5,), [0], 64),
        ((7, 2, 4), [], 64),
        ((7, 2, 4), [1], 64),
        ((7, 2, 4), [1, 5, 3], 64),
        ((7, 2, 4), [1, 5, 3], 9),
    ],
    ids=["one row", "ends at once", "no eos", "one row ends", "all end", "outgrows the graphs"],
)
def test_greedy_decoding_equals_transformers_loop(lengths, eos_steps, max_seq_len, reads):
    (model, stock), batch = warmed("qwen3", max_seq_len=max_seq_len), padded(*lengths)
    free_run = stock.generate(**batch, max_new_tokens=8)[:, max(lengths) :]
    eos_ids = [int(free_run[row, index]) for row, index in enumerate(eos_steps)] or None
    options = {"max_new_tokens": 8, "eos_token_id": eos_ids, "return_dict_in_generate": True}
    streamers = Streamer(), Streamer()
    ours = model.generate(**batch, **options, streamer=streamers[0])
    theirs = stock.generate(**batch, **options, streamer=streamers[1])
    assert (type(ours), list(ours)) == (type(theirs), list(theirs))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert streamers[0].received == streamers[1].received
    num_steps = ours.sequences.shape[1] - max(lengths)
    assert len(reads) == num_steps

    # The caches hold the same keys, those of the pad tokens included.
    mask = nn.functional.pad(batch["attention_mask"], (0, num_steps), value=1)
    arguments = {"attention_mask": mask, "position_ids": mask.sum(1, keepdim=True) - 1}
    logits = [
        each(output.sequences[:, -1:], **arguments, **{CACHE: cache_of(output)}).logits
        for each, output in ((model, ours), (stock, theirs))
    ]
    assert error(*logits) < 1e-4


def test_greedy_decoding_from_embeddings_and_for_one_token(reads, ids):
    models = warmed()
    for options in (
        {"inputs_embeds": torch.randn(2, 5, 64), "max_new_tokens": 4},
        {"inputs": ids.int(), "max_new_tokens": 1},
        {"inputs": ids, "max_new_tokens": 2, "prefill_chunk_size": 5},
    ):
        assert torch.equal(*(model.generate(**options) for model in models))
    assert len(reads) == 7


def test_a_step_that_is_not_needed_does_not_run_out_of_pages():
    (model, stock), ids = warmed(cache_tokens=8), torch.randint(2, 96, (1, 8))
    expected = stock.generate(ids, max_new_tokens=1)
    eos_id = int(expected[0, -1])
    assert torch.equal(model.generate(ids, max_new_tokens=5, eos_token_id=eos_id), expected)
    with pytest.raises(gp.hf.OutOfPagesError):
        model.generate(ids, max_new_tokens=5)


class StopsAtTen(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return torch.full((len(input_ids),), input_ids.shape[1] >= 10)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True},
        {"num_beams": 2},
        {"repetition_penalty": 3.0},
        {"stopping_criteria": [StopsAtTen()]},
        {"output_scores": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_decoding_replays_graphs_and_reads_the_mask_once(options, events, reads, monkeypatch):
    (model, stock), batch, masks_read, outputs = warmed(), padded(7, 2), [], []
    read_mask = torch.Tensor.numpy

    def numpy(tensor):
        if tensor.dtype == torch.bool:
            masks_read.append(tensor.shape[1])
        return read_mask(tensor)

    monkeypatch.setattr(torch.Tensor, "numpy", numpy)
    for each in model, stock:
        torch.manual_seed(1)
        outputs.append(
            each.generate(**batch, **options, max_new_tokens=5, return_dict_in_generate=True)
        )
    assert list(outputs[0]) == list(outputs[1])
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    assert (masks_read, reads) == ([7], [])
    assert events == ["capture"] + [4] * (outputs[0].sequences.shape[1] - 8)


def test_assisted_decoding_crops_the_caches_of_both_models():
    (model, stock), (assistant, _), batch = warmed(), warmed(), padded(6)
    tokens = model.generate(**batch, assistant_model=assistant, max_new_tokens=6)
    assert torch.equal(tokens, stock.generate(**batch, max_new_tokens=6))
    assert (model.model.forward.pool.used, assistant.model.forward.pool.used) == (0, 0)


def test_a_forward_that_is_patched_into_the_class_runs(ids, monkeypatch):
    model, stock = warmed()
    expected, forward = decode_once(stock, ids).logits, type(model).forward

    def negated(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        output.logits = -output.logits
        return output

    monkeypatch.setattr(type(model), "forward", negated)
    assert error(decode_once(model, ids).logits, -expected) < 1e-4
