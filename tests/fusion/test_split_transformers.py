"""The kinds for a split model in what `gp.hf.load(group=)` gives."""

import pytest
import torch

import glowplug as gp
from glowplug.blocks import Fusion
from glowplug.parallel.exchange import Exchange
from glowplug.parallel.thresholds import set_thresholds
from tests.fusion.split_engine import SPLIT_KINDS, THRESHOLDS, check_call
from tests.parallel.support import on_ranks
from tests.support import assert_rows_close

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "attention_bias": False}
OPTIONS = {"quantize": "mxfp8", "activations": "quantized", "dtype": torch.bfloat16}


def compile_loaded(group, folder, whole, backend, options=OPTIONS):
    """Return the counts, the reasons, and the collectives of the last call."""
    set_thresholds(group, THRESHOLDS)
    model = gp.hf.load(folder, group=group, device="cpu", **options)
    batches = [torch.randint(2, 96, shape) for shape in ((3, 3), (2, 3))]
    results = [model(ids).logits for ids in batches]

    fusion = Fusion(model, backend=backend)
    if whole:
        compiled = torch.compile(model, backend=fusion, dynamic=True)
    else:
        compiled = gp.blocks.regionally_compile(model, backend=fusion, dynamic=True)
    for ids, expected in zip(batches, results, strict=True):
        collectives = check_call(Exchange.of(group), lambda x: compiled(x).logits, expected, [ids])
    report = fusion.report
    reasons = [(match.kind, match.reason) for match in report.skipped]
    return dict(report.counts), reasons, [name for name, _ in collectives]


@pytest.mark.parametrize(
    ("family", "whole", "backend", "expected"),
    [
        pytest.param("llama", False, "eager", (1, 1, 2), marks=pytest.mark.slow),
        pytest.param("llama", True, "aot_eager", (5, 5, 5), marks=pytest.mark.full),
        pytest.param("qwen3_moe", False, "aot_eager", (1, 1, 1), marks=pytest.mark.full),
        pytest.param("qwen3_moe", True, "eager", (5, 5, 4), marks=pytest.mark.full),
    ],
)
def test_counts_and_results(tmp_path, family, whole, backend, expected):
    from tests.hf.parallel.support import saved

    sizes = SIZES | ({"moe_intermediate_size": 64} if family == "qwen3_moe" else {})
    first, second = on_ranks(2, compile_loaded, saved(tmp_path, family, **sizes), whole, backend)
    assert first == second
    counts, reasons, collectives = first
    assert tuple(counts.get(kind) for kind in SPLIT_KINDS) == expected, reasons
    blocks = 2 if whole else 1
    assert (counts["norm_rope"], counts["attention_quant"]) == (blocks, blocks)
    is_dense = family == "llama"
    assert (counts["rms_norm"], counts["silu_mul"]) == (blocks * (1 + is_dense), blocks * is_dense)
    assert collectives.count("reduce_scatter") == (5 if whole else 4)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "expected"), [("llama", (5, 5, 5)), ("gemma2", (4, 4, 4)), ("gpt_oss", (5, 5, 4))]
)
def test_unquantized_models_in_float32(tmp_path, family, expected):
    from tests.hf.parallel.support import saved

    arguments = saved(tmp_path, family), True, "eager", {"dtype": torch.float32}
    (counts, reasons, _), _ = on_ranks(2, compile_loaded, *arguments)
    assert tuple(counts.get(kind) for kind in SPLIT_KINDS) == expected, reasons


def generate_compiled(group, folder):
    from tests.hf.support import padded

    set_thresholds(group, THRESHOLDS)
    model = gp.hf.load(folder, group=group, device="cpu", **OPTIONS)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    batch = padded(5, 3, 4)
    expected = model.generate(**batch, **options)
    fusion = Fusion(model)
    settings = {"emulate_precision_casts": True}
    gp.blocks.regionally_compile(model, backend=fusion, options=settings)
    found = model.generate(**batch, **options)
    assert_rows_close(torch.cat(found.logits), torch.cat(expected.logits).float(), 3e-2)
    assert fusion.report.counts["sequence_parallel"] == 1


@pytest.mark.full
def test_generating_from_a_batch_with_padding_through_inductor(tmp_path):
    from tests.hf.parallel.support import saved

    on_ranks(2, generate_compiled, saved(tmp_path, "llama", **SIZES))
