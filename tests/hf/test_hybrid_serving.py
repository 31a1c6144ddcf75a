"""Gated DeltaNet hybrids in graphs, on ranks, with adapters, on the kernels and at full size."""

import copy
import shutil
from collections import Counter

import pytest
import torch

import glowplug as gp
from tests.hf.hybrid_support import hybrid
from tests.hf.invariance.support import logits_by_way, ways_that_differ
from tests.hf.parallel.support import check_outputs, load, outputs_of
from tests.hf.support import error, padded
from tests.hf.test_generation import stand_in_for_cuda
from tests.parallel.support import on_ranks
from tests.support import SHARED, needs_shared, triton_compiles

pytestmark = pytest.mark.filterwarnings("error::glowplug.errors.UnsupportedWarning")

GREEDY = {"max_new_tokens": 4, "do_sample": False}


def test_decode_graphs_follow_a_reload(monkeypatch):
    replays = stand_in_for_cuda(monkeypatch)
    first, second, batch = hybrid(), hybrid(), padded(5, 2)
    model = gp.hf.convert(copy.deepcopy(first), page_size=4, cache_tokens=256)
    gp.warm_up(model, cudagraph_capture_sizes=[4], max_seq_len=12)
    for stock in first, second:
        gp.WeightManager(model).reload(stock.state_dict())
        replays.clear()
        assert torch.equal(model.generate(**batch, **GREEDY), stock.generate(**batch, **GREEDY))
        assert replays == [4] * 3


@pytest.mark.full
def test_compiled_blocks_match_stock():
    stock, batch = hybrid(), padded(5, 2)
    model = gp.hf.convert(copy.deepcopy(stock))
    for block in model.model.layers:
        block.compile(backend="aot_eager", fullgraph=True)
    assert torch.equal(model.generate(**batch, **GREEDY), stock.generate(**batch, **GREEDY))


@pytest.mark.full
def test_lora_on_the_projections_matches_stock():
    peft = pytest.importorskip("peft")
    stock, ids = hybrid(), torch.randint(2, 96, (1, 9))
    before, results = stock(ids).logits, []
    for base in gp.hf.convert(copy.deepcopy(stock)), stock:
        targets = ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj"]
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(base, config)
        results.append(model(ids).logits.detach())
    assert error(*results) < 1e-4 < error(results[0], before)


def run_on_rank(group, folders):
    models = [load(folder, group) for folder in folders]
    for model, folder in zip(models, folders, strict=True):
        model.model.layers[0].linear_attn.A_log.zero_()
        gp.WeightManager(model).reload(folder)
        assert not model.glowplug_report.unsupported
    return [outputs_of(model) for model in models]


@pytest.mark.full
def test_two_ranks_match_stock(tmp_path):
    stocks = {family: hybrid(family) for family in ("qwen3_next", "qwen3_5_text")}
    for family, stock in stocks.items():
        stock.save_pretrained(tmp_path / family)
    results = on_ranks(2, run_on_rank, [tmp_path / family for family in stocks])
    for family, *of_ranks in zip(stocks, *results, strict=True):
        check_outputs(of_ranks, outputs_of(stocks[family]), family, tolerance=1e-4)


@pytest.mark.kernel
@pytest.mark.not_simulated
@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_text"])
def test_on_the_kernels(device, launched, family, tmp_path):
    stock, ids = hybrid(family), torch.randint(2, 96, (2, 12))
    stock.save_pretrained(tmp_path)
    model = gp.hf.load(tmp_path, dtype=torch.float16, device=device, backend="triton")
    cache = gp.hf.PagedCache()
    parts = [model(part.to(device), None, None, cache).logits for part in ids.split(11, 1)]
    assert error(torch.cat(parts, 1), stock(ids).logits) < 2e-2
    counts = Counter(binary.kernel.name for binary in launched)
    assert (counts["delta_scan"], counts["delta_step"]) == (2, 4)


@pytest.mark.kernel
@pytest.mark.not_simulated
@pytest.mark.full
def test_batch_invariance(device, tmp_path):
    hybrid(linear_num_key_heads=1, linear_num_value_heads=1).save_pretrained(tmp_path)
    options = {"dtype": torch.bfloat16, "backend": "triton", "batch_invariant": True}
    model = gp.hf.load(tmp_path, device=device, **options)
    assert not ways_that_differ(logits_by_way(model, length=11, others=[12]))


@needs_shared
@pytest.mark.full
@pytest.mark.parametrize("target", ["sm90", "sm120"])
@pytest.mark.parametrize(
    ("name", "linear", "full"),
    [("Qwen3-Next-80B-A3B-Thinking", 36, 12), ("Qwen3.6-35B-A3B-NVFP4", 30, 10)],
)
def test_nothing_compiles_after_a_published_config_is_warmed(name, linear, full, target, tmp_path):
    shutil.copytree(SHARED / "configs" / name, tmp_path, dirs_exist_ok=True)
    with gp.offline(target):
        warmed = gp.warm_up(tmp_path, max_tokens=600)
        model = gp.hf.load(tmp_path, device="meta", strict=True)
        assert not model.glowplug_report.unsupported
        kinds = Counter(type(module) for module in model.modules())
        assert (kinds[gp.GatedDeltaNet], kinds[gp.PagedAttention]) == (linear, full)
        with triton_compiles() as events, gp.freeze():
            for rows, steps in (1, (600, 1, 5, 70)), (3, (9, 1)):
                cache = gp.hf.PagedCache()
                for tokens in steps:
                    ids = torch.empty(rows, tokens, dtype=torch.long, device="meta")
                    model(ids, past_key_values=cache)
    assert (warmed.binaries > 10, events) == (True, [])
