"""The flag reaches every layer, is warmed from a config, and names what it cannot cover."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import glowplug as gp
from glowplug.errors import NoBackendError, UnsupportedWarning
from glowplug.jit.runtime import Runtime
from glowplug.layers.base import Layer
from glowplug.layers.torch_ops import TorchOps
from glowplug.ops.spec import is_batch_invariant
from tests.hf.fused.support import stock_model
from tests.hf.support import tiny, transformers

pytestmark = pytest.mark.filterwarnings("error::glowplug.errors.UnsupportedWarning")


@pytest.fixture
def launched(monkeypatch):
    """The names of the binaries that would have run on an SM90. Nothing is compiled."""
    names = set()
    monkeypatch.setattr(Runtime, "launch", lambda self, binary, *_: names.add(binary.name))
    with gp.offline("sm90"):
        yield names


def meta_model(stock, **options):
    return gp.hf.convert(stock.bfloat16().to("meta"), batch_invariant=True, **options)


def run(model, rows=1, length=3, steps=0):
    cache = gp.hf.PagedCache()
    for new in length, *[1] * steps:
        model(torch.empty(rows, new, dtype=torch.long, device="meta"), None, None, cache)


@pytest.mark.parametrize(
    ("model_type", "flags", "options"),
    [
        ("qwen3", [], {}),
        ("qwen3_moe", ["--quantize", "fp8_block"], {"quantize": "fp8_block"}),
        ("gpt_oss", ["--no-fuse"], {"fuse": False}),
        ("llama", ["--ignore", "*.0.*.o_proj"], {"ignore": "*.0.*.o_proj"}),
        ("cohere", ["--quantize-head", "nvfp4"], {"quantize_head": "nvfp4"}),
    ],
)
def test_warming_a_config_builds_all_that_the_model_launches(
    model_type, flags, options, tmp_path, glowplug, launched
):
    tiny(model_type, intermediate_size=1024).bfloat16().config.save_pretrained(tmp_path)
    arguments = "--batch-invariant", "--target", "sm90", "--dry-run", "--json"
    status, out, _ = glowplug("warmup", tmp_path, *arguments, *flags)
    assert status == 0
    listed = {name for unit in json.loads(out)["details"] for name in unit["binaries"]}

    model = gp.hf.load(tmp_path, device="meta", batch_invariant=True, **options)
    layers = [module for module in model.modules() if isinstance(module, Layer)]
    assert all(is_batch_invariant(layer.spec) for layer in layers)
    for rows, length in (1, 1), (2, 9), (1, 100), (3, 600):
        run(model, rows, length, steps=1)
    assert {name.partition("[")[0] for name in launched} >= {"segment_attention", "merge_segments"}
    assert launched <= listed
    report = gp.warm_up(model, dry_run=True)
    assert {name for unit in report.units for name in unit.binaries} == listed


def test_from_pretrained_takes_the_flag_and_the_head_stays_tied(tmp_path, launched):
    tiny("llama").bfloat16().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map="meta", quantization_config=gp.hf.GlowplugConfig(batch_invariant=True)
    )
    for each in model, nn.Module.half(copy.deepcopy(model)):
        assert each.lm_head.weight is each.model.embed_tokens.weight
        run(each)
    heads = {name.partition(",")[0] for name in launched if name.startswith("dense_gemm")}
    assert heads == {"dense_gemm[bf16", "dense_gemm[fp16"}


def test_a_cpu_refuses_with_each_reason_and_leaves_the_model_alone():
    stock = tiny("llama").bfloat16()
    with pytest.raises(NoBackendError, match="torch is not batch invariant"):
        gp.hf.convert(stock, batch_invariant=True)
    assert not any(isinstance(module, Layer) for module in stock.modules())


def test_attention_that_is_not_paged_is_refused():
    with pytest.raises(ValueError, match=r"needs paged attention.*ignore pattern"):
        meta_model(tiny("llama"), ignore="*.self_attn")


def test_rope_that_follows_the_batch_is_named():
    with pytest.warns(UnsupportedWarning, match=r"model.rotary_emb \(its RoPE changes"):
        meta_model(stock_model("phi3"))
    with pytest.raises(ValueError, match=r"strict=True.*its RoPE changes"):
        meta_model(stock_model("phi3"), strict=True)


class UnitLength(nn.Module):
    def forward(self, x):
        return nn.functional.normalize(x, dim=-1)


@pytest.mark.parametrize("path", ["model.norm", "model.layers.0.input_layernorm"])
def test_an_operator_that_cannot_be_replaced_is_named_once(path, launched):
    model, strict = (meta_model(tiny("llama"), strict=each) for each in (False, True))
    for each in model, strict:
        each.set_submodule(path, UnitLength())
    with pytest.warns(UnsupportedWarning, match="not batch invariant.*linalg_vector_norm"):
        run(model)
    run(model)
    with pytest.raises(ValueError, match=r"strict=True.*linalg_vector_norm"):
        run(strict)


def test_the_embedding_before_fused_blocks_is_covered(launched):
    model = meta_model(tiny("qwen3"))
    adapter = nn.Linear(64, 64, device="meta")
    model.model.embed_tokens.register_forward_hook(lambda _, __, x: adapter(x.float()).to(x.dtype))
    with torch.no_grad():
        run(model)
    kernels = {name.partition(",")[0] for name in launched}
    assert any(name.startswith("add_norm") for name in kernels)
    assert "dense_gemm[fp32" in kernels


def test_attention_for_training_is_named(launched):
    model = meta_model(tiny("llama")).train()
    with pytest.warns(UnsupportedWarning, match=r"not batch invariant.*(bmm|attention|softmax)"):
        run(model)


def test_a_head_that_was_replaced_is_named(launched):
    model = meta_model(tiny("qwen3"))
    model.lm_head = nn.Linear(64, 8, device="meta", dtype=torch.bfloat16)
    with pytest.warns(UnsupportedWarning, match=r"the head is a torch.nn.*Linear"):
        run(model)


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy], ids=["same", "copy"])
def test_a_classifiers_head_that_was_replaced_is_named(duplicate, launched):
    config = tiny("qwen3", num_hidden_layers=1).config
    stock = transformers.AutoModelForSequenceClassification.from_config(config)
    model = duplicate(meta_model(stock))
    run(model.model)
    model.score = nn.Linear(64, 8, device="meta", dtype=torch.bfloat16)
    with pytest.warns(UnsupportedWarning, match="not batch invariant: score was added later"):
        run(model.model)


def test_an_ordinary_layer_that_was_added_is_named(launched):
    model = meta_model(tiny("qwen3", num_hidden_layers=1), ignore="*.down_proj")
    run(model)
    weight = gp.quantize(torch.randn(64, 96), "fp8_block").to("meta")
    model.model.layers[0].mlp.down_proj = gp.Linear(weight)
    with pytest.warns(UnsupportedWarning, match="gemm 64x96 fp8_block was added without"):
        run(model)


def test_a_later_convert_with_the_flag_finds_all_covered(launched):
    model = meta_model(tiny("qwen3", num_hidden_layers=1), ignore="*.down_proj")
    with pytest.warns(UnsupportedWarning, match="not on Glowplug") as warnings:
        gp.convert(model, "fp8_block", batch_invariant=True)
    assert not any("not batch invariant" in str(each.message) for each in warnings)
    assert model.model.layers[0].mlp.down_proj.spec.batch_invariant
    run(model)


@pytest.mark.full
def test_compiling_is_named(launched):
    model = meta_model(tiny("llama", num_hidden_layers=1))
    with pytest.warns(UnsupportedWarning, match="left to torch.compile"):
        gp.blocks.Fusion(model)
    with pytest.warns(UnsupportedWarning, match="torch.compile writes its own sums"):
        run(torch.compile(model, backend="eager"))


@pytest.mark.full
def test_compiled_blocks_run_eagerly_and_say_so(launched):
    model = meta_model(tiny("llama", num_hidden_layers=1))
    graphs = []
    gp.blocks.regionally_compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    with pytest.warns(UnsupportedWarning, match="compiled blocks run eagerly"):
        run(model)
    assert graphs == []
    assert any(name.startswith("sum_rows") for name in launched)


def test_steps_that_overlap_in_two_threads_leave_torch_as_it_was():
    torch_ops = TorchOps(gp.PagedAttention(1, 1, 64))
    first, second = torch_ops.replacing(), torch_ops.replacing()
    with ThreadPoolExecutor(1) as other_thread:
        with first:
            other_thread.submit(second.__enter__).result()
        other_thread.submit(second.__exit__, None, None, None).result()
    assert not is_in_torch_dispatch_mode()
