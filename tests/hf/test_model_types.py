"""A sweep of transformers' model types: what stock loads dense, Glowplug loads quantized."""

import random

import pytest
import torch
from safetensors.torch import load_file

import glowplug as gp
from glowplug.layers.storage import StackLayout
from tests.hf.exports import exported, small_model, stock_load, to_fp8, write_fp8
from tests.hf.support import error, transformers
from tests.hf.test_from_pretrained import from_pretrained
from tests.weights.support import stream

pytestmark = [
    pytest.mark.full,
    pytest.mark.filterwarnings("ignore::glowplug.errors.UnsupportedWarning"),
]

MODEL_TYPES = {
    "AutoModelForCausalLM": """
        afmoe apertus arcee bamba bart bert bloom cohere2 deepseek_v2 deepseek_v3 deepseek_v4 dots1
        ernie4_5_moe exaone4 falcon falcon_mamba gemma2 gemma3 gemma3_text gemma3n_text gemma4
        gemma4_text glm4 glm4_moe gpt2 gpt_bigcode gpt_neox gpt_oss gptj granitemoe granitemoehybrid
        hrm_text hunyuan_v1_moe jamba jetmoe lfm2 lfm2_moe llama llama4 llama4_text mamba2 minimax
        minimax_m2 mistral mixtral mpt nemotron nemotron_h olmo3 olmo_hybrid olmoe opt phi phi3
        phimoe qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next recurrent_gemma rwkv
        sarvam_moe smollm3 starcoder2 zamba2
    """,
    "AutoModelForImageTextToText": """
        aria aya_vision gemma3 gemma4 idefics3 internvl kimi_k25 llama4 llava llava_next
        minimax_m3_vl mistral3 mistral_large4 mllama paligemma qwen2_5_vl qwen3_5_moe qwen3_vl
        qwen3_vl_moe smolvlm
    """,
    "AutoModelForSeq2SeqLM": """
        t5 mt5 bart pegasus m2m_100 t5gemma switch_transformers umt5 longt5 nllb-moe fsmt
    """,
    "AutoModelForMaskedLM": """
        bert roberta modernbert albert distilbert electra deberta-v2 nomic_bert jina_embeddings_v3
        esm
    """,
    "AutoModelForSequenceClassification": "llama qwen3 qwen3_moe bert gemma2",
    "AutoModelForTokenClassification": "llama",
    "AutoModelForQuestionAnswering": "llama",
    "AutoModel": "llama mixtral qwen3 bert t5 gemma3 llava gpt_oss",
}
CASES = [(auto, name) for auto, names in MODEL_TYPES.items() for name in names.split()]


def first_output(model):
    ids = torch.randint(3, 100, (2, 9), generator=torch.Generator().manual_seed(0))
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=ids, **inputs)[0]


def check_quantizing(folder, auto):
    config = gp.hf.GlowplugConfig(quantize="fp8_channel", activations="a16")
    model, stock = from_pretrained(folder, config, auto), stock_load(folder, auto)
    assert type(model) is type(stock)
    assert not model.glowplug_report.unused
    for path in model.glowplug_report.converted:
        for name, weight in stock.get_submodule(path).named_parameters(recurse=False):
            if weight.ndim > 1 and "bias" not in name:
                is_transposed = StackLayout.of(stock.get_submodule(path)).is_transposed
                rows = weight.mT if is_transposed else weight
                values, scale = to_fp8(rows)
                rows.copy_(values.float() * scale)
    expected = first_output(stock)
    assert error(first_output(model), expected) < 1e-3

    # Both the published names and a trainer's must reach every weight.
    for source in folder, stock_load(folder, auto).state_dict():
        for parameter in model.parameters():
            parameter.zero_()
        assert gp.WeightManager(model).reload(source).graphs_valid
        assert error(first_output(model), expected) < 1e-3
    for tensors in load_file(folder / "model.safetensors"), stock_load(folder, auto).state_dict():
        for parameter in model.parameters():
            parameter.zero_()
        stream(gp.WeightManager(model), tensors, random.Random(0))
        assert error(first_output(model), expected) < 1e-3


def check_quantized_checkpoint(tensors, config, folder, auto):
    packed, decoded = write_fp8(folder, tensors, config, r"\.[0-9]+\.(?!.*(embed|_bias))")
    model, stock = from_pretrained(packed, auto=auto), stock_load(decoded, auto)
    assert not model.glowplug_report.unused
    assert error(first_output(model), first_output(stock)) < 1e-3
    for parameter in model.parameters():
        parameter.zero_()
    stream(gp.WeightManager(model), load_file(packed / "model.safetensors"), random.Random(0))
    assert error(first_output(model), first_output(stock)) < 1e-3


def check_dtypes(folder, auto):
    model = from_pretrained(folder, auto=auto, dtype=torch.float16)
    expected = stock_load(folder, auto, dtype=torch.float16).state_dict()
    for name, tensor in model.state_dict().items():
        if name in expected and not name.endswith(("correction_bias", "expert_bias")):
            assert tensor.dtype == expected[name].dtype, name


@pytest.mark.parametrize(("auto", "model_type"), CASES)
def test_it_loads_as_in_stock(auto, model_type, tmp_path):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    tensors, config = exported(small_model(model_type, auto), tmp_path / "dense")
    check_quantizing(tmp_path / "dense", auto)
    check_quantized_checkpoint(tensors, config, tmp_path, auto)
    check_dtypes(tmp_path / "dense", auto)
