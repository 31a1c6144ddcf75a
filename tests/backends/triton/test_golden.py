"""Weights that other libraries quantized, through the kernels."""

import json

import pytest
import torch
from safetensors import safe_open

import glowplug as gp
from tests.support import BF16, FP16, SHARED, assert_rows_close, needs_shared

pytestmark = [pytest.mark.kernel, needs_shared]
ENDINGS = ("nvfp4", "mxfp4", "mxfp8", "fp8_tensor", "fp8_channel", "fp8_block")
FILES = [f"{library}_{ending}" for library in ("ct", "modelopt") for ending in ENDINGS]
FILES += ["hf_fp8_block", "hf_fp8_block_ue8m0", "torchao_mxfp4", "torchao_mxfp8"]


def read(name, device):
    with safe_open(SHARED / f"golden/{name}.safetensors", "pt") as file:
        notes, names = file.metadata(), file.keys()
        tensors = {key: file.get_tensor(key).to(device) for key in names}
    return tensors, notes.get("prefix"), json.loads(notes.get("quantization_config", "null"))


@pytest.mark.parametrize(("target", "dtype"), [("sm90", BF16), ("sm120", FP16)])
@pytest.mark.parametrize("name", FILES)
def test_linear(device, name, dtype):
    tensors, prefix, config = read(name, device)
    if name.startswith("torchao"):
        values, scales = (
            next(t for k, t in tensors.items() if k.endswith(end)) for end in ("qdata", "scale")
        )
        w = gp.QuantizedWeight(name.removeprefix("torchao_"), values, scales)
    else:
        w = gp.QuantizedWeight.from_checkpoint(tensors, prefix, config)
    x = torch.randn(3, w.shape[1]).to(dtype)
    y = gp.Linear(w, dtype=dtype, backend="triton")(x.to(device))
    assert_rows_close(y, x.float() @ tensors["dequantized"].cpu().T)


@pytest.mark.parametrize("target", ["sm90", "sm120"])
def test_the_gpt_oss_block_gives_its_stored_output(device):
    tensors, _, config = read("gptoss_mxfp4", device)
    prefix = next(key for key in tensors if key.endswith("gate_up_proj_blocks")).rpartition(".")[0]
    both, down = (
        gp.QuantizedWeight.from_checkpoint(tensors, f"{prefix}.{name}_proj", config)
        for name in ("gate_up", "down")
    )
    bias = tensors[f"{prefix}.gate_up_proj_bias"]
    layer = gp.MoE(
        both.rows(slice(0, None, 2)),
        both.rows(slice(1, None, 2)),
        down,
        top_k=2,
        act_fn="swigluoai",
        gate_bias=bias[:, ::2],
        up_bias=bias[:, 1::2],
        down_bias=tensors[f"{prefix}.down_proj_bias"],
        backend="triton",
    )
    y = layer(tensors["input"].bfloat16(), tensors["topk_ids"], tensors["topk_weights"].float())
    assert_rows_close(y, tensors["output"])
