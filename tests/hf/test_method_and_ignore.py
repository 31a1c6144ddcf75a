"""`method` and `ignore` mean the same to a loaded model as to `quantize` and to warmup."""

import json
from collections import Counter

import pytest
import torch

import glowplug as gp
from glowplug.decoder import DecoderBlock
from glowplug.layers.base import Layer
from glowplug.models import read_model
from tests.formats.test_formats import same_bits
from tests.hf.support import tiny
from tests.support import pairwise, python

PATTERNS = {
    "one_block": ["model.layers.0"],
    "projections": ["*.o_proj", "*.1.self_attn.k_proj", "lm_head"],
    "experts": ["*.1.*.experts"],
    "attention": ["*.self_attn"],
}
SERVE = """
import sys, torch, glowplug as gp

model = gp.hf.load(sys.argv[1], quantize="fp8_block", ignore=sys.argv[2:], device="cpu")
with gp.offline("sm90"):
    report = gp.warm_up(model.to("meta"), max_tokens=4)
    with gp.freeze():
        cache = gp.hf.PagedCache()
        for count in 4, 1:
            model(torch.empty(1, count, dtype=torch.long, device="meta"), None, None, cache)
print(report.compiled, report.cached)
"""


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.full)])
def test_the_layers_and_the_head_search_when_loaded_and_reloaded(tmp_path, tied):
    first, second = (tiny("llama", tie_word_embeddings=tied).bfloat16() for _ in range(2))
    first.save_pretrained(tmp_path)
    options = {"quantize": "nvfp4", "quantize_head": "fp8_channel", "method": "search"}
    model = gp.hf.load(tmp_path, device="cpu", **options)

    def assert_holds(dense):
        for path, form in ("model.layers.1.mlp.down_proj", "nvfp4"), ("lm_head", "fp8_channel"):
            expected = gp.quantize(dense.get_submodule(path).weight, form, method="search")
            found = model.get_submodule(path).unpack()["weight"]
            assert same_bits(found.tensors(), expected.tensors())

    assert_holds(first)
    gp.WeightManager(model).reload(second.named_parameters())
    assert_holds(second)


@pytest.mark.parametrize(
    ("family", "case"),
    pairwise(["mixtral", "granitemoe", "gpt_oss"], PATTERNS, quick=lambda f, _: f == "mixtral"),
)
def test_a_model_has_the_layers_and_blocks_of_its_config(tmp_path, monkeypatch, family, case):
    # Only whether a block has all its parts counts here. The CPU's back end fuses none.
    monkeypatch.setattr(DecoderBlock, "why_unfused", lambda self: None)
    tiny(family, swiglu_limit=7.0).save_pretrained(tmp_path)
    settings = {"quantize": "mxfp8", "quantize_head": "mxfp8", "ignore": PATTERNS[case]}
    model = gp.hf.load(tmp_path, device="cpu", **settings)
    specs = read_model(tmp_path, **settings)

    configured = Counter()
    for group in specs.layers:
        # Routers and a dense head stay torch's.
        if getattr(group.spec, "format", None) != "bf16":
            configured[group.spec] += group.count
    assert Counter(each.spec for each in model.modules() if isinstance(each, Layer)) == configured
    assert len(model.glowplug_report.fused) == sum(group.count for group in specs.blocks)


@pytest.mark.full
@pytest.mark.parametrize("patterns", [["*.0.mlp.down_proj"], ["*.k_proj"]], ids=["one", "all"])
def test_warmup_builds_all_that_the_loaded_model_launches(tmp_path, glowplug, patterns):
    tiny("llama").to(torch.bfloat16).save_pretrained(tmp_path)
    flags = "--target", "sm90", "--quantize", "fp8_block", "--max-tokens", 4, "--json"
    status, out, _ = glowplug("warmup", tmp_path, *flags, "--ignore", *patterns)
    assert status == 0
    compiled, cached = map(int, python("-c", SERVE, tmp_path, *patterns).stdout.split())
    assert compiled == 0 < cached <= json.loads(out)["binaries"]
