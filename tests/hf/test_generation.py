"""The paged cache under `generate`, and decode steps through the graphs' fixed buffers."""

import copy
import inspect
import weakref

import pytest
import torch

import glowplug as gp
from tests.fusion.support import outside_backend
from tests.hf.support import cache_of, error, padded, tiny, transformers

graphs = pytest.importorskip("glowplug.hf.graphs")
pages = pytest.importorskip("glowplug.hf.pages")

CACHE = (
    "cache"
    if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters
    else "past_key_values"
)


def pair(family="qwen3", **options):
    stock = tiny(family)
    return gp.hf.convert(copy.deepcopy(stock), page_size=4, **options), stock


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((9, 2, 5), {"do_sample": True, "top_k": 20, "num_return_sequences": 2}),
        ((9, 2), {"num_beams": 3}),
        ((9, 2), {"use_cache": False}),
        ((9, 2), {"prefill_chunk_size": 4}),
        ((30,), {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 1}),
    ],
    ids=["sampling", "beams", "no cache", "chunks", "speculation"],
)
def test_each_way_of_generating_matches_stock(lengths, options):
    models, batch, outputs = pair("llama"), padded(*lengths), []
    for model in models:
        torch.manual_seed(1)
        outputs.append(model.generate(**batch, max_new_tokens=14, **options))
    assert torch.equal(*outputs)
    assert models[0].model.forward.pool.used == 0


@pytest.mark.parametrize("make", [gp.hf.PagedCache, transformers.DynamicCache])
def test_a_cache_is_filled_in_place_and_its_copies_go_their_own_ways(make):
    (model, stock), prefix, cache = pair(), torch.randint(96, (1, 6)), make()
    model(prefix, **{CACHE: cache})
    for twin in [copy.deepcopy(cache), copy.deepcopy(cache), cache]:
        ids = torch.cat([prefix, torch.randint(1, 96, (1, 3))], 1)
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 5}
        assert torch.equal(
            model.generate(ids, **options, **{CACHE: twin}), stock.generate(ids, **options)
        )


def test_other_inputs_and_outputs():
    model, stock = pair("llama")
    ids, right = torch.randint(96, (2, 7)), padded(7, 3)["attention_mask"].flip(1)
    packed = torch.tensor([[0, 1, 2, 0, 1, 0, 1], [0, 1, 2, 3, 4, 5, 6]])
    for arguments in (
        {"inputs_embeds": torch.randn(2, 7, 64)},
        {"input_ids": ids, "position_ids": packed, "use_cache": False},
        {"input_ids": ids, "attention_mask": right},
    ):
        ours, theirs = (m(**arguments, output_hidden_states=True) for m in (model, stock))
        assert ours.keys() == theirs.keys()
        kept = arguments.get("attention_mask", torch.ones(2, 7)).bool()
        assert error(ours.hidden_states[-1][kept], theirs.hidden_states[-1][kept]) < 1e-4
    hidden, cache = model.model(ids, None, return_dict=False)
    assert (hidden.shape, cache.get_seq_length()) == ((2, 7, 64), 7)
    assert model(ids, attention_mask=ids * 0).logits.isfinite().all()


def test_what_paged_attention_cannot_do_is_refused():
    (model, stock), ids = pair(), torch.randint(96, (1, 5))
    cache = cache_of(model(ids))
    for arguments, message in (
        ({"attention_mask": torch.ones(1, 1, 5, 5)}, "takes no other kind"),
        ({"is_causal": False}, "always causal"),
        ({"output_attentions": True}, "no attention weights"),
        ({CACHE: cache_of(stock(ids))}, "cannot use this DynamicCache"),
        ({CACHE: cache_of(pair()[0](ids))}, "another model"),
        ({CACHE: cache, "attention_mask": torch.arange(10)[None] > 0}, "differs from the one"),
    ):
        with pytest.raises(ValueError, match=message):
            model(ids, **arguments)
    with pytest.raises(ValueError, match="StaticCache"):
        model.generate(ids, max_new_tokens=1, cache_implementation="static")
    with pytest.raises(IndexError):
        model(ids + 96, **{CACHE: cache})
    assert cache.get_seq_length() == 5


def test_running_out_of_pages_is_a_clear_error_and_frees_them():
    (model, stock), batch = pair(cache_tokens=24), padded(8, 3)
    with pytest.raises(gp.hf.OutOfPagesError, match="needs 7 pages of 4 tokens and has 6; raise"):
        model.generate(**batch, max_new_tokens=20)
    assert torch.equal(*(m.generate(**batch, max_new_tokens=5) for m in (model, stock)))


def stand_in_for_cuda(monkeypatch):
    """Stand in for CUDA: a replay runs the captured call again, on the tensors that it had."""
    events = []

    class Recorder:
        supports = staticmethod(lambda device: True)

        def __init__(self, device):
            events.append("capture")

        def __call__(self, run):
            output = run()

            def replay():
                events.append(len(output))
                output.copy_(run())

            return replay, output

    monkeypatch.setattr(graphs, "CudaRecorder", Recorder)
    return events


@pytest.fixture
def replays(monkeypatch):
    return stand_in_for_cuda(monkeypatch)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
def test_decode_steps_replay_the_graph_of_the_next_size(replays, family):
    model, stock = pair(family, cache_tokens=256)
    gp.warm_up(model, cudagraph_capture_sizes=[1, 4], max_seq_len=12)
    for lengths, expected in (
        ((3,), [1] * 4),
        ((5, 1, 2), [4] * 4),
        ((2,) * 5, []),
        ((10,), [1] * 2),
    ):
        batch, replays[:] = padded(*lengths), []
        assert torch.equal(*(m.generate(**batch, max_new_tokens=5) for m in (model, stock)))
        assert replays == expected


@pytest.mark.parametrize("backend", ["auto", ["outside", "torch"]], ids=["chosen", "preferred"])
def test_layers_on_a_back_end_from_outside_run_in_graphs(replays, backend):
    with outside_backend() as calls:
        (model, stock), batch = pair("mixtral", backend=backend), padded(5, 2, 3)
        gp.warm_up(model, cudagraph_capture_sizes=[4], max_seq_len=64)
        replays.clear()
        assert torch.equal(*(m.generate(**batch, max_new_tokens=4) for m in (model, stock)))
        assert replays == [4] * 3
        assert set(calls) == {"gemm", "moe", "attention"}


def test_graphs_are_captured_again_only_if_an_address_has_moved(replays):
    model, batch = pair()[0], padded(3)
    gp.warm_up(model, max_seq_len=16)

    def captures(**options):
        replays.clear()
        model.generate(**options or batch, max_new_tokens=3)
        assert replays[-1] != "capture"
        return replays.count("capture")

    gp.WeightManager(model).reload(tiny("qwen3").state_dict())
    assert captures() == 0
    packed = gp.quantize(torch.randn(96, 64), "mxfp4")
    source = {
        "model.layers.0.mlp.up_proj.weight": packed.values,
        "model.layers.0.mlp.up_proj.weight_scale": packed.scales,
    }
    gp.WeightManager(model).reload(source, partial=True, replace=True)
    cache = cache_of(model(**batch))
    model(batch["input_ids"][:, :1], **{CACHE: cache})
    assert replays[-2:] == ["capture", 1]
    model.model.norm.weight = torch.nn.Parameter(torch.ones(64), requires_grad=False)
    model(batch["input_ids"][:, :1], **{CACHE: cache})
    assert replays[-4:] == ["capture", 1, "capture", 1]
    # These need more pages than there are.
    assert captures(**padded(9, 9, 9)) == 1
    assert captures() == 0


def test_a_move_frees_the_pages_and_kept_experts_rule_out_graphs(replays):
    model = pair()[0]
    gp.warm_up(model, max_seq_len=16)
    pool = weakref.ref(model.model.forward.pool.layers[0].k)
    model.half()
    assert pool() is None
    with pytest.warns(RuntimeWarning, match="tanh"):
        model, replays[:] = gp.hf.convert(tiny("mixtral", hidden_act="tanh")), []
    gp.warm_up(model)
    assert replays == []


def test_compiled_blocks_share_their_graphs_whatever_the_depth():
    def graphs_for(depth):
        torch.compiler.reset()
        stock, batch, made = tiny("llama", num_hidden_layers=depth), padded(5, 3), []
        model = gp.hf.convert(copy.deepcopy(stock), page_size=4)
        gp.blocks.regionally_compile(model, backend=lambda graph, _: made.append(graph) or graph)
        assert torch.equal(*(m.generate(**batch, max_new_tokens=9) for m in (model, stock)))
        return len(made)

    assert graphs_for(1) == graphs_for(4) <= 4


def test_the_first_call_makes_the_pool_under_the_lock(monkeypatch):
    """Two threads would otherwise make one each, and the layers would have only one's pages."""
    # A copy starts without a pool.
    model, was_locked, init = copy.deepcopy(pair()[0]), [], pages.PagePool.__init__

    def record(*args):
        was_locked.append(model.model.forward._lock._is_owned())
        init(*args)

    monkeypatch.setattr(pages.PagePool, "__init__", record)
    model(**padded(3))
    assert was_locked == [True, True]
