"""Reading AWQ, GPTQ and compressed-tensors' 4-bit integers."""

import json
from itertools import product

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import glowplug as gp
from glowplug.checkpoints.producers import read_quantization
from glowplug.checkpoints.share_source import ShareSource
from glowplug.checkpoints.sources import FileSource
from glowplug.checkpoints.unread import read_now
from tests.checkpoints.int4_exports import EXPORTERS, EXPORTS, Export, words
from tests.support import SHARED, needs_shared

read = gp.QuantizedWeight.from_checkpoint
AWQ, GPTQ, CT = Export("awq"), Export("gptq"), Export("ct")


@needs_shared
def test_golden_files_decode_exactly():
    paths = sorted((SHARED / "more" / "golden").glob("*.safetensors"))
    assert len(paths) >= 10
    for path in paths:
        with safe_open(path, "pt") as file:
            notes = file.metadata()
        tensors, prefix = load_file(path), notes["prefix"]
        weight = read(tensors, prefix, json.loads(notes["quantization_config"]))
        assert torch.equal(weight.dequantize(), tensors["dequantized"]), path.name
        if path.stem in ("gptq_int4_v1_asym", "gptq_int4_v2"):
            with pytest.raises(ValueError, match="version 1 or 2"):
                read(tensors, prefix)
        else:
            assert torch.equal(read(tensors, prefix).dequantize(), tensors["dequantized"])


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_every_option_decodes_exactly_and_as_the_config_promises(exporter):
    orders = [False] if exporter == "awq" else [False, True]
    for size, symmetric, act_order in product((32, 64, 96, 128, -1), (False, True), orders):
        export = Export(exporter, size, symmetric, act_order)
        # The last group is short, and so is compressed-tensors' last word of zero points.
        tensors, dense = export.module("w", 21 if exporter == "ct" else 24, 416)
        weight = read(tensors, "w", export.config)
        assert torch.equal(weight.dequantize(), dense), export
        (scheme,) = read_quantization(export.config).schemes(["w"])
        assert gp.Linear(weight).spec.group_fields == scheme.group_fields


def test_compressed_tensors_values_are_not_copied():
    tensors, _ = CT.module("w", 8, 128)
    assert read(tensors, "w", CT.config).values.data_ptr() == tensors["w.weight_packed"].data_ptr()


@pytest.mark.parametrize("export", EXPORTS, ids=str)
def test_stacked_experts(export):
    experts = [export.module("w", 16, 256) for _ in range(3)]
    stacked = {name: torch.stack([each[name] for each, _ in experts]) for name in experts[0][0]}
    weight = read(stacked, "w", export.config)
    assert torch.equal(weight.dequantize(), torch.stack([dense for _, dense in experts]))


@pytest.mark.parametrize("export", EXPORTS, ids=str)
def test_a_rank_reads_only_its_share_of_the_codes(export, tmp_path):
    tensors, dense = export.module("w", 128, 512)
    save_file(tensors, tmp_path / "model.safetensors")
    cuts = [(slice(36, 68), slice(None)), (slice(None), slice(128, 256))]
    for rows, columns in cuts[:1] if export.act_order else cuts:
        source = ShareSource(FileSource(tmp_path), validates_floats=False)
        weight = read(source.read(source.names), "w", export.config)
        before = source.bytes_read
        share = weight.rows(rows).columns(columns).map(read_now)
        assert torch.equal(share.dequantize(), dense[rows, columns])
        assert 0 < source.bytes_read - before < dense.numel() / 2 / 3


def test_the_tensors_count_where_the_config_promises_less():
    tensors, dense = Export("gptq", act_order=True).module("w", 16, 256)
    assert torch.equal(read(tensors, "w", GPTQ.config | {"sym": True}).dequantize(), dense)


def test_act_order_that_happens_to_be_sorted_keeps_the_spec_of_the_config():
    tensors, dense = GPTQ.module("w", 16, 256)
    weight = read(tensors, "w", GPTQ.config | {"desc_act": True})
    assert weight.input_order.tolist() == list(range(256))
    assert torch.equal(weight.dequantize(), dense)
    static = GPTQ.config | {"desc_act": True, "static_groups": True}
    assert read(tensors, "w", static).input_order is None


def test_early_spellings():
    tensors, dense = GPTQ.module("w", 64, 256)
    auto_gptq = {"bits": 4, "group_size": 128, "desc_act": False, "sym": False}
    del tensors["w.g_idx"]
    assert torch.equal(read(tensors, "w", auto_gptq).dequantize(), dense)

    tensors, dense = Export("ct", symmetric=True).module("w", 8, 256)
    tensors["w.weight_zero_point"] = torch.ones(8, 2, dtype=torch.int8)
    tensors["w.weight_g_idx"] = torch.full((256,), -1, dtype=torch.int32)
    scales = tensors["w.weight_scale"].float().repeat_interleave(128, 1)
    assert torch.equal(read(tensors, "w", CT.config).dequantize(), dense - scales)


def test_zero_points_that_autogptq_has_lost_are_refused():
    tensors, _ = GPTQ.module("w", 8, 128)
    tensors["w.qzeros"] = words(torch.tensor([[6, 7, 8, 15, 15, 15, 15, 15]]))
    assert read(tensors, "w", GPTQ.config).zero_points[:, 0].tolist() == [7, 8, 9, 0, 1, 1, 1, 1]
    with pytest.raises(ValueError, match=r"w\.qzeros: .*AutoGPTQ"):
        read(tensors, "w", GPTQ.config | {"meta": None})


def test_negative_scales_are_kept():
    tensors, dense = GPTQ.module("w", 8, 128)
    tensors["w.scales"].neg_()
    assert torch.equal(
        gp.Linear(read(tensors, "w", GPTQ.config)).unpack()["weight"].dequantize(), -dense
    )


def groups_of(config, *modules):
    schemes = read_quantization(config).schemes([f"model.layers.{name}" for name in modules])
    return [scheme.refusal or scheme.group_size for scheme in schemes]


def test_which_modules_are_quantized():
    modules = "0.mlp.up_proj", "0.mlp.gate", "1.mlp.up_proj", "1.self_attn.q_proj"
    assert groups_of(AWQ.config | {"modules_to_not_convert": ["attn", "lp.ga"]}, *modules) == [
        *(128, None, 128, None)
    ]
    dynamic = {r"+:.*\.1\.": {"group_size": 32}, ".*up_proj": {"bits": 8}, "-:.*attn": {}}
    assert groups_of(GPTQ.config | {"dynamic": dynamic}, *modules) == [
        *("8-bit GPTQ weights are not supported, only 4-bit", 128, 32, None)
    ]
    listed = {"modules_in_block_to_quantize": [["mlp.up_proj"], ["mlp.down_proj"]]}
    assert groups_of(GPTQ.config | listed, *modules) == [128, None, 128, None]
    for has_head, expected in (False, "bf16"), (True, "int4"):
        (head,) = read_quantization(GPTQ.config | {"lm_head": has_head}).schemes(["lm_head"])
        assert head.format == expected


def ct_with(**weights):
    config = CT.config
    config["config_groups"]["group_0"]["weights"] |= weights
    return config


@pytest.mark.parametrize(
    ("export", "config", "message"),
    [
        (AWQ, AWQ.config | {"version": "GEMV"}, "layout gemv"),
        (AWQ, AWQ.config | {"version": "marlin"}, "layout marlin"),
        (AWQ, AWQ.config | {"backend": "llm-awq"}, "layout llm-awq"),
        (AWQ, AWQ.config | {"bits": 3}, "3-bit AWQ"),
        (AWQ, AWQ.config | {"group_size": 16}, "groups of 16"),
        (AWQ, AWQ.config | {"group_size": 64}, r"w\.scales: the config says groups of 64"),
        (AWQ, GPTQ.config, r"w\.qweight: .*in GPTQ v1"),
        (GPTQ, GPTQ.config | {"bits": 8}, "8-bit GPTQ"),
        (GPTQ, GPTQ.config | {"checkpoint_format": "bitblas"}, "layout bitblas"),
        (GPTQ, GPTQ.config | {"is_marlin_format": True}, "layout marlin"),
        (GPTQ, GPTQ.config | {"format": "gptq_v2"}, "different versions"),
        (GPTQ, GPTQ.config | {"pack_dtype": "int16"}, "pack_dtype is int16"),
        (GPTQ, GPTQ.config | {"rotation": "hadamard"}, "hadamard rotation"),
        (GPTQ, GPTQ.config | {"group_size": 1024}, "groups of 1024"),
        (GPTQ, GPTQ.config | {"sym": "no"}, "sym"),
        (CT, ct_with(num_bits=8), "8-bit int"),
        (CT, ct_with(strategy="tensor"), "4-bit int weights with a scale per tensor"),
        (CT, ct_with(actorder="group"), r"lacks w\.weight_g_idx"),
        (CT, CT.config | {"format": "marlin-24"}, "layout marlin-24"),
        (Export("ct", symmetric=True), CT.config, r"lacks w\.weight_zero_point"),
    ],
)
def test_other_widths_and_layouts_are_refused_by_name(export, config, message):
    with pytest.raises(ValueError, match=message):
        read(export.module("w", 16, 256)[0], "w", config)


@pytest.mark.parametrize(
    ("export", "name", "change", "message"),
    [
        (AWQ, "scales", lambda t: t / 0, "must be finite"),
        (AWQ, "qzeros", lambda t: t.repeat(1, 2), "8-bit int"),
        (AWQ, "qzeros", lambda t: t[:1], r"needs \[2, 2\]"),
        (AWQ, "qweight", lambda t: t.float(), "needs int32"),
        (AWQ, "qweight", lambda t: t[:-8], "multiple of 32"),
        (GPTQ, "g_idx", lambda t: t.roll(1).clamp_min(1), "each of 2 groups 128 columns"),
        (GPTQ, "g_idx", lambda t: t + 1, "each of 2 groups 128 columns"),
        (GPTQ, "g_idx", lambda t: t[1:], r"needs \[256\]"),
        (CT, "weight_shape", lambda t: t // torch.tensor([1, 2]), "8-bit int"),
        (CT, "weight_scale", lambda t: t.T, "a row of scales"),
        (CT, "weight_zero_point", lambda t: t[:1], r"needs \[2, 2\]"),
    ],
)
def test_a_malformed_tensor_is_named(export, name, change, message):
    tensors, _ = export.module("w", 16, 256)
    tensors[f"w.{name}"] = change(tensors[f"w.{name}"])
    with pytest.raises(ValueError, match=rf"w\.{name}: .*{message}"):
        read(tensors, "w", export.config)


def test_the_exporters_own_config_file(tmp_path):
    export = Export("gptq_v2")
    tensors, dense = export.module("w", 16, 256)
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "quantize_config.json").write_text(json.dumps(export.config))
    for section in None, {"quant_method": "gptq", "bits": 4}:
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": section}))
        assert torch.equal(read(tensors, "w", FileSource(tmp_path).config).dequantize(), dense)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": GPTQ.config}))
    with pytest.raises(ValueError, match="different layouts"):
        FileSource(tmp_path)
