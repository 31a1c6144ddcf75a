"""A sweep of transformers' model types on two ranks: each matches stock, or is refused."""

import warnings
from dataclasses import fields

import pytest
import torch

from glowplug.models.families import FAMILIES
from tests.hf.exports import small_model, stock_load
from tests.hf.parallel.support import load
from tests.hf.support import error, transformers
from tests.hf.test_model_types import CASES, first_output
from tests.parallel.support import on_ranks

pytestmark = pytest.mark.full

_CAUSAL, _MULTIMODAL = "AutoModelForCausalLM", "AutoModelForImageTextToText"
SWEPT = {name: auto for auto, name in reversed(CASES) if auto in (_CAUSAL, _MULTIMODAL)}
SWEPT |= {name: _CAUSAL for name in FAMILIES if name not in SWEPT}
SWEPT |= {
    "qwen2_vl": _MULTIMODAL,
    "t5gemma": "AutoModelForSeq2SeqLM",
}


def one_kv_head(model_type):
    """Both ranks then hold a copy of it. Latent attention has one for each head."""
    names = {field.name for field in fields(transformers.CONFIG_MAPPING[model_type])}
    can_have_one = "num_key_value_heads" in names and "kv_lora_rank" not in names
    return {"num_key_value_heads": 1} if can_have_one else {}


def outputs_of(model):
    ids = torch.arange(3, 9)[None]
    return first_output(model), model.generate(ids, max_new_tokens=3, do_sample=False)


def run_or_refuse(group, folder):
    warnings.simplefilter("ignore")
    try:
        model = load(folder, group)
    except ValueError as refusal:
        return str(refusal)
    return outputs_of(model)


@pytest.mark.parametrize("model_type", SWEPT)
def test_it_matches_stock_or_is_refused(model_type, tmp_path):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    small_model(model_type, SWEPT[model_type], **one_kv_head(model_type)).save_pretrained(tmp_path)
    for result in on_ranks(2, run_or_refuse, tmp_path):
        if isinstance(result, str):
            assert "its tp_plan has no rowwise linear layer" in result
            assert model_type not in FAMILIES
        else:
            logits, tokens = outputs_of(stock_load(tmp_path, SWEPT[model_type]))
            assert error(result[0], logits) < 1e-4
            assert torch.equal(result[1], tokens)
