"""The kinds for a split model in what `gp.hf.load(group=)` gives."""

import pytest
import torch

import glowplug as gp
from glowplug.blocks import Fusion
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.thresholds import set_thresholds
from tests.fusion.split_engine import SPLIT_KINDS, THRESHOLDS, check_call
from tests.parallel.support import on_ranks

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "attention_bias": False}
OPTIONS = {"quantize": "mxfp8", "activations": "quantized", "dtype": torch.bfloat16}


def compile_loaded(group, folder, whole):
    """Return the counts, the reasons, and the collectives of the last call."""
    set_thresholds(group, THRESHOLDS)
    model = gp.hf.load(folder, group=group, device="cpu", **OPTIONS)
    batches = [torch.randint(2, 96, shape) for shape in ((2, 5), (3, 3), (2, 3))]
    results = [model(ids).logits for ids in batches]
    prompt = {"input_ids": batches[0], "max_new_tokens": 3, "do_sample": False}
    tokens = model.generate(**prompt)

    fusion = Fusion(model, backend="aot_eager")
    if whole:
        compiled = torch.compile(model, backend=fusion, dynamic=True)
    else:
        compiled = gp.blocks.regionally_compile(model, backend=fusion, dynamic=True)
    for ids, expected in zip(batches, results, strict=True):
        collectives = check_call(Exchange.of(group), lambda x: compiled(x).logits, expected, [ids])
    report = fusion.report
    assert torch.equal(model.generate(**prompt), tokens)
    reasons = [(match.kind, match.reason) for match in report.skipped]
    return dict(report.counts), reasons, [name for name, _ in collectives]


@pytest.mark.parametrize(
    ("family", "whole", "expected"),
    [
        pytest.param("llama", False, (1, 1, 2), marks=pytest.mark.slow),
        pytest.param("llama", True, (5, 5, 5), marks=pytest.mark.full),
        pytest.param("qwen3_moe", False, (1, 1, 1), marks=pytest.mark.full),
        pytest.param("qwen3_moe", True, (5, 5, 4), marks=pytest.mark.full),
    ],
)
def test_counts_and_results(tmp_path, family, whole, expected):
    from tests.hf.parallel.support import saved

    sizes = SIZES | ({"moe_intermediate_size": 64} if family == "qwen3_moe" else {})
    first, second = on_ranks(2, compile_loaded, saved(tmp_path, family, **sizes), whole)
    assert first == second
    counts, reasons, collectives = first
    assert tuple(counts.get(kind) for kind in SPLIT_KINDS) == expected, reasons
    blocks = 2 if whole else 1
    assert (counts["norm_rope"], counts["attention_quant"]) == (blocks, blocks)
    is_dense = family == "llama"
    assert (counts["rms_norm"], counts["silu_mul"]) == (blocks * (1 + is_dense), blocks * is_dense)
    assert collectives.count("reduce_scatter") == (5 if whole else 4)
