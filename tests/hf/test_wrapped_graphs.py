"""Decode graphs of a decoder that is inside a multimodal model."""

import copy

import pytest
import torch

import glowplug as gp
from tests.hf.media.support import generated_logits, prompt, stock_model
from tests.hf.support import error
from tests.hf.test_generation import replays  # noqa: F401


def warmed(case, has_hook=False):
    stock = stock_model(case)
    model = gp.hf.convert(copy.deepcopy(stock), page_size=4, cache_tokens=256)
    if has_hook:
        model.lm_head.register_forward_hook(lambda *_: None)
    gp.warm_up(model, cudagraph_capture_sizes=[4], max_seq_len=64)
    return model, stock


@pytest.fixture
def events(request):
    return request.getfixturevalue("replays")


@pytest.mark.parametrize(
    ("case", "num_replays"), [("gemma3", 3), ("qwen3_vl", 3), ("gemma4-shared", 0)]
)
def test_with_a_hook_on_the_head_a_graph_starts_from_the_embeddings(case, num_replays, events):
    (model, stock), inputs = warmed(case, has_hook=True), prompt(case)
    assert error(*(generated_logits(each, inputs, steps=4) for each in (model, stock))) < 1e-4
    assert events == ["capture"] + [4] * num_replays


def test_the_graphs_follow_the_decoders_config_and_not_the_tower(events):
    (model, _), ids = warmed("gemma3"), torch.randint(2, 80, (1, 3))
    for parameter in model.model.vision_tower.parameters():
        parameter.data = parameter.data.clone()
    model.generate(ids, max_new_tokens=2)
    assert events == ["capture", 4]
    model.config.text_config.final_logit_softcapping = 3.0
    model.generate(ids, max_new_tokens=2)
    assert events == ["capture", 4] * 2
