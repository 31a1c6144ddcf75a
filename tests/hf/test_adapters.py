"""PEFT's LoRA on a model on Glowplug, against the same adapter on decoded weights."""

import copy
import warnings
from contextlib import AbstractContextManager, ExitStack

import pytest
import torch

import glowplug as gp
from glowplug.errors import UnsupportedWarning
from tests.hf.adapter_support import (
    ATTENTION,
    MLP,
    adapted_pair,
    lora,
    peft,
    quantized_and_decoded,
    record_on_tapes,
    save_adapter,
    step_logits,
    switching_steps,
)
from tests.hf.fused.conftest import block_calls  # noqa: F401
from tests.hf.support import error, padded, tiny

full = pytest.mark.full
ONE_BLOCK = {"num_hidden_layers": 1}


@pytest.fixture
def events(monkeypatch, request):
    request.getfixturevalue("block_calls")
    return record_on_tapes(monkeypatch)


def warmed(family="llama", form="fp8_channel", **options):
    model, stock = quantized_and_decoded(family, form, cache_tokens=128, page_size=8, **options)
    gp.warm_up(model, cudagraph_capture_sizes=[2], max_seq_len=16)
    return model, stock


def check_each_switch(model, stock, folder, count_replays, tolerance):
    """Change both models' adapters in each way. After each, three steps replay a graph."""
    first = save_adapter(folder / "first", stock, lora(ATTENTION + MLP, lora_alpha=16))
    second = save_adapter(folder / "second", stock, lora(ATTENTION + MLP, lora_alpha=32))
    models = [peft.PeftModel.from_pretrained(m, first, torch_device="cpu") for m in (model, stock)]
    batch = padded(5, 3)
    for name, change in switching_steps(first, second):
        with ExitStack() as stack:
            for result in map(change, models):
                if isinstance(result, AbstractContextManager):
                    stack.enter_context(result)
            earlier = count_replays()
            ours, theirs = (step_logits(each, batch) for each in models)
        assert error(ours, theirs) < tolerance, name
        assert count_replays() == earlier + 3, name


@pytest.mark.parametrize("fuse", [True, pytest.param(False, marks=full)])
def test_graphs_follow_each_change_to_the_adapters(fuse, events, tmp_path):
    model, stock = warmed(sizes=ONE_BLOCK, fuse=fuse)
    check_each_switch(model, stock, tmp_path, lambda: events.count("replay"), 1e-4)
    assert len(model.glowplug_report.fused) == fuse


def test_switching_back_captures_nothing_and_a_disabled_adapter_is_the_fused_model(events):
    (model, stock), batch = warmed(), padded(5, 3)
    plain = step_logits(model, batch)
    ours, _ = adapted_pair(model, stock, lora(layers_to_transform=[1]))
    ours.eval()
    assert model.glowplug_report.unfused == {
        "model.layers.1": "self_attn.q_proj has an active adapter"
    }
    for expected_captures in 2, 0:
        events.clear()
        assert error(step_logits(ours, batch), plain) > 0.01
        with ours.disable_adapter():
            assert torch.equal(step_logits(ours, batch), plain)
            assert not model.glowplug_report.unfused
        assert (events.count("capture"), events.count("replay")) == (expected_captures, 6)


@full
def test_only_a_few_sets_of_graphs_are_kept(events):
    from glowplug.hf.decoder_state import MAX_GRAPH_SETS

    model, _ = warmed(sizes=ONE_BLOCK)
    ours, batch = peft.get_peft_model(model, lora()).eval(), padded(2, 2)
    for scale, captures in *((n, 1) for n in range(MAX_GRAPH_SETS + 1)), (1, 0), (0, 1):
        events.clear()
        model.model.layers[0].self_attn.q_proj.set_scale("default", scale)
        step_logits(ours, batch)
        assert events.count("capture") == captures


@full
def test_a_batch_of_mixed_adapters_runs_without_graphs(events, tmp_path):
    model, stock = warmed()
    first, second = (save_adapter(tmp_path / name, stock, lora()) for name in "ab")
    models = [peft.PeftModel.from_pretrained(each, first) for each in (model, stock)]
    batch = padded(5, 3)
    for each in models:
        each.load_adapter(second, "other")
    for names, replays in (
        (None, 3),
        (["other", "__base__"], 0),
        (["default", "other"], 0),
        (None, 3),
    ):
        events.clear()
        options = {"adapter_names": names} if names else {}
        assert error(*(step_logits(each, batch, **options) for each in models)) < 1e-4
        assert events.count("replay") == replays


@full
@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_transformers_own_methods_and_the_greedy_loop(events, tmp_path):
    (model, stock), batch = warmed(), padded(5, 3)
    first, second = (save_adapter(tmp_path / name, stock, lora("all-linear")) for name in "ab")
    texts = []
    for change in (
        lambda each: each.load_adapter(first),
        lambda each: (each.load_adapter(second, "other"), each.set_adapter("other")),
        lambda each: each.disable_adapters(),
        lambda each: (each.enable_adapters(), each.set_adapter("default")),
        lambda each: each.load_adapter(second, "default", hotswap=True),
    ):
        events.clear()
        for each in model, stock:
            change(each)
        ours, theirs = (each.generate(**batch, max_new_tokens=6) for each in (model, stock))
        assert torch.equal(ours, theirs)
        assert events.count("replay") == 5
        texts.append(str(ours))
    assert len(set(texts)) == 3


@full
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:.*save_embedding_layers")
@pytest.mark.parametrize(
    ("family", "options", "config"),
    [
        ("qwen3", {"quantize_head": "fp8_channel"}, {"targets": ["lm_head", "embed_tokens"]}),
        ("qwen3", {}, {"modules_to_save": ["lm_head"], "lora_dropout": 0.5}),
        ("qwen3_moe", {}, {"target_parameters": ["gate.weight"]}),
    ],
    ids=["head and embedding", "a copied head", "routers"],
)
def test_adapters_outside_the_blocks_linear_layers(family, options, config, events):
    model, stock = warmed(family, **options)
    models, batch = (
        [each.eval() for each in adapted_pair(model, stock, lora(**config))],
        padded(5, 3),
    )
    for captures in 2, 0:
        events.clear()
        assert error(*(step_logits(each, batch) for each in models)) < 1e-4
        with models[0].disable_adapter(), models[1].disable_adapter():
            assert error(*(step_logits(each, batch) for each in models)) < 1e-4
        assert (events.count("capture"), events.count("replay")) == (captures, 6)


@full
def test_dropout_is_captured_only_while_it_is_on(events):
    model, stock = warmed(sizes=ONE_BLOCK)
    (ours, theirs), batch = adapted_pair(model, stock, lora(lora_dropout=0.5)), padded(5, 3)
    expected = step_logits(theirs.eval(), batch)
    assert error(step_logits(ours.train(), batch), expected) > 0.01
    assert error(step_logits(ours.eval(), batch), expected) < 1e-4


@full
def test_another_kind_of_adapter_runs_without_graphs_and_says_so(events):
    (model, stock), batch = warmed(), padded(5, 3)
    config = peft.IA3Config(
        target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False
    )
    ours, theirs = adapted_pair(model, stock, config)
    with pytest.warns(UnsupportedWarning, match=r"without CUDA graphs.*ia3"):
        assert error(step_logits(ours, batch), step_logits(theirs, batch)) < 1e-4
    assert "replay" not in events
    step_logits(ours.unload(), batch)
    assert events.count("replay") == 3


@full
@pytest.mark.parametrize("adapt_first", [False, True])
def test_nothing_compiles_when_adapters_come_and_go(adapt_first):
    model = gp.hf.convert(tiny("llama", **ONE_BLOCK).bfloat16(), quantize="fp8_channel")
    ours = peft.get_peft_model(model, lora("all-linear")).eval() if adapt_first else None

    def sweep(expected_fused):
        assert len(model.glowplug_report.fused) == expected_fused
        cache = gp.hf.PagedCache()
        for count in 4, 3, 1:
            model(torch.empty(1, count, dtype=torch.long, device="meta"), None, None, cache)

    with gp.offline("sm90"), torch.no_grad():
        gp.warm_up(model.to("meta"), max_tokens=4)
        with gp.freeze():
            ours = ours or peft.get_peft_model(model, lora("all-linear")).eval()
            sweep(expected_fused=0)
            with ours.disable_adapter():
                sweep(expected_fused=1)
            ours.unload()
            sweep(expected_fused=1)


def test_what_needs_the_weights_values_is_refused():
    model, stock = quantized_and_decoded("llama", sizes=ONE_BLOCK)
    ids = torch.arange(2, 7)[None]
    plain = model(ids).logits
    for options in {"use_dora": True}, {"init_lora_weights": "pissa"}:
        with pytest.raises(RuntimeError, match=r"DoRA.*PiSSA"):
            peft.get_peft_model(model, lora(**options))
        assert torch.equal(model(ids).logits, plain)

    ours, theirs = adapted_pair(model, stock, lora())
    for merge in (
        ours.merge_adapter,
        ours.merge_and_unload,
        lambda: ours.merge_adapter(safe_merge=True),
    ):
        with pytest.raises(RuntimeError, match="merge it into the dense model"):
            merge()
        assert error(ours(ids).logits.detach(), theirs(ids).logits.detach()) < 1e-4


@pytest.mark.filterwarnings("ignore:target_parameters", "ignore:The following .*_pattern")
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"targets": "all-linear"}, "experts of model.layers.0.mlp.experts"),
        ({"targets": ["q_proj", "down_proj"]}, "experts"),
        ({"targets": r".*\.(q|down)_proj"}, "experts"),
        ({"target_parameters": ["mlp.experts.gate_up_proj"]}, "experts"),
        ({"targets": ["q_proj"], "modules_to_save": ["o_proj"]}, "modules_to_save includes"),
        ({"bias": "all"}, "does not train the bias"),
        ({}, None),
    ],
)
def test_a_request_that_peft_would_skip_warns(config, message):
    stock = tiny("qwen3_moe", attention_bias=True, **ONE_BLOCK)
    model = gp.hf.convert(copy.deepcopy(stock))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UnsupportedWarning)
        peft.get_peft_model(stock, lora(**config))
        if message is None:
            peft.get_peft_model(model, lora(**config))
            return
    with pytest.warns(UnsupportedWarning, match=message):
        peft.get_peft_model(model, lora(**config))
