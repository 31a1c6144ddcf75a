"""Random quantized tensors as exporters store them, and the real numbers that they stand for.

Nothing here uses Glowplug. The numbers follow from the formats' definitions, in float64.
"""

import json

import torch
from safetensors.torch import save_file

FP8 = torch.float8_e4m3fn
FORMATS = ("fp8_tensor", "fp8_channel", "fp8_block", "mxfp8", "mxfp4", "nvfp4")
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def random_export(form, n, k):
    """Return ModelOpt's tensors for an `[n, k]` weight by their last names, and its values."""
    if form.endswith("fp4"):
        codes = torch.randint(16, (n, k))
        numbers = torch.tensor(_FP4_MAGNITUDES).double()[codes % 8] * (1 - 2 * (codes // 8))
        tensors = {"weight": (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)}
    else:
        tensors = {"weight": torch.randn(n, k).to(FP8)}
        numbers = tensors["weight"].double()

    if form.startswith("mx"):
        scale = torch.randint(120, 126, (n, k // 32), dtype=torch.uint8)
        factors = (2 ** (scale.double() - 127)).repeat_interleave(32, 1)
    elif form == "nvfp4":
        scale = (1 + 7 * torch.rand(n, k // 16)).to(FP8)
        tensors["weight_scale_2"] = (1 + torch.rand(())) / 256
        factors = scale.double().repeat_interleave(16, 1) * tensors["weight_scale_2"].double()
    elif form == "fp8_block":
        scale = (1 + torch.rand((n + 127) // 128, (k + 127) // 128)) / 16
        factors = scale.double().repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
    else:
        scale = (1 + torch.rand(n if form == "fp8_channel" else ())) / 16
        factors = scale.double().reshape(-1, 1)
    tensors["weight_scale"] = scale
    if form in ("fp8_tensor", "nvfp4"):
        tensors["input_scale"] = (1 + torch.rand(())) / 64
    return tensors, numbers * factors


def as_compressed_tensors(tensors):
    """Give an export the names of compressed-tensors, which divides by NVFP4's global scales."""
    tensors = dict(tensors)
    if tensors["weight"].dtype == torch.uint8:
        tensors["weight_packed"] = tensors.pop("weight")
    if "weight_scale_2" in tensors:
        tensors["weight_global_scale"] = 1 / tensors.pop("weight_scale_2")[None]
        tensors["input_global_scale"] = 1 / tensors.pop("input_scale")[None]
    return tensors


def named(prefix, tensors):
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def write_folder(folder, tensors, quantization_config):
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization_config}))
    return folder


def assert_decodes_to(weight, expected):
    torch.testing.assert_close(weight.dequantize().double(), expected, rtol=1e-6, atol=0)
