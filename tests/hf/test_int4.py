"""int4 checkpoints as transformers models: loading, describing, saving and splitting them."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import glowplug as gp
from glowplug.models import read_model
from glowplug.models.config_files import read_folder
from glowplug.models.specs import to_specs
from glowplug.parallel.exchange import exchange_of
from tests.checkpoints.int4_exports import EXPORTS, Export
from tests.hf.parallel.support import IDS, check_outputs, load, outputs_of
from tests.hf.support import error, tiny, transformers
from tests.parallel.support import fake_group, on_ranks
from tests.support import SHARED, needs_shared

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 64}
FILE = "model.safetensors"
AWQ, ACT_ORDER = EXPORTS[:2]
full = pytest.mark.full


def exported(folder, family, export, *, head=False, **changes):
    """Write a tiny model as the exporter would. Return the stock model that it stands for."""
    tiny(family, **SIZES | {"tie_word_embeddings": False} | changes).save_pretrained(folder)
    dense, tensors = load_file(folder / FILE), {}
    for name, tensor in dense.items():
        path = name.removesuffix(".weight")
        is_projection = ".layers." in path and tensor.ndim == 2 and not path.endswith(".gate")
        if is_projection or (head and path == "lm_head"):
            stored, dense[name] = export.module(path, *tensor.shape)
            tensors |= stored
        else:
            tensors[name] = tensor
    save_file(dense, folder / FILE)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    for parameter in stock.parameters():
        # It may still be mapped from the file.
        parameter.data = parameter.data.clone()
    save_file(tensors, folder / FILE)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = export.config | {"lm_head": head}
    (folder / "config.json").write_text(json.dumps(config))
    return stock


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


def specs_of(model):
    return {each.spec for each in model.modules() if isinstance(each, gp.Linear | gp.MoE)}


@needs_shared
@pytest.mark.parametrize("name", ["awq_int4_llama", "ct_int4_qwen3moe"])
def test_the_producers_checkpoints_give_their_logits(name):
    folder = SHARED / "more" / "checkpoints" / name
    model, expected = load(folder, None, strict=True), load_file(folder / "expected.safetensors")
    assert error(model(expected["input_ids"]).logits.detach(), expected["logits"]) < 1e-5
    assert {spec.format for spec in specs_of(model)} == {"int4"}
    assert all(isinstance(each.self_attn.paged, gp.PagedAttention) for each in model.model.layers)


@needs_shared
def test_llama_2_awq_is_described_in_full():
    shapes, _ = read_folder("awq", SHARED / "configs" / "Llama-2-7B-AWQ")
    specs = to_specs(shapes, shapes.settings)
    assert not specs.unsupported
    assert not specs.unfused
    quantized = [each for each in specs.layers if getattr(each.spec, "format", "") == "int4"]
    assert sum(each.count for each in quantized) == 7 * 32
    assert all((each.spec.group_size, each.spec.zero_points) == (128, True) for each in quantized)


@pytest.mark.filterwarnings("ignore:the checkpoint has act-order")
@pytest.mark.parametrize(
    ("family", "export"),
    [
        pytest.param(family, export, marks=[] if quick else [full], id=f"{family}-{export}")
        for family in ("llama", "mixtral", "qwen3_moe", "phi3", "deepseek_v3")
        for export in EXPORTS
        for quick in [(family, export) in (("llama", AWQ), ("mixtral", ACT_ORDER))]
    ],
)
def test_an_export_loads_as_described_and_saves_exactly(family, export, tmp_path):
    changes = {"num_key_value_heads": 4} if family == "deepseek_v3" else {}
    if family == "deepseek_v3":
        changes |= {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32}
    stock = exported(tmp_path / "theirs", family, export, head=export.exporter != "ct", **changes)
    model = load(tmp_path / "theirs", None, strict=True)
    assert error(logits(model), logits(stock)) < 1e-5
    assert {spec.format for spec in specs_of(model)} == {"int4"}
    assert specs_of(load(tmp_path / "theirs", None, device="meta")) == specs_of(model)
    assert gp.WeightManager(model).reload(tmp_path / "theirs").graphs_valid

    model.save_pretrained(tmp_path / "ours")
    again = load(tmp_path / "ours", None, strict=True)
    assert specs_of(again) == specs_of(model)
    assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize(
    "export", [AWQ, *(pytest.param(e, marks=full) for e in EXPORTS[2:5])], ids=str
)
def test_stock_transformers_reads_what_is_saved(export, tmp_path):
    pytest.importorskip("compressed_tensors")
    # Groups of 128 leave a short one in the rows of down_proj.
    stock = exported(tmp_path / "theirs", "llama", export, intermediate_size=192)
    load(tmp_path / "theirs", None).save_pretrained(tmp_path / "ours")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert error(logits(again), logits(stock)) < 1e-5


def test_a_dense_checkpoint_is_quantized_for_stock_transformers(tmp_path):
    pytest.importorskip("compressed_tensors")
    from glowplug.hf.hub import HubOptions
    from glowplug.hf.quantizing import quantize_checkpoint

    tiny("llama", **SIZES).save_pretrained(tmp_path / "dense")
    options = {"quantize": "int4", "method": "search", "dtype": torch.float32, "device": "cpu"}
    quantize_checkpoint(
        str(tmp_path / "dense"),
        tmp_path / "ours",
        hub=HubOptions(),
        max_shard_bytes=2**30,
        progress=lambda done, total: None,
        **options,
    )
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert error(logits(stock), logits(gp.hf.load(tmp_path / "dense", **options))) < 1e-5


def test_saving_act_order_warns_of_readers_that_refuse_it(tmp_path):
    exported(tmp_path / "theirs", "llama", ACT_ORDER)
    with pytest.warns(RuntimeWarning, match="act-order"):
        load(tmp_path / "theirs", None).save_pretrained(tmp_path / "ours")


def test_from_pretrained_with_only_the_exporters_own_config_file(tmp_path):
    export = Export("gptq_v2", 32)
    stock = exported(tmp_path, "llama", export)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=gp.hf.GlowplugConfig(), device_map="cpu", dtype=torch.float32
    )
    assert error(logits(model), logits(stock)) < 1e-5
    assert specs_of(load(tmp_path, None, device="meta")) == specs_of(model)


def test_experts_that_differ_in_their_groups(tmp_path):
    usual, finer = Export("gptq", symmetric=True), Export("gptq", 32)
    dynamic = {r".*experts\.1\.w2": {"group_size": 32, "sym": False}}
    mixed = SimpleNamespace(
        config=usual.config | {"dynamic": dynamic},
        module=lambda name, n, k: (finer if name.endswith("1.w2") else usual).module(name, n, k),
    )
    stock = exported(tmp_path, "mixtral", mixed)
    model = load(tmp_path, None, strict=True)
    assert error(logits(model), logits(stock)) < 1e-5
    assert model.model.layers[0].mlp.experts.moe.spec.group_size == 32
    assert specs_of(load(tmp_path, None, device="meta")) == specs_of(model)


def test_scaled_activation_functions_are_refused(tmp_path):
    exported(tmp_path, "llama", AWQ)
    extra = {"model.layers.0.mlp.act_fn.scales": torch.rand(256)}
    save_file(load_file(tmp_path / FILE) | extra, tmp_path / FILE)
    with pytest.raises(ValueError, match=r"act_fn\.scales: AWQ's scaled activation"):
        load(tmp_path, None)


@pytest.mark.parametrize("export", [AWQ, ACT_ORDER], ids=str)
def test_a_weight_that_transformers_cuts_by_rows_stays_quantized(export, tmp_path):
    from transformers.core_model_loading import Chunk, WeightConverter

    from glowplug.checkpoints.sources import FileSource
    from glowplug.hf.converted_source import Conversion, ConvertedSource, ModelRecipe

    tensors, dense = export.module("both", 32, 256)
    save_file(tensors, tmp_path / FILE)
    (tmp_path / "quantize_config.json").write_text(json.dumps(export.config))
    converter = WeightConverter("both.weight", ["one.weight", "two.weight"], [Chunk(dim=0)])
    conversions = {
        name: Conversion(converter, "both.weight", "one.weight", name.removeprefix("both"))
        for name in tensors
    }
    source = ConvertedSource(FileSource(tmp_path), conversions, {}, ModelRecipe.of(tiny("llama")))
    for name, expected in zip(("one", "two"), dense.chunk(2), strict=True):
        weight = gp.QuantizedWeight.from_checkpoint(source.read(source.names), name, source.config)
        assert weight.format == "int4"
        assert torch.equal(weight.dequantize(), expected)


def _outputs_of_folders(group, folders):
    outputs = []
    for folder in folders:
        model = load(folder, group)
        outputs.append(outputs_of(model))
        gp.WeightManager(model).reload(load_file(folder / FILE))
        assert torch.equal(logits(model), outputs[-1][0])
    return outputs


@pytest.mark.slow
def test_two_ranks_give_what_one_does(tmp_path):
    cases = [
        ("llama", AWQ),
        ("llama", Export("gptq", 64, act_order=True)),
        ("mixtral", Export("gptq_v2", -1)),
        ("mixtral", Export("ct", 32)),
        ("mixtral", Export("ct", 32, act_order=True)),
    ]
    folders = [tmp_path / str(index) for index in range(len(cases))]
    for folder, (family, export) in zip(folders, cases, strict=True):
        exported(folder, family, export)
    outputs_of_ranks = on_ranks(2, _outputs_of_folders, folders)
    for index, folder in enumerate(folders):
        expected = outputs_of(load(folder, None))
        check_outputs([each[index] for each in outputs_of_ranks], expected, cases[index])


def test_ranks_split_act_order_by_outputs_as_the_config_says(tmp_path):
    exported(tmp_path, "llama", ACT_ORDER)
    with fake_group(2) as group:
        model = load(tmp_path, group, dtype=torch.bfloat16)
    block = model.model.layers[0]
    assert block.mlp.down_proj.weight_shapes["weight"] == (64, 256)
    # Where the embedding stays whole, only these layers show that the model is split.
    assert exchange_of(block) is not None
    described = read_model(tmp_path, tp=2, dtype=torch.bfloat16)
    assert specs_of(model) <= {each.spec for each in described.layers}
    assert not described.unsupported
    assert not described.blocks
    assert not model.glowplug_report.fused
