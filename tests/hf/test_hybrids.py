"""Gated DeltaNet hybrids against stock transformers."""

import copy
import pickle
import sys
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

import glowplug as gp
from glowplug.layers.base import Layer
from tests.hf.hybrid_support import hybrid
from tests.hf.support import error, padded, transformers
from tests.support import SHARED, needs_shared

pytestmark = pytest.mark.filterwarnings("error::glowplug.errors.UnsupportedWarning")

EXACT = {"dtype": torch.float32, "device": "cpu"}
GREEDY = {"max_new_tokens": 6, "do_sample": False}
SLOW, FULL = pytest.mark.slow, pytest.mark.full


def converted(stock, **options):
    return gp.hf.convert(copy.deepcopy(stock), **options)


def kinds_of_layers(model):
    return Counter(type(each).__name__ for each in model.modules() if isinstance(each, Layer))


def assert_alike(model, stock):
    batch = padded(70, 1, 8)
    kept = batch["attention_mask"].bool()
    assert error(model(**batch).logits[kept], stock(**batch).logits[kept]) < 1e-4
    assert torch.equal(model.generate(**batch, **GREEDY), stock.generate(**batch, **GREEDY))


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_next",
        pytest.param("qwen3_5_text", marks=FULL),
        pytest.param("qwen3_5_moe_text", marks=SLOW),
    ],
)
def test_a_hybrid_matches_stock(family, tmp_path):
    stock = hybrid(family)
    stock.save_pretrained(tmp_path)
    for model in gp.hf.load(tmp_path, page_size=4, **EXACT), converted(stock):
        kinds = kinds_of_layers(model)
        assert (kinds["GatedDeltaNet"], kinds["PagedAttention"]) == (2, 1)
        assert_alike(model, stock)


@needs_shared
@SLOW
def test_a_real_export_gives_its_logits_and_generates_as_stock_does():
    folder = SHARED / "more" / "checkpoints" / "ct_nvfp4_qwen35moe"
    model = gp.hf.load(folder, activations="a16", **EXACT)
    kinds = kinds_of_layers(model)
    assert (kinds["GatedDeltaNet"], kinds["PagedAttention"], kinds["MoE"]) == (2, 1, 3)
    expected = load_file(folder / "expected.safetensors")
    ids = expected["input_ids"]
    assert error(model(ids).logits, expected["logits"]) < 1e-3

    # With the same weights, and transformers' own attention of both kinds.
    with pytest.warns(gp.errors.UnsupportedWarning, match="attn_implementation"):
        stock = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            quantization_config=gp.hf.GlowplugConfig(activations="a16"),
            attn_implementation="eager",
            dtype=torch.float32,
        )
    assert set(kinds_of_layers(stock)) == {"Linear", "MoE"}
    assert torch.equal(model.generate(ids, **GREEDY), stock.generate(ids, **GREEDY))


def test_a_prompt_in_parts_with_padding_within_them():
    stock = hybrid()
    model, cache = converted(stock), gp.hf.PagedCache()
    ids = torch.randint(2, 96, (2, 80))
    mask = torch.ones_like(ids)
    # The second row has no token in the first part, and two gaps in later ones.
    mask[1, :5] = mask[1, 20:23] = mask[1, 76:78] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    parts = [
        model(ids[:, start:end], mask[:, :end], positions[:, start:end], cache).logits
        for start, end in ((0, 3), (3, 75), (75, 76), (76, 78), (78, 80))
    ]
    for row, logits in enumerate(torch.cat(parts, 1)):
        kept = mask[row].bool()
        assert error(logits[kept], stock(ids[row, kept][None]).logits[0]) < 1e-4


def test_none_of_transformers_kernels_is_called(monkeypatch):
    """With flash-linear-attention or causal-conv1d installed, they would compile at first use."""
    model = converted(hybrid())
    module = sys.modules[type(model).__module__]
    names = [name for name in vars(module) if "delta_rule" in name or "causal_conv1d" in name]
    assert len(names) >= 4
    for name in names:
        monkeypatch.setattr(module, name, None)
    monkeypatch.setattr(type(model.model.layers[0].linear_attn.norm), "forward", None)
    model.generate(**padded(12, 3), **GREEDY)


@SLOW
def test_reloading_saving_and_copying(tmp_path):
    model, other = converted(hybrid()), hybrid()
    addresses = {name: tensor.data_ptr() for name, tensor in model.named_parameters()}
    assert "model.layers.0.linear_attn.A_log" in addresses
    gp.WeightManager(model).reload(other.state_dict())
    assert addresses == {name: tensor.data_ptr() for name, tensor in model.named_parameters()}
    assert_alike(model, other)

    model.save_pretrained(tmp_path)
    ids = torch.randint(2, 96, (1, 9))
    expected = other(ids).logits
    for twin in (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert error(twin(ids).logits.detach(), expected) < 1e-4


@pytest.mark.parametrize(
    "checkpointing", [pytest.param(False, marks=FULL), pytest.param(True, marks=SLOW)]
)
def test_gradients_match_stock(checkpointing):
    stock, batch = hybrid(), padded(70, 5)
    kept = batch["attention_mask"].bool()
    gradients = []
    for model in converted(stock), stock:
        names = (
            "embed_tokens.weight",
            "layers.0.linear_attn.A_log",
            "layers.0.linear_attn.conv1d.weight",
        )
        trained = [model.model.get_parameter(name).requires_grad_() for name in names]
        model.train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        loss = model(**batch, use_cache=False).logits[kept].square().mean()
        gradients.append(torch.autograd.grad(loss, trained))
    for ours, expected in zip(*gradients, strict=True):
        assert error(ours, expected) < 1e-3


def test_decoding_goes_on_from_a_step_with_gradients():
    stock, ids = hybrid(), torch.randint(2, 96, (1, 10))
    model, cache = converted(stock), gp.hf.PagedCache()
    model.model.embed_tokens.weight.requires_grad_()
    model(ids[:, :9], None, None, cache)
    logits = model(ids[:, 9:], None, None, cache).logits
    assert error(logits.detach(), stock(ids).logits[:, 9:]) < 1e-4
    with pytest.raises(RuntimeError, match="no backward pass"):
        logits.sum().backward()


@SLOW
def test_packed_sequences_have_a_state_each():
    stock, ids = hybrid(), torch.randint(2, 96, (1, 12))
    positions = torch.tensor([[*range(7), *range(5)]])
    logits = converted(stock)(ids, position_ids=positions, use_cache=False).logits
    expected = torch.cat([stock(part).logits for part in ids.split([7, 5], 1)], 1)
    assert error(logits, expected) < 1e-4


@SLOW
def test_another_activation_leaves_all_attention_to_transformers():
    stock = hybrid(hidden_act="gelu")
    with pytest.warns(gp.errors.UnsupportedWarning):
        model = converted(stock)
    assert set(kinds_of_layers(model)) == {"Linear"}
    assert_alike(model, stock)


@SLOW
def test_within_the_multimodal_wrapper(tmp_path):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "patch_size": 2, "num_position_embeddings": 16}
    text = hybrid("qwen3_5_moe_text").config.to_dict()
    text["rope_parameters"] |= {"mrope_section": [2, 1, 1]}
    tokens = {"image_token_id": 93, "video_token_id": 94, "vision_start_token_id": 95}
    config = transformers.AutoConfig.for_model(
        "qwen3_5_moe", text_config=text, vision_config=vision, **tokens
    )
    stock = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, parameter in stock.requires_grad_(False).named_parameters():
        parameter.add_(torch.randn_like(parameter) * 0.15 - 5 * name.endswith("A_log"))
    model = converted(stock)
    assert kinds_of_layers(model)["GatedDeltaNet"] == 2
    ids = torch.tensor([[5, 95, 93, 93, 93, 93, 7, 8, 9]])
    inputs = {
        "input_ids": ids,
        "mm_token_type_ids": (ids == 93).int(),
        "pixel_values": torch.randn(16, 3 * 2 * 2 * 2),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }
    options = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    ours, expected = (torch.stack(m.generate(**inputs, **options).logits) for m in (model, stock))
    assert error(ours, expected) < 1e-4
