"""Files, folders and every exporter's names."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import glowplug as gp
from glowplug.checkpoints import safetensors_file, sources
from tests.support import BF16, ROOT, SHARED, assert_rows_close, experts, uneven
from tests.weights.support import Checkpoint, Model, contents, differing, export

GOLDEN = [*(ROOT / "tests" / "data").glob("*.safetensors"), *SHARED.glob("golden/*")]


def save_sharded(tensors, folder, index="model.safetensors.index.json"):
    """Neighbouring tensors go to different files."""
    files = {name: f"model-0000{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({n: t for n, t in tensors.items() if files[n] == file}, folder / file)
    if index:
        text = json.dumps({"weight_map": files}, indent=1).replace("\n", "\r\n")
        (folder / index).write_text(text, encoding="utf-8-sig")


@pytest.mark.parametrize("kind", ["file", "folder", "indexed", "index", "unindexed"])
def test_files_and_folders(kind, tmp_path):
    model, b, file = Model(Checkpoint("nvfp4")), Checkpoint("nvfp4"), tmp_path / "Model.SafeTensors"
    (tmp_path / "._model.safetensors").write_bytes(b"\0\5")
    if kind != "unindexed":
        save_file({"other": torch.ones(1)}, tmp_path / "expected.safetensors")
    if kind in ("file", "folder"):
        save_file(b.tensors(), file)
    else:
        file = tmp_path / "model.safetensors.index.json"
        save_sharded(b.tensors(), tmp_path, kind != "unindexed" and file.name)
    gp.WeightManager(model).reload(str(file) if kind in ("file", "index") else tmp_path)
    assert not differing(model, Model(b))


def write(name, data):
    return lambda folder: (folder / name).write_bytes(data)


def index(weight_map):
    return write("model.safetensors.index.json", json.dumps({"weight_map": weight_map}).encode())


def cut(folder):
    file = folder / "model-00002.safetensors"
    file.write_bytes(file.read_bytes()[:-1])


def pickled(folder):
    for file in list(folder.iterdir()):
        file.unlink()
    torch.save({}, folder / "pytorch_model.bin")


AWQ = {"quant_method": "awq", "bits": 4}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut, "model-00002.safetensors: not a whole safetensors file"),
        (write("model-00001.safetensors", b""), "model-00001.safetensors: not a whole"),
        (write("model-00001.safetensors", b"version https://git-lfs.github"), "Git LFS pointer"),
        (lambda folder: torch.save({}, folder / "model-00001.safetensors"), "it is a pickle"),
        (
            lambda folder: (folder / "model-00001.safetensors").unlink(),
            "00001.safetensors: no such",
        ),
        (index({"a": "../model.safetensors"}), "not the name of a file beside it"),
        (index({"a": "model-00001.safetensors"}), "lacks a, which"),
        (index([]), r"index.json: Expected `object`.*weight_map"),
        (write("model.safetensors", b""), "has both"),
        (write("config.json", json.dumps({"quantization_config": AWQ}).encode()), "(?i)awq"),
        (pickled, "no safetensors file"),
    ],
)
def test_a_bad_folder_is_named_and_changes_nothing(damage, message, tmp_path):
    model = Model(Checkpoint("nvfp4"))
    before = contents(model)
    save_sharded(Checkpoint("nvfp4").tensors(), tmp_path)
    damage(tmp_path)
    with pytest.raises(ValueError, match=message):
        gp.WeightManager(model).reload(tmp_path)
    assert not differing(model, before)


def test_a_file_that_is_rewritten_midway_is_noticed(tmp_path, monkeypatch):
    model, file, read = (
        Model(Checkpoint("bf16")),
        tmp_path / "w.safetensors",
        sources.FileSource.read,
    )
    save_file(Checkpoint("bf16").tensors(), file)

    def rewrite(self, names, for_validation=False):
        if not for_validation and names[0].startswith("experts"):
            save_file(Checkpoint("bf16").tensors(), tmp_path / "next")
            (tmp_path / "next").replace(file)
        return read(self, names, for_validation)

    monkeypatch.setattr(sources.FileSource, "read", rewrite)
    with pytest.raises(gp.ReloadError, match="has changed while it was being read"):
        gp.WeightManager(model).reload(file)


def test_a_file_that_is_truncated_as_its_header_is_parsed_gives_an_error(tmp_path, monkeypatch):
    """A mapped file that shrinks would give SIGBUS."""
    file, parse = tmp_path / "w.safetensors", safetensors_file.parse_header
    save_file(Checkpoint("bf16").tensors(), file)

    def truncate_and_parse(*arguments):
        assert str(file) not in Path("/proc/self/maps").read_text()
        file.write_bytes(b"")
        return parse(*arguments)

    monkeypatch.setattr(safetensors_file, "parse_header", truncate_and_parse)
    with pytest.raises(ValueError, match="has changed while it was being read"):
        gp.WeightManager(Model(Checkpoint("bf16"))).reload(file)


def test_a_damaged_header_is_refused_exactly_where_the_library_refuses_it(tmp_path):
    file, generator, verdicts = tmp_path / "w.safetensors", random.Random(0), set()
    tensors = {"a": torch.ones(2, 3), "b": torch.ones(0), "c": torch.ones(4, dtype=torch.int8)}
    save_file(tensors, file, {"format": "pt"})
    whole = file.read_bytes()
    for _ in range(600):
        data = bytearray(whole)
        data[generator.randrange(len(data))] = generator.choice(b'0123468-.,:"[]{} FI\0\xff')
        if generator.random() < 0.1:
            del data[generator.randrange(len(data)) :]
        file.write_bytes(data)
        try:
            with safe_open(file, "pt") as opened:
                expected = opened.keys()
        except SafetensorError:
            expected = None
        try:
            found = safetensors_file.SafetensorsFile(file).names
        except ValueError:
            found = None
        assert found == expected, data
        verdicts.add(found is None)
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    "file",
    [f for f in GOLDEN if not f.name.startswith(("gptoss", "torchao"))],
    ids=lambda f: f.stem,
)
def test_what_other_libraries_wrote(file):
    tensors, form = load_file(file), file.stem.partition("_")[2].removesuffix("_ue8m0")
    with safe_open(file, "pt") as opened:
        prefix = opened.metadata()["prefix"]
    expected = tensors.pop("dequantized")
    layer = gp.Linear(gp.quantize(uneven(*expected.shape), form), activations="a16")
    rename = lambda name: name.removeprefix(f"{prefix}.")  # noqa: E731
    gp.WeightManager(layer, rename=rename, ignore="source").reload(tensors)
    assert torch.equal(layer.unpack()["weight"].dequantize(), expected)


@pytest.mark.parametrize("packed", [True, False])
def test_gpt_oss_experts(packed):
    stored = load_file(ROOT / "tests" / "data" / "gptoss_mxfp4.safetensors")
    tensors = {
        "experts." + n.partition(".experts.")[2]: t for n, t in stored.items() if ".experts." in n
    }
    if not packed:
        tensors = {name: t for name, t in tensors.items() if name.endswith("bias")}
        tensors |= {
            f"experts.{n}": stored[f"dequantized.{n}"].mT for n in ("gate_up_proj", "down_proj")
        }
    up, down = (
        gp.quantize(uneven(2, *s), "mxfp4" if packed else "bf16") for s in ((32, 96), (96, 32))
    )
    options = {"act_fn": "swigluoai", "up_bias": torch.ones(2, 32), "dtype": torch.float32}
    model = nn.ModuleDict({"experts": gp.MoE(up, up, down, top_k=2, **options)})
    gp.WeightManager(model).reload(tensors)
    y = model.experts(stored["input"].float(), stored["topk_ids"], stored["topk_weights"].float())
    assert_rows_close(y, stored["output"], 1e-5)


@pytest.mark.parametrize("form", ["bf16", "fp8_block", "nvfp4"])
@pytest.mark.parametrize("naming", ["numbered", "stacked", "fused", "fused dense", "each fused"])
@pytest.mark.parametrize("expert_map", [None, [-1, 1, -1, 0]])
def test_names_of_experts(form, naming, expert_map):
    def make(gate, up, down):
        own = [w[torch.tensor([3, 1])] if expert_map else w for w in (gate, up, down)]
        return gp.MoE(*own, top_k=2, expert_map=expert_map)

    def weights():
        dense = [uneven(4, *shape, dtype=BF16) for shape in ((128, 64), (128, 64), (64, 128))]
        return dense, [*gp.quantize(dense[:2], form), gp.quantize(dense[2], form)]

    layer, (dense, (gate, up, down)) = make(*weights()[1]), weights()
    fused = gp.QuantizedWeight.cat([gate, up])
    modules = {
        "numbered": {
            f"{e}.{n}": w[e] for n, w in (("w1", gate), ("w3", up), ("w2", down)) for e in range(4)
        },
        "stacked": {"gate_proj": gate, "up_proj": up, "down_proj": down},
        "fused": {"experts.gate_up_proj": fused, "experts.down_proj": down},
        "each fused": {
            f"{e}.{n}": w[e]
            for n, w in (("gate_up_proj", fused), ("down_proj", down))
            for e in range(4)
        },
    }.get(naming, {})
    tensors = {name: t for prefix, w in modules.items() for name, t in export(prefix, w).items()}
    gp.WeightManager(layer).reload(
        tensors or {"gate_up_proj": torch.cat(dense[:2], 1), "down_proj": dense[2]}
    )
    assert not differing(layer, make(gate, up, down))


def test_a_checkpoint_for_16_bit_activations_does_not_fit_a_layer_that_quantizes_them(tmp_path):
    model = nn.ModuleDict({"w": gp.Linear(gp.quantize(uneven(8, 128), "fp8_block"))})
    save_file(export("w", gp.quantize(uneven(8, 128), "fp8_block")), tmp_path / "model.safetensors")
    weights = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]}
    groups = {"0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "config_groups": groups}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    with pytest.raises(ValueError, match="16-bit activations only"):
        gp.WeightManager(model).reload(tmp_path)
    gp.WeightManager(model).reload(tmp_path, replace=True)
    assert model.w.spec.weight_only


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_experts_on_the_cpu_remember_that_they_are_for_16_bit_activations(backend, tmp_path):
    """Otherwise b12x would give them 8-bit activations, once the layer has moved to its GPU."""
    gate, up, down = experts("mxfp4", 2, 256, 128)
    tensors = {**export("w1", gate), **export("w3", up), **export("w2", down)}
    save_file(tensors, tmp_path / "model.safetensors")
    weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
    groups = {"0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "config_groups": groups}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    # With a GPU in sight, a layer that is pinned to Triton may wait on the CPU.
    with gp.offline("sm120"):
        layer = gp.MoE(*experts("mxfp4", 2, 256, 128), top_k=1, backend=backend)
        gp.WeightManager(layer).reload(tmp_path)
    assert layer.spec.weight_only
    assert torch.equal(layer.unpack()["down"].values, down.values)
