"""A sweep of transformers' model types on two ranks: each matches stock, or is refused."""

import warnings
from dataclasses import fields

import pytest
import torch

from glowplug.models.families import FAMILIES
from tests.hf.exports import small_model, stock_load
from tests.hf.parallel.support import check_outputs, load
from tests.hf.support import transformers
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
# Starting ranks takes longer than running a model, so each test runs many.
NUM_BATCHES = 4


def one_kv_head(model_type):
    """Both ranks then hold a copy of it. Latent attention has one for each head."""
    names = {field.name for field in fields(transformers.CONFIG_MAPPING[model_type])}
    can_have_one = "num_key_value_heads" in names and "kv_lora_rank" not in names
    return {"num_key_value_heads": 1} if can_have_one else {}


def outputs_of(model):
    ids = torch.arange(3, 9)[None]
    return first_output(model), model.generate(ids, max_new_tokens=3, do_sample=False)


def run_or_refuse(group, folders):
    warnings.simplefilter("ignore")
    results = []
    for folder in folders:
        try:
            model = load(folder, group)
        except ValueError as refusal:
            results.append(str(refusal))
        else:
            results.append(outputs_of(model))
    return results


@pytest.mark.parametrize("batch", range(NUM_BATCHES))
def test_each_matches_stock_or_is_refused(batch, tmp_path):
    names = [
        name for name in list(SWEPT)[batch::NUM_BATCHES] if name in transformers.CONFIG_MAPPING
    ]
    for name in names:
        small_model(name, SWEPT[name], **one_kv_head(name)).save_pretrained(tmp_path / name)
    results = on_ranks(2, run_or_refuse, [tmp_path / name for name in names])
    for name, *of_ranks in zip(names, *results, strict=True):
        if isinstance(of_ranks[0], str):
            assert all("its tp_plan has no rowwise linear layer" in each for each in of_ranks), name
            assert name not in FAMILIES
        else:
            expected = outputs_of(stock_load(tmp_path / name, SWEPT[name]))
            check_outputs(of_ranks, expected, name, tolerance=1e-4)
