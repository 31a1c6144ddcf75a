"""Whole models through the kernels."""

import pytest
import torch
from safetensors.torch import load_file

import glowplug as gp
from tests.hf.support import error, padded, tiny
from tests.support import SHARED, needs_shared

pytestmark = pytest.mark.kernel


@needs_shared
@pytest.mark.parametrize("name", ["modelopt_nvfp4_llama", "ct_fp8_block_qwen3moe"])
def test_a_checkpoint_gives_its_stored_logits(device, launched, name):
    folder = SHARED / "checkpoints" / name
    options = {"backend": "triton", "activations": "a16", "kv_dtype": torch.bfloat16}
    model, expected = (
        gp.hf.load(folder, device=device, **options),
        load_file(folder / "expected.safetensors"),
    )
    logits = model(expected["input_ids"].to(device)).logits.float().cpu()
    rows = (logits - expected["logits"]).norm(dim=-1) / expected["logits"].norm(dim=-1)
    # bfloat16 may tip a close routing decision, which moves that token's row.
    assert rows.median() < 0.015
    assert error(logits, expected["logits"]) < 0.03
    kernels = {binary.kernel.name for binary in launched}
    assert kernels >= {"add_norm", "gemm", "norm_rope", "attention"}
    assert ("expert_gemm" in kernels) == ("moe" in name)


def test_padded_prefill_and_decode_with_windows_and_sinks(device):
    stock, batch = tiny("gpt_oss", num_experts_per_tok=4), padded(9, 3)
    expected = stock.generate(
        **batch, max_new_tokens=2, output_logits=True, return_dict_in_generate=True
    )
    model = gp.hf.convert(stock.half(), device=device, backend="triton", page_size=16)
    batch = {name: tensor.to(device) for name, tensor in batch.items()}
    found = model.generate(
        **batch, max_new_tokens=2, output_logits=True, return_dict_in_generate=True
    )
    assert error(torch.stack(found.logits), torch.stack(expected.logits)) < 1e-2
