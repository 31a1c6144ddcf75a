"""Models with latent attention in graphs, in batches, on ranks and on the kernels."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import glowplug as gp
from tests.hf.batching.support import config, generation, one_by_one, random_prompts, tokens_of
from tests.hf.latent_support import CHECKPOINT, tiny_latent
from tests.hf.parallel.support import check_outputs, load, outputs_of
from tests.hf.support import cache_of, error, padded
from tests.hf.test_generation import stand_in_for_cuda
from tests.parallel.support import on_ranks
from tests.support import SHARED, needs_shared, triton_compiles

GREEDY = {"max_new_tokens": 4, "do_sample": False}


def test_decode_graphs_follow_a_reload_and_a_sleep(monkeypatch):
    replays = stand_in_for_cuda(monkeypatch)
    first, second, batch = tiny_latent(), tiny_latent(), padded(5, 2)
    model = gp.hf.convert(copy.deepcopy(first), page_size=4, cache_tokens=256)
    gp.warm_up(model, cudagraph_capture_sizes=[4], max_seq_len=12)
    for stock in first, second:
        gp.WeightManager(model).reload(stock.state_dict())
        replays.clear()
        assert torch.equal(model.generate(**batch, **GREEDY), stock.generate(**batch, **GREEDY))
        assert replays == [4] * 3
    gp.sleep(model, keep_weights=True)
    gp.wake(model)
    assert torch.equal(model.generate(**batch, **GREEDY), second.generate(**batch, **GREEDY))


@pytest.mark.slow
@pytest.mark.parametrize("has_hook", [False, True])
def test_a_continuous_batch_with_chunked_prompts_matches_stock(has_hook):
    stock, prompts = tiny_latent(), random_prompts()
    if has_hook:
        projection = stock.model.layers[0].self_attn.kv_b_proj
        projection.register_forward_hook(lambda module, args, out: out.tanh())
    expected = one_by_one(stock, prompts)
    model = gp.hf.convert(stock, page_size=4)
    results = model.generate_batch(prompts, generation(), config(), warmup=False)
    assert tokens_of(results) == expected


@pytest.mark.full
def test_compiled_blocks_match_stock():
    stock, batch = tiny_latent(), padded(5, 2)
    model = gp.hf.convert(copy.deepcopy(stock))
    for block in model.model.layers:
        block.compile(backend="aot_eager", fullgraph=True)
    assert torch.equal(model.generate(**batch, **GREEDY), stock.generate(**batch, **GREEDY))


def run_on_rank(group, folder):
    model = load(folder, group, activations="a16")
    attention = model.model.layers[0].self_attn
    assert attention.paged.spec.num_heads == 2
    assert type(attention.kv_b_proj) is torch.nn.Linear
    attention.kv_b_proj.weight.zero_()
    gp.WeightManager(model).reload(folder)
    return outputs_of(model)


@pytest.mark.slow
def test_ranks_share_the_heads(tmp_path):
    stock = tiny_latent()
    stock.save_pretrained(tmp_path)
    check_outputs(on_ranks(2, run_on_rank, tmp_path), outputs_of(stock), "deepseek_v3")


@pytest.mark.full
def test_ranks_decode_their_share_of_a_quantized_kv_b_proj(tmp_path):
    """A rank's 160 rows end inside a block of scales."""
    sizes = {"qk_nope_head_dim": 16, "v_head_dim": 64, "intermediate_size": 256}
    stock = tiny_latent("youtu", **sizes)
    stock.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    stock.config.save_pretrained(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in stock.state_dict().items()}
    for path, module in stock.model.layers.named_modules(prefix="model.layers"):
        if isinstance(module, torch.nn.Linear):
            weight = gp.quantize(module.weight, "fp8_block")
            module.weight.copy_(weight.dequantize())
            tensors |= {f"{path}.weight": weight.values, f"{path}.weight_scale_inv": weight.scales}
    save_file(tensors, tmp_path / "model.safetensors")
    check_outputs(on_ranks(2, run_on_rank, tmp_path), outputs_of(stock), "fp8_block")


@needs_shared
@pytest.mark.kernel
@pytest.mark.full
def test_the_checkpoint_gives_its_logits_on_the_kernels(device, launched):
    model = gp.hf.load(CHECKPOINT, device=device, backend="triton", activations="a16")
    expected = load_file(CHECKPOINT / "expected.safetensors")
    ids = expected["input_ids"].to(device)
    prefill = model(ids[:, :-1])
    decode = model(ids[:, -1:], past_key_values=cache_of(prefill))
    assert error(torch.cat([prefill.logits, decode.logits], dim=1), expected["logits"]) < 0.02
    assert {binary.kernel.name for binary in launched} >= {"latent_attention", "write_latent"}


@needs_shared
@pytest.mark.full
@pytest.mark.parametrize("target", ["sm90", "sm120"])
def test_deepseek_v3_compiles_nothing_after_its_config_is_warmed(target, tmp_path):
    shutil.copy(SHARED / "configs" / "DeepSeek-V3" / "config.json", tmp_path)
    with gp.offline(target):
        warmed = gp.warm_up(tmp_path, max_tokens=600)
        model = gp.hf.load(tmp_path, device="meta", strict=True)
        assert not model.glowplug_report.unsupported
        assert sum(isinstance(each, gp.LatentAttention) for each in model.modules()) == 61
        with triton_compiles() as events, gp.freeze():
            for rows, steps in (1, (600, 1, 5, 70)), (3, (9, 1)):
                cache = gp.hf.PagedCache()
                for tokens in steps:
                    ids = torch.empty(rows, tokens, dtype=torch.long, device="meta")
                    model(ids, past_key_values=cache)
    assert (warmed.binaries > 10, events) == (True, [])
