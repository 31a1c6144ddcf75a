"""A fused model is named, reloaded, cast, copied and freed as an unfused one is."""

import copy
import pickle
import weakref

import pytest
import torch

import glowplug as gp
from glowplug._util.graph_capture import garbage_collection_paused
from tests.hf.fused.support import BLOCKS, fused_and_unfused, prefill_and_decode, stock_model
from tests.hf.support import error
from tests.support import assert_rows_close


def test_names_and_state_dicts_are_those_of_an_unfused_model(block_calls):
    model, unfused = fused_and_unfused(stock_model("qwen3_moe"), quantize="nvfp4")
    prefill_and_decode(model)
    assert block_calls
    assert repr(model) == repr(unfused)
    assert list(model.state_dict()) == list(unfused.state_dict())


@pytest.mark.parametrize("how", ["checkpoint", "state dict", "assigned state dict"])
def test_a_reload_reaches_the_fused_blocks(how, tmp_path, block_calls):
    model, other = gp.hf.convert(stock_model("qwen3_moe")), stock_model("qwen3_moe")
    expected = prefill_and_decode(other)
    assert error(prefill_and_decode(model), expected) > 0.1
    block_calls.clear()
    if how == "checkpoint":
        other.save_pretrained(tmp_path)
        gp.WeightManager(model).reload(tmp_path)
    else:
        model.load_state_dict(gp.hf.convert(other).state_dict(), assign="assigned" in how)
    assert_rows_close(prefill_and_decode(model), expected, 1e-4)
    assert len(block_calls) == 2 * 3


def test_a_cast_model_stays_fused(block_calls):
    model, unfused = fused_and_unfused(stock_model("gemma2"))
    prefill_and_decode(model)
    block_calls.clear()
    assert_rows_close(prefill_and_decode(model.half()), prefill_and_decode(unfused.half()))
    assert len(block_calls) == 2 * 3


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
    ids=["deepcopy", "pickle"],
)
def test_a_copy_runs_its_own_modules_and_has_its_own_report(duplicate, block_calls):
    model = gp.hf.convert(stock_model("llama"))
    expected = prefill_and_decode(model)
    twin = duplicate(model)
    model.model.layers[0].input_layernorm.weight.zero_()
    block_calls.clear()
    assert torch.equal(prefill_and_decode(twin), expected)
    assert set(block_calls) == {block.self_attn.paged for block in twin.model.layers}

    twin.model.layers[0].register_forward_hook(lambda *arguments: None)
    assert (twin.glowplug_report.fused, model.glowplug_report.fused) == (BLOCKS[1:], BLOCKS)


def test_a_deleted_model_is_freed_at_once_and_its_report_stays(block_calls):
    model = gp.hf.convert(stock_model("llama"))
    prefill_and_decode(model)
    block_calls.clear()
    report = model.glowplug_report
    block = model.model.layers[0]
    references = [weakref.ref(each) for each in (model.model, block, block.mlp.up_proj)]
    with garbage_collection_paused():
        del model, block
        assert [reference() for reference in references] == [None] * 3
    assert report.fused == pickle.loads(pickle.dumps(report)).fused == BLOCKS


def test_a_move_frees_the_parameters_that_it_replaces(block_calls):
    model = gp.hf.convert(stock_model("llama"))
    prefill_and_decode(model)
    embeddings = weakref.ref(model.model.embed_tokens.weight)
    model.to("meta")
    assert embeddings() is None
