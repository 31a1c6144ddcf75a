"""LoRA adapters on a GPU: real CUDA graphs after each switch, gradients and training."""

import copy

import pytest
import torch

import glowplug as gp
from tests.hf.adapter_support import (
    ATTENTION,
    adapted_pair,
    lora,
    peft,
    quantized_and_decoded,
    step_logits,
)
from tests.hf.support import error, padded
from tests.hf.test_adapters import check_each_switch
from tests.hf.test_training import config_for, errors_of, losses_of_training, with_labels
from tests.support import BF16, FP16

pytestmark = pytest.mark.gpu


def on_the_gpu(family, form, dtype=FP16, **options):
    """float16 rounds eight times less than bfloat16, so a stale graph stands out clearly."""
    return quantized_and_decoded(family, form, dtype, device="cuda", activations="a16", **options)


@pytest.fixture
def replays(monkeypatch):
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: graphs.append(g) or replay(g))
    return graphs


@pytest.mark.parametrize("fuse", [True, False])
def test_graphs_follow_each_change_to_the_adapters(fuse, replays, tmp_path):
    model, stock = on_the_gpu("llama", "nvfp4", fuse=fuse, sizes={"num_hidden_layers": 1})
    gp.warm_up(model, max_tokens=64, cudagraph_capture_sizes=[2], max_seq_len=256)
    with gp.freeze():
        check_each_switch(model, stock, tmp_path, lambda: len(replays), 5e-2)
    assert len(model.glowplug_report.fused) == fuse


@pytest.mark.parametrize("config", [{}, {"target_parameters": ["gate.weight"]}], ids=str)
def test_graphs_of_an_moe_model_are_kept_across_a_switch(config, replays):
    model, _ = on_the_gpu("qwen3_moe", "fp8_channel", BF16)
    ours, batch = peft.get_peft_model(model, lora(ATTENTION, **config)).eval(), padded(5, 3)
    eager = copy.deepcopy(ours)
    gp.warm_up(ours, max_tokens=64, cudagraph_capture_sizes=[2], max_seq_len=256)
    replays.clear()
    with gp.freeze():
        for _ in range(2):
            assert error(step_logits(ours, batch), step_logits(eager, batch)) < 2e-2
            with ours.disable_adapter(), eager.disable_adapter():
                assert error(step_logits(ours, batch), step_logits(eager, batch)) < 2e-2
    assert (len(replays), len(set(replays))) == (12, 2)


@pytest.mark.parametrize(
    ("family", "form"), [("llama", "nvfp4"), ("gemma2", "fp8_block"), ("qwen3_moe", "mxfp4")]
)
def test_logits_and_gradients_match(family, form):
    # With all experts chosen, rounding cannot change the routing.
    sizes = {"num_experts_per_tok": 4} if family == "qwen3_moe" else {}
    ours, theirs = adapted_pair(*on_the_gpu(family, form, sizes=sizes), config_for(family))
    for lengths in (9, 9), (9, 2, 5):
        assert max(errors_of(ours, theirs, with_labels(padded(*lengths)))) < 5e-2


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_training_lowers_the_loss_and_the_graphs_see_the_new_weights(family, replays):
    model, _ = on_the_gpu(family, "mxfp4", BF16)
    ours = peft.get_peft_model(model, config_for(family, init_lora_weights=True)).eval()
    gp.warm_up(ours, max_tokens=64, cudagraph_capture_sizes=[2], max_seq_len=256)
    batch = padded(5, 3)
    replays.clear()
    with gp.freeze():
        before = step_logits(ours, batch)
        ours.gradient_checkpointing_enable({"use_reentrant": False})
        losses = losses_of_training(ours)
        after = step_logits(ours.eval(), batch)
    assert losses[-1] < 0.8 * losses[0]
    assert error(after, step_logits(copy.deepcopy(ours), batch)) < 2e-2 < error(after, before)
    assert (len(replays), len(set(replays))) == (6, 1)
