"""A trainer's model, or its tensors under the names of its wrappers, as the source."""

import copy
import random

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import glowplug as gp
from tests.hf.exports import exported, write, write_fp8
from tests.hf.support import CHECKPOINTS, error, tiny, transformers
from tests.weights.support import addresses, contents, differing, stream

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = torch.arange(2, 11)[None]


def sampler_of(dense, **options):
    return gp.hf.convert(copy.deepcopy(dense), **{"quantize": "fp8_channel"} | options)


def send_whole(sampler, source):
    gp.WeightManager(sampler).reload(source)


def send_as_a_stream(sampler, source):
    with gp.WeightManager(sampler).updating() as update:
        update.add(source)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.base_model.model."])
def test_a_stream_gives_a_transformers_model_the_state_of_a_fresh_one(family, prefix):
    options = {"quantize": "nvfp4", "quantize_head": "fp8_channel"}
    sampler = sampler_of(tiny(family), **options)
    manager, places = gp.WeightManager(sampler), addresses(sampler)
    for seed in range(3):
        dense = tiny(family)
        stream(manager, dense.state_dict(prefix=prefix), random.Random(seed))
        assert not differing(sampler, sampler_of(dense, **options))
        assert addresses(sampler) == places


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
def test_a_stream_of_what_real_producers_wrote_gives_the_state_of_a_fresh_load(folder):
    model = gp.hf.load(folder, device="cpu")
    expected, places = contents(model), addresses(model)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.numel() > 1 and "inv_freq" not in name and "input_scale" not in name:
            tensor.view(torch.uint8).zero_()
    stream(gp.WeightManager(model), load_file(folder / "model.safetensors"), random.Random(0))
    assert not differing(model, expected)
    assert addresses(model) == places


def test_a_model_may_have_a_module_of_its_own_with_the_name_that_ddp_uses():
    model = nn.ModuleDict({"module": nn.Linear(2, 2), "other": nn.Linear(2, 2)})
    trainer = nn.ModuleDict({"module": nn.Linear(2, 2), "other": nn.Linear(2, 2)})
    send_whole(model, trainer)
    assert not differing(model, trainer)


def test_a_stream_takes_both_names_of_an_embedding_that_the_sampler_shares():
    trainer = tiny("llama")
    sampler = sampler_of(tiny("llama"), quantize_head="fp8_channel")
    sampler.model.embed_tokens.weight = trainer.model.embed_tokens.weight
    send_as_a_stream(sampler, trainer)
    assert not differing(sampler, sampler_of(trainer, quantize_head="fp8_channel"))


# Adapters

ADAPTERS = {
    "lora": ("llama", {"target_modules": "all-linear", "lora_alpha": 5}),
    "dora": ("llama", {"target_modules": ["q_proj", "down_proj"], "use_dora": True}),
    "bias": ("llama", {"target_modules": ["k_proj"], "lora_bias": True, "use_rslora": True}),
    "embedding": ("qwen3", {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
    "tokens": ("qwen3", {"target_modules": ["v_proj"], "trainable_token_indices": [3, 4]}),
    "experts": ("mixtral", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
}


def with_adapter(family, options):
    peft = pytest.importorskip("peft")
    trainer = peft.get_peft_model(tiny(family), peft.LoraConfig(r=2, **options)).eval()
    for parameter in trainer.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return trainer


@pytest.mark.parametrize("send", [send_whole, send_as_a_stream])
@pytest.mark.parametrize("kind", ADAPTERS)
@torch.no_grad()
def test_adapters_are_merged_before_quantizing_and_the_trainer_is_left_alone(kind, send):
    family, options = ADAPTERS[kind]
    trainer = with_adapter(family, options)
    before, expected = contents(trainer), trainer(IDS).logits
    exact, quantized = sampler_of(tiny(family), quantize=None), sampler_of(tiny(family))
    send(exact, trainer)
    send(quantized, trainer)
    assert error(exact(IDS).logits, expected) < 1e-4
    assert not differing(quantized, sampler_of(copy.deepcopy(trainer).merge_and_unload()))
    assert not differing(trainer, before)
    assert torch.equal(trainer(IDS).logits, expected)


@pytest.mark.parametrize("state", ["merged", "disabled"])
@torch.no_grad()
def test_the_sampler_follows_what_the_trainer_computes_now(state):
    trainer = with_adapter(*ADAPTERS["embedding"])
    if state == "merged":
        trainer.merge_adapter()
    else:
        trainer.disable_adapter_layers()
    sampler = sampler_of(tiny("qwen3"), quantize=None)
    send_whole(sampler, trainer)
    assert error(sampler(IDS).logits, trainer(IDS).logits) < 1e-4


@torch.no_grad()
def test_a_sampler_with_the_same_adapter_gets_it_unmerged():
    peft = pytest.importorskip("peft")
    trainer = with_adapter(*ADAPTERS["lora"])
    dense = sampler_of(tiny("llama"), quantize=None)
    sampler = peft.get_peft_model(dense, trainer.peft_config["default"])
    send_as_a_stream(sampler, trainer)
    assert error(sampler(IDS).logits, trainer(IDS).logits) < 1e-4
    trainer.merge_adapter()
    with pytest.raises(ValueError, match="would count twice"):
        send_whole(sampler, trainer)


def test_what_cannot_be_merged_is_refused_and_changes_nothing():
    peft = pytest.importorskip("peft")
    sampler = sampler_of(tiny("llama"))
    before = contents(sampler)
    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    adaption = peft.AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_len=2, adapter_layers=1)
    packed = peft.get_peft_model(sampler_of(tiny("llama")), peft.LoraConfig())
    diverged = with_adapter(*ADAPTERS["lora"])
    diverged.model.model.layers[1].mlp.up_proj.lora_A.default.weight.data[0, 0] = torch.nan
    for source, message in (
        (peft.get_peft_model(tiny("llama"), prompts), "learned prompts"),
        (peft.get_peft_model(tiny("llama"), adaption), "learned prompts"),
        (packed, "q_proj is packed"),
        (diverged, "layers.1.mlp.up_proj holds NaN"),
        (diverged.state_dict(), "give the PEFT model itself"),
    ):
        with pytest.raises(ValueError, match=message):
            send_whole(sampler, source)
    assert not differing(sampler, before)


@pytest.mark.parametrize("send", [send_whole, send_as_a_stream])
@pytest.mark.parametrize("name", ["model.embed_tokens", "lm_head"])
def test_an_adapter_is_never_written_to_a_weight_that_the_trainer_shares(name, send):
    trainer, sampler = with_adapter(*ADAPTERS["embedding"]), sampler_of(tiny("qwen3"))
    wrapper = trainer.model.get_submodule(name)
    frozen = wrapper.original_module if name == "lm_head" else wrapper.base_layer
    sampler.get_submodule(name).weight = frozen.weight
    before = contents(trainer)
    with pytest.raises((ValueError, gp.ReloadError), match=f"shares {name}.weight with"):
        send(sampler, trainer)
    assert not differing(trainer, before)


def test_autocast_does_not_change_a_merge():
    trainer, sampler = with_adapter(*ADAPTERS["lora"]), sampler_of(tiny("llama"))
    with torch.autocast("cpu"):
        send_as_a_stream(sampler, trainer)
    assert not differing(sampler, sampler_of(trainer.merge_and_unload()))


# Heads and configs


@pytest.mark.parametrize("is_really_tied", [True, False])
def test_a_head_that_was_stored_quantized_follows_its_embedding(is_really_tied, tmp_path):
    tensors, config = exported(tiny("llama"), tmp_path / "dense")
    table = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = table if is_really_tied else torch.randn_like(table)
    folder, _ = write_fp8(tmp_path, tensors, config, "lm_head")
    model = gp.hf.load(folder, device="cpu", dtype=torch.float32)
    manager, loaded = gp.WeightManager(model), contents(model)
    old_head, new_table = model.lm_head.unpack()["weight"].dequantize(), torch.randn_like(table)

    manager.reload({"model.embed_tokens.weight": new_table}, partial=True)
    head = model.lm_head.unpack()["weight"].dequantize()
    assert error(head, new_table if is_really_tied else old_head) < 0.05
    for seed in range(4):
        stream(manager, load_file(folder / "model.safetensors"), random.Random(seed))
        assert not differing(model, loaded)


def test_a_head_that_was_stored_quantized_may_get_a_weight_of_its_own(tmp_path):
    tensors, config = exported(tiny("llama"), tmp_path / "dense")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    folder, _ = write_fp8(tmp_path, tensors, config, "lm_head")
    model = gp.hf.load(folder, device="cpu", dtype=torch.float32)

    def send_one_by_one(model, pairs):
        for pair in pairs:
            gp.WeightManager(model).reload([pair], partial=True)

    for send, order in (
        (send_whole, 1),
        (send_as_a_stream, 1),
        (send_as_a_stream, -1),
        (send_one_by_one, 1),
    ):
        trainer = tiny("llama", tie_word_embeddings=False)
        send(model, list(trainer.state_dict().items())[::order])
        assert torch.equal(model.model.embed_tokens.weight, trainer.model.embed_tokens.weight)
        assert error(model.lm_head.unpack()["weight"].dequantize(), trainer.lm_head.weight) < 0.05


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "rope_theta=500000"),
        ({"rope_parameters": None, "rope_theta": 5e5}, "rope_theta=500000"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps=0.1, and the model has 1e-06"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers=1000000000000"),
        ({"hidden_size": "wide"}, "is no config for this model"),
        ({"use_cache": False, "eos_token_id": 5, "max_position_embeddings": 9, "note": 1}, None),
        ({"rope_parameters": None, "rope_theta": 10000, "torch_dtype": "bfloat16"}, None),
    ],
)
def test_a_folder_whose_config_computes_differently_is_refused_by_name(change, message, tmp_path):
    dense, sampler = tiny("llama"), sampler_of(tiny("llama"))
    tensors, config = exported(dense, tmp_path / "saved")
    folder = write(tmp_path / "changed", tensors, config | change)
    manager, before = gp.WeightManager(sampler), contents(sampler)
    if message is not None:
        with pytest.raises(ValueError, match=message):
            manager.reload(folder)
        assert not differing(sampler, before)
    manager.reload(folder, check_config=message is None)
    assert not differing(sampler, sampler_of(dense))


def test_a_resized_model_takes_the_folder_of_a_resized_trainer(tmp_path):
    trainer, sampler = tiny("llama"), sampler_of(tiny("llama"))
    for model in trainer, sampler:
        model.resize_token_embeddings(128, mean_resizing=False)
    trainer.save_pretrained(tmp_path)
    gp.WeightManager(sampler).reload(tmp_path)
    assert not differing(sampler, sampler_of(trainer))


@pytest.mark.parametrize("is_converted", [False, True])
def test_a_field_that_was_overridden_at_load_may_keep_its_stored_value(is_converted, tmp_path):
    tensors, config = exported(tiny("llama"), tmp_path / "saved")
    options = {} if is_converted else {"quantization_config": gp.hf.GlowplugConfig()}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "saved", rms_norm_eps=0.5, **options
    )
    manager = gp.WeightManager(gp.hf.convert(model) if is_converted else model)
    manager.reload(tmp_path / "saved")
    with pytest.raises(ValueError, match=r"rms_norm_eps=0\.1, and the model has 0\.5"):
        manager.reload(write(tmp_path / "other", tensors, config | {"rms_norm_eps": 0.1}))
