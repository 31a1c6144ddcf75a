"""Gemma 4's draft models, which attend to the main model's keys and values."""

import copy

import pytest
import torch

import glowplug as gp
from tests.hf.media.support import CASES, cache_argument, prompt, stock_model
from tests.hf.support import SIZES, error, padded, transformers


def draft_model():
    text = SIZES | CASES["gemma4"][1] | {"vocab_size_per_layer_input": 0}
    text |= {"model_type": "gemma4_text", "use_bidirectional_attention": None}
    config = transformers.AutoConfig.for_model(
        "gemma4_assistant", text_config=text, backbone_hidden_size=SIZES["hidden_size"]
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.generation_config.num_assistant_tokens = 3
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("case", "kv_dtype", "tolerance"),
    [("gemma4-shared", None, 1e-4), ("gemma4", torch.float8_e4m3fn, 0.3)],
)
def test_shared_states_cover_the_cached_positions(case, kv_dtype, tolerance):
    stock, batch = stock_model(case, sliding_window=64), padded(11, 6)
    model = gp.hf.convert(copy.deepcopy(stock), page_size=4, kv_dtype=kv_dtype)
    for name, buffer in model.named_buffers():
        if name.endswith(("k_scale", "v_scale")):
            buffer.fill_(0.25 if name.endswith("k_scale") else 2.0)
    ids, mask = batch["input_ids"].clamp(max=80), batch["attention_mask"]
    results = []
    for each in model, stock:
        cache, states = {"use_cache": True}, []
        for start, end in (0, 8), (8, 10), (10, 11):
            inputs = {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end]}
            output = each(**inputs, **cache, return_shared_kv_states=True)
            cache = cache_argument(output)
            for layer_type in "sliding_attention", "full_attention":
                pair = output.shared_kv_states[layer_type]
                states += [part.transpose(1, 2)[mask[:, :end].bool()] for part in pair]
        results.append(states)
    for ours, expected in zip(*results, strict=True):
        assert error(ours, expected) < tolerance


@pytest.mark.slow
def test_generating_with_a_draft_model():
    stock = stock_model("gemma4")
    model = gp.hf.convert(copy.deepcopy(stock), page_size=4)
    with pytest.warns(gp.errors.UnsupportedWarning, match="it is a draft model"):
        draft = gp.hf.convert(draft_model())
    drafted = []
    draft.register_forward_hook(lambda _, __, output: drafted.append(output.logits))
    inputs = prompt("gemma4", ["ttItt"])
    inputs |= {"max_new_tokens": 12, "suppress_tokens": list(range(80, 96))}
    assert torch.equal(model.generate(**inputs, assistant_model=draft), stock.generate(**inputs))
    assert len(drafted) > 3
    assert torch.cat(drafted).isfinite().all()
