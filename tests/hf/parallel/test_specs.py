"""A loaded rank has exactly the layers that `glowplug warmup --tp N` finds in the config."""

import json
from collections import Counter

import pytest

import glowplug as gp
from glowplug.layers.base import Layer
from glowplug.models import read_model
from glowplug.ops import GemmSpec, MoeSpec
from tests.hf.support import transformers
from tests.parallel.support import fake_group
from tests.support import SHARED, needs_shared, python

pytestmark = [needs_shared, pytest.mark.filterwarnings("ignore::UserWarning")]

CONFIGS = SHARED / "configs"
# Their attention is paged, so all that the config lists is a layer or a dense head or router.
PAGED = [
    ("Llama-3.1-70B-Instruct-FP8", 16, {"quantize_head": "fp8_block"}),
    ("Llama-3.1-8B-Instruct-FP8-dynamic", 2, {}),
    ("Meta-Llama-3.1-8B", 4, {"quantize": "nvfp4", "ignore": "*.down_proj"}),
    ("Mixtral-8x7B-v0.1", 4, {"quantize": "fp8_block", "expert_parallel": True}),
    ("Qwen3-0.6B", 8, {"quantize": "mxfp4", "quantize_head": "fp8_block"}),
    ("Qwen3-30B-A3B-FP8", 2, {}),
    ("Qwen3-30B-A3B-FP8", 4, {}),
    ("Qwen3-30B-A3B-NVFP4", 8, {"batch_invariant": True}),
    ("Qwen3-32B-FP8", 4, {}),
    ("gemma-2-9b", 2, {"quantize": "fp8_block"}),
    ("gpt-oss-20b", 2, {}),
    ("gpt-oss-20b", 4, {}),
]
UNPAGED = [
    ("DeepSeek-V3", 8, {}),
    ("Qwen3-Next-80B-A3B-Thinking", 4, {"quantize": "fp8_block"}),
    ("Qwen3.6-35B-A3B-NVFP4", 2, {}),
    ("gemma-3-multimodal", 2, {"quantize": "nvfp4"}),
]


def with_few_blocks(name, folder):
    """Copy a config with only its first blocks, which builds much sooner."""
    for file in (CONFIGS / name).glob("*.json"):
        values = json.loads(file.read_text())
        if file.name == "config.json":
            text = values.get("text_config", values)
            text["num_hidden_layers"] = 4
            if "layer_types" in text:
                text["layer_types"] = text["layer_types"][:4]
        (folder / file.name).write_text(json.dumps(values))
    return folder


def specs_of_a_rank(folder, size, options):
    with fake_group(size, rank=size - 1) as group:
        model = gp.hf.load(folder, group=group, device="meta", **options)
    layers = [module for module in model.modules() if isinstance(module, Layer)]
    specs = Counter(layer.spec for layer in layers if layer.spec.op != "torch_ops")
    return model, specs


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size", "options"), PAGED + UNPAGED)
def test_a_rank_has_the_specs_of_the_config(name, size, options, tmp_path):
    model_type = json.loads((CONFIGS / name / "config.json").read_text())["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    folder = with_few_blocks(name, tmp_path)
    model, specs = specs_of_a_rank(folder, size, options)
    expected = Counter()
    for layers in read_model(folder, tp=size, **options).layers:
        if layers.names == ("lm_head",):
            assert model.lm_head.weight.shape == (layers.spec.n, layers.spec.k)
        expected[layers.spec] += layers.count

    assert not specs - expected
    for spec in expected - specs:
        stays_torchs = isinstance(spec, GemmSpec) and spec.format == "bf16"
        is_unpaged = spec.op == "attention" and (name, size, options) in UNPAGED
        assert stays_torchs or is_unpaged or spec.op == "torch_ops", spec


@pytest.mark.parametrize(
    ("size", "expert_parallel", "experts", "width"),
    [(2, None, 128, 384), (4, None, 32, 768), (2, True, 64, 768)],
)
def test_experts_go_by_width_unless_that_cuts_a_block(
    size, expert_parallel, experts, width, tmp_path
):
    folder = with_few_blocks("Qwen3-30B-A3B-FP8", tmp_path)
    _, specs = specs_of_a_rank(folder, size, {"expert_parallel": expert_parallel})
    (moe,) = [spec for spec in specs if isinstance(spec, MoeSpec)]
    assert (moe.num_experts, moe.intermediate_size) == (experts, width)


def test_a_width_that_cuts_a_block_is_refused_if_it_is_asked_for(tmp_path):
    folder = with_few_blocks("Qwen3-30B-A3B-FP8", tmp_path)
    with pytest.raises(ValueError, match=r"layers.0.mlp.experts .* cuts .* work: 1, 2$"):
        specs_of_a_rank(folder, 4, {"expert_parallel": False})


SERVE = """
import sys, torch, glowplug as gp
from tests.parallel.support import fake_group
from tests.support import triton_compiles

def ids(rows, count):
    return torch.empty(rows, count, dtype=torch.long, device="meta")

with fake_group(4, rank=3) as group, gp.offline("sm120"), triton_compiles() as events:
    model = gp.hf.load(sys.argv[1], group=group, device="meta")
    report = gp.warm_up(model, max_tokens=2048)
    assert len(model.glowplug_report.fused) == 80, model.glowplug_report.unfused
    with gp.freeze():
        for rows in 1, 2, 3, 8, 16, 17, 33, 64:
            cache = gp.hf.PagedCache()
            for count in 3, 1:
                logits = model(ids(rows, count), None, None, cache).logits
        for count in 2, 65, 127, 128, 129, 255, 257, 511, 513, 1023, 1024, 1025, 2047, 2048:
            model(ids(1, count), use_cache=False, logits_to_keep=1)
print(report.compiled, report.cached, sum(not hit for _, hit in events), logits.shape[-1])
"""


@pytest.mark.full
def test_llama_70b_on_four_ranks_compiles_nothing_after_the_warmup_command(glowplug):
    folder = CONFIGS / "Llama-3.1-70B-Instruct-FP8"
    flags = "--target", "sm120", "--tp", 4, "--max-tokens", 2048, "--json"
    status, out, _ = glowplug("warmup", folder, *flags)
    binaries = json.loads(out)["binaries"]
    assert (status, binaries > 5) == (0, True)
    assert python("-c", SERVE, folder).stdout.split() == ["0", str(binaries), "0", "128256"]
