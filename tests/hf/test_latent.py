"""Models with latent attention against stock transformers."""

import copy
import json
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

import glowplug as gp
from glowplug.errors import UnsupportedWarning
from glowplug.models import read_model
from glowplug.models.latent import why_not_absorbed
from tests.hf.latent_support import CHECKPOINT, tiny_latent
from tests.hf.support import cache_of, error, padded
from tests.support import needs_shared

EXACT = {"dtype": torch.float32, "device": "cpu"}
pytestmark = pytest.mark.filterwarnings("error::glowplug.errors.UnsupportedWarning")


def latent_layers(model):
    return [module for module in model.modules() if isinstance(module, gp.LatentAttention)]


def converted(stock, **options):
    return gp.hf.convert(copy.deepcopy(stock), page_size=16, **options)


def assert_alike(model, stock):
    assert len(latent_layers(model)) == stock.config.num_hidden_layers
    batch = padded(19, 1, 8)
    kept = batch["attention_mask"].bool()
    assert error(model(**batch).logits[kept], stock(**batch).logits[kept]) < 1e-4
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(**batch, **options), stock.generate(**batch, **options))


@needs_shared
def test_the_block_fp8_checkpoint_gives_its_logits_in_prefill_and_in_decode():
    model = gp.hf.load(CHECKPOINT, activations="a16", **EXACT)
    assert len(latent_layers(model)) == 2
    assert not model.glowplug_report.unsupported
    expected = load_file(CHECKPOINT / "expected.safetensors")
    ids = expected["input_ids"]
    assert error(model(ids).logits, expected["logits"]) < 1e-4

    cache = cache_of(model(ids[:, :15]))
    for start, stop in (15, 22), (22, 23), (23, 24):
        logits = model(ids[:, start:stop], past_key_values=cache).logits
        assert error(logits, expected["logits"][:, start:stop]) < 1e-4


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {}),
        ("deepseek_v2", {"q_lora_rank": None, "topk_method": "group_limited_greedy"}),
        pytest.param("deepseek_v3", {"rope_interleave": False}, marks=pytest.mark.slow),
        *(
            pytest.param(family, {}, marks=pytest.mark.slow)
            for family in ("glm4_moe_lite", "axk1", "mistral4", "minicpm3", "youtu", "sarvam_mla")
        ),
    ],
)
def test_a_family_matches_stock_and_has_the_specs_of_its_config(family, changes, tmp_path):
    stock = tiny_latent(family, **changes)
    stock.save_pretrained(tmp_path)
    model = gp.hf.load(tmp_path, **EXACT)
    assert_alike(model, stock)
    configured = {each.spec: each.count for each in read_model(tmp_path, dtype="float32").layers}
    for spec, count in Counter(layer.spec for layer in latent_layers(model)).items():
        assert configured[spec] == count


def test_kimi_k2_loads_as_the_architecture_that_it_declares(tmp_path):
    stock = tiny_latent()
    stock.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "kimi_k2"}))
    assert_alike(gp.hf.load(tmp_path, **EXACT), stock)


def test_long_prompts_are_expanded_and_decode_goes_on_from_their_latents():
    stock = tiny_latent()
    model, calls = converted(stock), []
    latent_layers(model)[0].register_forward_hook(lambda *_: calls.append(1))
    batch = padded(300, 260)
    kept = batch["attention_mask"].bool()
    assert error(model(**batch).logits[kept], stock(**batch).logits[kept]) < 1e-4
    assert not calls
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(**batch, **options), stock.generate(**batch, **options))


def test_beams_and_speculation_match_stock():
    stock = tiny_latent()
    model, ids = converted(stock), torch.randint(2, 96, (1, 7)).repeat(1, 2)
    for options in {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}:
        options |= {"max_new_tokens": 5, "do_sample": False}
        assert torch.equal(model.generate(ids, **options), stock.generate(ids, **options))


def test_a_reload_and_a_state_dict_reach_the_absorbed_weight_in_place():
    first, second = tiny_latent(), tiny_latent()
    model = converted(first)
    state = copy.deepcopy(model.state_dict())
    weight = model.model.layers[0].self_attn.kv_b_proj.weight
    address = weight.data_ptr()
    assert_alike(model, first)
    gp.WeightManager(model).reload(second.state_dict())
    assert_alike(model, second)
    model.load_state_dict(state)
    assert_alike(copy.deepcopy(model), first)
    assert model.model.layers[0].self_attn.kv_b_proj.weight.data_ptr() == address


@needs_shared
def test_a_quantized_kv_b_proj_is_reloaded_and_saved(tmp_path):
    options = {"activations": "a16", **EXACT}
    model = gp.hf.load(CHECKPOINT, **options)
    expected = load_file(CHECKPOINT / "expected.safetensors")
    model.model.layers[1].self_attn.kv_b_proj.weight.zero_()
    assert error(model(expected["input_ids"]).logits, expected["logits"]) > 1e-2
    gp.WeightManager(model).reload(CHECKPOINT)
    model.save_pretrained(tmp_path)
    for each in model, gp.hf.load(tmp_path, **options):
        assert error(each(expected["input_ids"]).logits, expected["logits"]) < 1e-4


def test_an_awq_kv_b_proj_is_decoded_on_loading(tmp_path):
    stock = tiny_latent("youtu")
    stock.config.quantization_config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 32,
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": ["mlp", "q_a_proj", "q_b_proj", "kv_a_proj", "o_proj"],
    }
    stock.config.save_pretrained(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in stock.state_dict().items()}

    def pack(codes):
        shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])
        return (codes.unflatten(1, (-1, 8)) << shifts).sum(-1).int()

    for index, block in enumerate(stock.model.layers):
        codes, zeros = torch.randint(16, (64, 224)), torch.randint(16, (2, 224))
        scales = (0.03 * torch.rand(2, 224)).half()
        dense = (codes.view(2, 32, 224) - zeros[:, None]) * scales[:, None].float()
        block.self_attn.kv_b_proj.weight.copy_(dense.flatten(0, 1).T)
        path = f"model.layers.{index}.self_attn.kv_b_proj"
        del tensors[f"{path}.weight"]
        stored = {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales}
        tensors |= {f"{path}.{name}": tensor for name, tensor in stored.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_alike(gp.hf.load(tmp_path, **EXACT), stock)


def test_an_fp8_cache_and_its_scale_are_saved(tmp_path):
    stock, ids = tiny_latent(), torch.randint(2, 96, (2, 9))
    model = converted(stock, kv_dtype="fp8")
    gp.WeightManager(model).reload(
        stock.state_dict() | {"model.layers.1.self_attn.k_scale": torch.tensor(0.03)}
    )
    logits = model(ids).logits
    assert 1e-4 < error(logits, stock(ids).logits) < 0.15
    model.save_pretrained(tmp_path)
    loaded = gp.hf.load(tmp_path, page_size=16, **EXACT)
    assert latent_layers(loaded)[1].k_scale == torch.tensor(0.03)
    assert torch.equal(loaded(ids).logits, logits)


def test_an_adapter_on_kv_b_proj_is_absorbed_and_trained():
    peft = pytest.importorskip("peft")
    stock = tiny_latent("youtu")
    model = converted(stock)
    for each in model, stock:
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules=["kv_b_proj"], init_lora_weights=False)
        peft.inject_adapter_in_model(config, each)
    calls = []
    latent_layers(model)[0].register_forward_hook(lambda *_: calls.append(1))
    with torch.no_grad():
        assert_alike(model.eval(), stock.eval())
    assert calls

    batch = padded(9, 5)
    for each in model, stock:
        each(**batch).logits[batch["attention_mask"].bool()].square().mean().backward()
    expected = {name: each.grad for name, each in stock.named_parameters() if each.requires_grad}
    assert len(expected) == 4
    for name, gradient in expected.items():
        assert error(model.get_parameter(name).grad, gradient) < 1e-4


@pytest.mark.parametrize("kv_dtype", [None, "fp8"])
def test_a_hook_on_kv_b_proj_acts_on_the_real_latents(kv_dtype):
    stock = tiny_latent("youtu")
    model = converted(stock, kv_dtype=kv_dtype)
    for each in model, stock:
        projection = each.model.layers[0].self_attn.kv_b_proj
        projection.register_forward_hook(lambda module, args, out: out.tanh() + 0.5)
    if kv_dtype is None:
        assert_alike(model, stock)
        return
    latent_layers(model)[0].k_scale.fill_(0.03)
    ids = torch.randint(2, 96, (2, 9))
    assert 1e-4 < error(model(ids).logits, stock(ids).logits) < 0.15


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize(
    ("settings", "call"),
    [({"lora_bias": True}, {}), ({}, {"adapter_names": ["default", "__base__"]})],
)
def test_adapters_on_kv_b_proj_that_are_not_one_matrix(settings, call):
    peft = pytest.importorskip("peft")
    stock = tiny_latent("youtu")
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, **call}
    batches, logits = (padded(9, 4), padded(280, 260)), []
    for each in converted(stock), stock:
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False, **settings)
        adapted = peft.get_peft_model(each, config).eval()
        outputs = [adapted.generate(**batch, do_sample=False, **options) for batch in batches]
        logits.append(torch.stack([step for output in outputs for step in output.logits]))
    assert error(*logits) < 1e-4


def test_attention_that_computes_something_else_is_not_absorbed():
    module = tiny_latent().model.layers[0].self_attn
    assert why_not_absorbed(module) is None

    class ScaledValues(type(module)):
        def expand_kv(self, latent, k_rope):
            keys, values = super().expand_kv(latent, k_rope)
            return keys, 2 * values

    changed = copy.deepcopy(module)
    changed.__class__ = ScaledValues
    assert "in a way that is not known" in why_not_absorbed(changed)
    changed = copy.deepcopy(module)
    changed.kv_b_proj = torch.nn.Linear(64, 4 * 56)
    assert "with a bias" in why_not_absorbed(changed)
    module.k_norm = torch.nn.LayerNorm(40)
    assert "a part named k_norm" in why_not_absorbed(module)


def test_sparse_latent_attention_stays_as_it_is():
    stock = tiny_latent("deepseek_v32", index_topk=4, index_head_dim=32, index_n_heads=2)
    with pytest.warns(UnsupportedWarning, match="indexer"):
        model = converted(stock)
    ids = torch.randint(2, 96, (1, 9))
    assert not latent_layers(model)
    assert error(model(ids).logits, stock(ids).logits) < 1e-4


def test_what_the_layer_cannot_compute_is_refused():
    stock = tiny_latent()
    with pytest.raises(ValueError, match=r"\(MLA\) is not batch invariant"):
        converted(stock, batch_invariant=True)
    model = converted(stock)
    model.model.layers[1].self_attn.scaling *= 2
    with pytest.raises(ValueError, match="called with scaling="):
        model(torch.randint(2, 96, (1, 3)))
