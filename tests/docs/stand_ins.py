"""Tiny random models for the hub ids and folders that the manual's snippets name.

Both transformers and Glowplug take a local folder before a hub id of the same name. So a folder
`Qwen/Qwen3-8B` in the working directory stands in for that model, and nothing is downloaded.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import glowplug as gp
from tests.support import ROOT

_WEIGHTS = "model.safetensors"
_VOCABULARY = ["<pad>", "<unknown>", "The", "planets", "are", "Name", "a", "colour"]


def _write_unquantized(folder: Path) -> None:
    transformers = pytest.importorskip("transformers")
    import tokenizers

    config = transformers.LlamaConfig(
        vocab_size=len(_VOCABULARY),
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        pad_token_id=0,
        eos_token_id=None,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)

    token_ids = {word: index for index, word in enumerate(_VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(token_ids, unk_token="<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    tokenizer.save_pretrained(folder)


def _write_block_fp8(folder: Path) -> None:
    _write_unquantized(folder)
    tensors = load_file(folder / _WEIGHTS)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = gp.quantize(tensors[name], "fp8_block")
        tensors[name] = weight.values.view(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = weight.scales
    save_file(tensors, folder / _WEIGHTS, metadata={"format": "pt"})

    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config))


def _write_gpt_oss_experts(folder: Path) -> None:
    shutil.copy(ROOT / "tests" / "data" / "gptoss_mxfp4.safetensors", folder / _WEIGHTS)


def _write_flux(folder: Path) -> None:
    from tests.diffusers.support import tiny_pipeline

    tiny_pipeline().save_pretrained(folder)


_WRITERS = {
    "black-forest-labs/FLUX.1-schnell": _write_flux,
    "HuggingFaceTB/SmolLM2-135M-Instruct": _write_unquantized,
    "Qwen/Qwen3-8B": _write_unquantized,
    "Qwen/Qwen3-30B-A3B-FP8": _write_block_fp8,
    "my-checkpoint": _write_unquantized,
    "my-model": _write_block_fp8,
    "my-gpt-oss": _write_gpt_oss_experts,
}


def write_stand_ins(code: str, directory: Path) -> None:
    """Write a folder into `directory` for each model that a string in `code` starts with."""
    for name, write in _WRITERS.items():
        if f'"{name}' in code:
            folder = directory / name
            folder.mkdir(parents=True)
            write(folder)
