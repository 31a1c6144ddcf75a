"""The checkpoints of the job: tiny random ones, and one with other weights for any checkpoint."""

import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from glowplug.checkpoints.sources import FileSource

_SIZES = {
    "vocab_size": 256,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    # With this spread, each block adds about as much to the residual stream as it already holds.
    "initializer_range": 0.05,
}
_TINY_CONFIGS = {
    # The second product of the MLP is long enough for split-K.
    "dense": {"model_type": "llama", "intermediate_size": 1024},
    "MoE": {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
    },
}
# The tensors of a decoder's blocks have the block's number in their names.
_IN_A_BLOCK = re.compile(r"\.\d+\.")
# This changes a matrix by about a fifth of its size.
_FLIPPED_SHARE = 0.01


def write_tiny(kind: str, folder: Path) -> None:
    """Save a "dense" or an "MoE" model with random weights, which are the same every time."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**_SIZES, **_TINY_CONFIGS[kind])
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def write_other_weights(source: Path, folder: Path) -> None:
    """Copy a checkpoint, with the signs flipped in a few of the weights of each of its matrices.

    A sign is the top bit of a byte in every format, packed or not. The model stays near a trained
    one, as after a step of training. With scrambled weights it would amplify rounding errors until
    no two correct back ends agreed.
    """
    files, generator = FileSource(source), torch.Generator().manual_seed(0)
    tensors = files.read(files.names)
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and _IN_A_BLOCK.search(name) and "scale" not in name:
            tensors[name] = changed = tensor.clone()
            top_bytes = changed.view(-1).view(torch.uint8)[tensor.itemsize - 1 :: tensor.itemsize]
            top_bytes[torch.rand(len(top_bytes), generator=generator) < _FLIPPED_SHARE] ^= 0x80
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    for config in source.glob("*config.json"):
        shutil.copyfile(config, folder / config.name)
