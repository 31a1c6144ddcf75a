"""`quantize_head`, against stock transformers whose head holds the rounded weight."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import glowplug as gp
from glowplug.errors import UnsupportedWarning
from glowplug.models import read_model
from tests.hf.support import CHECKPOINTS, error, padded, tiny, transformers
from tests.support import FORMATS, needs_shared, pairwise, python
from tests.weights.support import differing, export

EXACT = {"dtype": torch.float32, "device": "cpu", "activations": "a16"}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
pytestmark = pytest.mark.filterwarnings("error::glowplug.errors.UnsupportedWarning")


def converted(stock, form="fp8_channel", **options):
    return gp.hf.convert(copy.deepcopy(stock), quantize_head=form, activations="a16", **options)


def head_weight(model):
    return model.lm_head.unpack()["weight"].dequantize()


def rounded(weight, form="fp8_channel"):
    return gp.quantize(weight, form).dequantize()


@pytest.mark.parametrize(("form", "family"), pairwise(FORMATS[1:], ("llama", "gemma2", "mixtral")))
def test_it_equals_stock_with_a_rounded_head(form, family, tmp_path):
    stock = tiny(family)
    stock.save_pretrained(tmp_path)
    model = gp.hf.load(tmp_path, quantize_head=form, **EXACT)
    assert not differing(model, converted(stock, form))
    assert (type(model.lm_head), model.lm_head.spec.format) == (gp.Linear, form)
    assert "lm_head" in model.glowplug_report.converted
    assert torch.equal(model.get_parameter(EMBEDDING), stock.get_parameter(EMBEDDING))

    batch = padded(7, 7)
    logits = model(**batch).logits
    assert error(logits, stock(**batch).logits) > 1e-3
    stock.lm_head.weight = nn.Parameter(rounded(stock.lm_head.weight, form), requires_grad=False)
    assert error(logits, stock(**batch).logits) < 1e-4
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(**batch, **options), stock.generate(**batch, **options))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("quantize", [None, "nvfp4"])
def test_the_head_has_its_own_format_and_the_spec_that_warmup_builds(device, quantize, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    options = {"quantize": quantize, "quantize_head": "fp8_channel"}
    model = gp.hf.load(tmp_path, device=device, **options)
    (group,) = (each for each in read_model(tmp_path, **options).layers if "lm_head" in each.names)
    assert model.lm_head.spec == group.spec == gp.GemmSpec(96, 64, format="fp8_channel")
    assert model.model.layers[0].mlp.up_proj.spec.format == (quantize or "bf16")
    assert model.get_parameter(EMBEDDING).dtype == torch.bfloat16


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
def test_the_dense_head_of_a_quantized_checkpoint(folder):
    dense = gp.hf.load(folder, **EXACT).lm_head.weight
    model = gp.hf.load(folder, quantize_head="fp8_channel", **EXACT)
    assert torch.equal(head_weight(model), rounded(dense))
    on_meta = gp.hf.load(folder, quantize_head="fp8_channel", **EXACT | {"device": "meta"})
    assert on_meta.lm_head.spec == model.lm_head.spec


@needs_shared
def test_a_head_that_is_stored_quantized_keeps_its_format(tmp_path):
    (source,) = (folder for folder in CHECKPOINTS if folder.name == "ct_fp8_dynamic_llama")
    folder = shutil.copytree(source, tmp_path / "model", copy_function=shutil.copyfile)
    tensors = load_file(folder / "model.safetensors")
    stored = gp.quantize(tensors.get(HEAD, tensors[EMBEDDING]), "fp8_channel")
    save_file(tensors | export("lm_head", stored), folder / "model.safetensors")
    # So far, only the tensors tell that it is quantized.
    with pytest.raises(ValueError, match="cannot quantize lm_head to nvfp4: it is already quant"):
        gp.hf.load(folder, quantize_head="nvfp4", **EXACT)

    config = json.loads((folder / "config.json").read_text())
    config["tie_word_embeddings"] = False
    config["quantization_config"]["ignore"] = []
    (folder / "config.json").write_text(json.dumps(config))
    for device in "cpu", "meta":
        with pytest.raises(ValueError, match="to nvfp4: it is already fp8_channel"):
            gp.hf.load(folder, quantize_head="nvfp4", device=device)
    model = gp.hf.load(folder, quantize_head="fp8_channel", **EXACT)
    assert torch.equal(head_weight(model), stored.dequantize())


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]], ids="+".join)
def test_any_name_of_a_tied_weight_reloads_both_in_place(names):
    model, new = converted(tiny("llama")), torch.randn(96, 64)
    tensors = [*model.lm_head.buffers(), model.get_parameter(EMBEDDING)]
    addresses = [tensor.data_ptr() for tensor in tensors]
    report = gp.WeightManager(model).reload(dict.fromkeys(names, new), partial=True)
    assert (report.graphs_valid, report.reused, report.bytes) == (True, 2, len(names) * new.nbytes)
    assert torch.equal(model.get_parameter(EMBEDDING), new)
    assert torch.equal(head_weight(model), rounded(new))
    tensors = [*model.lm_head.buffers(), model.get_parameter(EMBEDDING)]
    assert [tensor.data_ptr() for tensor in tensors] == addresses


def test_the_tie_holds_in_a_copy_within_another_module():
    outer = nn.ModuleDict({"policy": copy.deepcopy(converted(tiny("llama")))})
    embedding = outer.policy.get_parameter(EMBEDDING).mul_(3)
    gp.WeightManager(outer).reload({f"policy.{EMBEDDING}": embedding}, partial=True)
    assert torch.equal(head_weight(outer.policy), rounded(embedding))


def test_an_untied_head_ignores_the_embedding():
    model = converted(tiny("mixtral"))
    before = head_weight(model)
    gp.WeightManager(model).reload({EMBEDDING: torch.randn(96, 64)}, partial=True)
    assert torch.equal(head_weight(model), before)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({EMBEDDING: torch.ones(96, 64), HEAD: torch.zeros(96, 64)}, "differ, but are one tensor"),
        ({EMBEDDING: torch.full((96, 64), torch.nan)}, "embed_tokens.weight holds NaN"),
    ],
)
def test_a_refused_reload_changes_neither(source, message):
    stock = tiny("llama")
    model = converted(stock)
    with pytest.raises(ValueError, match=message):
        gp.WeightManager(model).reload(source, partial=True)
    assert not differing(model, converted(stock))


def test_every_kind_of_source_gives_a_fresh_load(tmp_path):
    trainer, options = tiny("llama"), {"quantize": "nvfp4"}
    trainer.save_pretrained(tmp_path / "dense")
    fresh = converted(trainer, **options)
    fresh.save_pretrained(tmp_path / "packed")
    for source in (
        tmp_path / "dense",
        trainer.state_dict(),
        trainer.named_parameters(),
        tmp_path / "packed",
        fresh.state_dict(),
    ):
        model = converted(tiny("llama"), **options)
        assert gp.WeightManager(model).reload(source).graphs_valid
        assert not differing(model, fresh)
    model = converted(tiny("llama"), **options)
    model.load_state_dict(fresh.state_dict())
    assert not differing(model, fresh)


def test_tie_weights_leaves_the_head_alone_and_still_ties_other_models():
    model = converted(tiny("llama"))
    names = list(model.state_dict())
    model.tie_weights()
    model.tie_weights(recompute_mapping=False)
    assert list(model.state_dict()) == names
    assert HEAD not in names
    other = tiny("llama")
    assert other.lm_head.weight is other.get_parameter(EMBEDDING)


def test_a_refused_model_is_unchanged():
    model = tiny("mixtral")
    with pytest.raises(ValueError, match="fp9"):
        gp.hf.convert(model, quantize_head="fp9")
    with pytest.raises(ValueError, match="MixtralModel has no head"):
        gp.hf.convert(model.model, quantize_head="fp8_channel")
    model.lm_head.weight[3, 3] = torch.inf
    with pytest.raises(ValueError, match=r"lm_head\.weight holds NaN or infinity"):
        gp.hf.convert(model, quantize_head="fp8_channel")
    assert not any(isinstance(module, gp.PagedAttention) for module in model.modules())


def test_a_head_whose_weight_the_model_reads_stays():
    class ReadsItsHead(transformers.LlamaForCausalLM):
        def first_row(self):
            return self.lm_head.weight[0]

    model = ReadsItsHead(tiny("llama").config)
    with pytest.warns(UnsupportedWarning, match="lm_head .ReadsItsHead reads its weight"):
        gp.hf.convert(model, quantize_head="fp8_channel")
    assert model.first_row().dtype == torch.float32
    assert model.lm_head.weight is model.get_parameter(EMBEDDING)


SERVE = """
import sys, torch, glowplug as gp
from tests.support import triton_compiles

model = gp.hf.load(sys.argv[1], quantize="fp8_block", quantize_head="fp8_channel", device="cpu")
with gp.offline("sm90"), triton_compiles() as events:
    report = gp.warm_up(model.to("meta"), max_tokens=4)
    with gp.freeze():
        cache = gp.hf.PagedCache()
        for count in 4, 1:
            model(torch.empty(1, count, dtype=torch.long, device="meta"), None, None, cache)
print(report.compiled, report.cached, sum(not hit for _, hit in events))
"""


@pytest.mark.full
def test_warmup_from_the_config_builds_exactly_what_the_head_needs(tmp_path, glowplug):
    tiny("llama").save_pretrained(tmp_path)
    flags = "--target", "sm90", "--quantize", "fp8_block", "--max-tokens", 4, "--json"
    status, out, _ = glowplug("warmup", tmp_path, *flags, "--quantize-head", "fp8_channel")
    assert status == 0
    binaries = json.loads(out)["binaries"]
    assert python("-c", SERVE, tmp_path).stdout.split() == ["0", str(binaries), "0"]
