"""Families that are not in the table are described by the modules that transformers builds."""

import functools
import json
import math
import sys
from contextlib import suppress
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F

import glowplug as gp
from glowplug.models import config as config_reader
from glowplug.models import read_model
from glowplug.models.describing import limits
from glowplug.models.families import FAMILIES

transformers = pytest.importorskip("transformers", reason="needs the dev extra")

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 1000,
}
DENSE = SIZES | {"model_type": "starcoder2", "sliding_window": 77}
MOE = SIZES | {
    "model_type": "ernie4_5_moe",
    "moe_num_experts": 6,
    "moe_k": 3,
    "moe_intermediate_size": 128,
    "moe_num_shared_experts": 1,
    "moe_layer_start_index": 1,
}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.fixture
def read(tmp_path):
    def read_config(config, **settings):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_model(tmp_path, **settings)

    return read_config


def code_of(model_type):
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    return sys.modules[model_class.__module__]


def specs_of(model):
    return {group.spec: group.count for group in model.layers}


def test_layers_formats_and_ranks(read):
    assert MOE["model_type"] not in FAMILIES
    quantization = FP8 | {"modules_to_not_convert": ["model.layers.0.mlp.down_proj", "lm_head"]}
    model = read(MOE | {"quantization_config": quantization}, tp=2, ignore=["*.shared_experts"])
    assert (model.unsupported, model.tied_head) == ({}, True)
    assert specs_of(model) == {
        gp.GemmSpec(128, 256, format="fp8_block"): 2,
        gp.GemmSpec(64, 256, format="fp8_block", row_scales=True): 4,
        gp.GemmSpec(256, 128, format="fp8_block"): 2,
        gp.AttentionSpec(2, 1, 64): 2,
        gp.GemmSpec(192, 256, format="fp8_block", row_scales=True): 2,
        gp.GemmSpec(256, 192): 1,
        gp.MoeSpec(3, 256, 128, 3, format="fp8_block", global_experts=6): 1,
        gp.GemmSpec(500, 256): 1,
    }
    assert sum(group.count for group in model.ignored) == 3


@pytest.mark.parametrize("exempt", [[], ["model.layers.0.mlp.shared_expert_gate"]])
def test_warmup_is_told_of_a_gate_that_may_be_quantized(read, exempt):
    config = SIZES | {"model_type": "qwen2_moe", "num_hidden_layers": 1, "num_experts": 4}
    config |= {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
    config |= {"shared_expert_intermediate_size": 128}
    model = read(config | {"quantization_config": FP8 | {"modules_to_not_convert": exempt}})
    assert list(model.unsupported) == ([] if exempt else ["shared_expert_gate"])


def test_the_window_comes_from_the_mask(read):
    assert specs_of(read(DENSE))[gp.AttentionSpec(4, 2, 64, window=77)] == 2


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gemma2", "gpt_oss", "granite"])
def test_a_known_family_is_described_as_its_entry_says(read, monkeypatch, model_type):
    def layers(model):
        found = {}
        for spec, count in specs_of(model).items():
            if spec.op == "attention":
                spec = spec.num_kv_heads, spec.softmax_scale, spec.window, spec.softcap, spec.sinks
            found[spec] = count
        return found

    experts = {"num_local_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    config = SIZES | experts | {"model_type": model_type, "query_pre_attn_scalar": 100}
    # A router of a class of its own is no layer.
    expected = {s: n for s, n in layers(read(config)).items() if s != gp.GemmSpec(6, 256)}
    monkeypatch.setattr(config_reader, "FAMILIES", {})
    assert layers(read(config)) == expected


def shifted_by_cache(self, forward, *args, **kwargs):
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    out, weights = forward(self, *args, **kwargs)
    return out * (1 if cache is None else 1 + (cache.get_seq_length() > 1000)), weights


def with_own_mask(self, forward, *args, attention_mask=None, **kwargs):
    mask = None if attention_mask is None else attention_mask.flip(-1)
    return forward(self, *args, attention_mask=mask, **kwargs)


def with_state(self, forward, *args, **kwargs):
    self.last_output, weights = forward(self, *args, **kwargs)
    return self.last_output, weights


def with_host_tensor(self, forward, *args, **kwargs):
    out, weights = forward(self, *args, **kwargs)
    return out * torch.tensor([2.0]).to(out.device), weights


def scaled_when_caching(self, forward, *args, use_cache=False, **kwargs):
    out, weights = forward(self, *args, **kwargs)
    out[:, :1] *= 2 if use_cache else 3
    return out, weights


def reading_host_in_decode(self, forward, *args, **kwargs):
    out, weights = forward(self, *args, **kwargs)
    if out.shape[1] == 1:
        kwargs["position_ids"].max().item()
    return out, weights


def comparing_positions(self, forward, *args, **kwargs):
    torch.equal(*kwargs["position_ids"][:, :1].expand(2, 1))
    return forward(self, *args, **kwargs)


def with_bias(self, forward, *args, **kwargs):
    return forward(self, *args, **kwargs, position_bias=self.q_proj.bias)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (shifted_by_cache, "use the cache for more"),
        (with_own_mask, "changes its own mask"),
        (with_state, "keeps a state"),
        (with_host_tensor, "between the host and the device"),
        (reading_host_in_decode, "between the host and the device"),
        (comparing_positions, "between the host and the device"),
        (scaled_when_caching, "takes more from the cache"),
        (with_bias, "takes position_bias"),
    ],
)
def test_attention_that_does_more_is_not_paged(read, monkeypatch, change, reason):
    attention = code_of("starcoder2").Starcoder2Attention
    forward = attention.forward
    monkeypatch.setattr(attention, "forward", lambda self, *a, **k: change(self, forward, *a, **k))
    model = read(DENSE)
    assert reason in model.unsupported["self_attn"]
    assert {spec.op for spec in specs_of(model)} == {"gemm"}


@pytest.mark.slow
def test_a_temperature_by_the_caches_length_is_not_paged(read, monkeypatch):
    decoder = code_of("starcoder2").Starcoder2Model
    forward = decoder.forward

    @functools.wraps(forward)
    def with_temperature(self, *args, **kwargs):
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        num_cached = 0 if cache is None else cache.get_seq_length()
        output = forward(self, *args, **kwargs)
        output.last_hidden_state = output.last_hidden_state * (1 + num_cached // 8192)
        return output

    monkeypatch.setattr(decoder, "forward", with_temperature)
    assert "takes more from the cache" in read(DENSE).unsupported["self_attn"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "factor",
    [
        lambda module, q, k: max(1, math.log(k.shape[2], 8192)),
        lambda module, q, k: 1 + (module.layer_idx == 0),
    ],
)
def test_a_function_that_differs_late_or_in_one_block_is_not_paged(read, monkeypatch, factor):
    code = code_of("starcoder2")
    usual = code.eager_attention_forward

    def function(module, q, k, *args, **kwargs):
        return usual(module, q * factor(module, q, k), k, *args, **kwargs)

    monkeypatch.setattr(code, "eager_attention_forward", function)
    assert "not the usual one" in read(DENSE).unsupported["self_attn"]


@pytest.mark.slow
def test_another_mask_or_function_is_not_paged(read, monkeypatch):
    code = code_of("starcoder2")
    usual = code.eager_attention_forward
    with monkeypatch.context() as patch:
        patch.setattr(
            code, "eager_attention_forward", lambda m, q, *a, **k: usual(m, q.tanh(), *a, **k)
        )
        assert "not the usual one" in read(DENSE).unsupported["self_attn"]
    assert "neither causal" in read(DENSE | {"is_causal": False}).unsupported["self_attn"]
    chunked = transformers.masking_utils.create_chunked_causal_mask
    monkeypatch.setattr(code, "create_sliding_window_causal_mask", chunked)
    model = read(DENSE | {"attention_chunk_size": 77})
    assert "neither causal nor a sliding window" in model.unsupported["self_attn"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (lambda gate, up: F.gelu(gate) * up, ("gelu", 7.0)),
        (lambda gate, up: F.gelu(gate, approximate="tanh") * up, ("gelu_tanh", 7.0)),
        (lambda gate, up: F.silu(gate.clamp(max=11)) * up.clamp(-11, 11), ("clamped_silu", 11.0)),
        (lambda gate, up: F.silu(gate).clamp(max=11) * up.clamp(-11, 11), None),
        (lambda gate, up: F.silu(gate.clamp(max=11)) * up, None),
        (lambda gate, up: F.silu(up) * gate, None),
    ],
)
def test_the_activation_is_found_from_its_values(read, monkeypatch, activation, expected):
    experts = code_of("ernie4_5_moe").Ernie4_5_MoeExperts
    build = experts.__init__
    monkeypatch.setattr(experts, "__init__", lambda s, c: build(s, c) or setattr(s, "most", 11))
    monkeypatch.setattr(experts, "_apply_gate", lambda _, both: activation(*both.chunk(2, -1)))
    model = read(MOE)
    found = [(spec.act_fn, spec.swiglu_limit) for spec in specs_of(model) if spec.op == "moe"]
    assert found == ([expected] if expected else [])
    assert ("experts" in model.unsupported) == (expected is None)


def nested(depth):
    return {"inner": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is beyond the limit of 1024"),
        ({"vision_config": {"depth": 5000}}, "depth is beyond the limit of 1024"),
        ({"num_labels": 2**22}, "num_labels is beyond the limit of 65536"),
        ({"attention_types": [[["global"], 2**22]]}, "attention_types is beyond the limit"),
        ({"hidden_size": 2**40}, "hidden_size is beyond the limit"),
        ({"vocab_size": 2**30}, "lm_head has a size beyond the limit"),
        ({"moe_num_experts": 2**20}, "limit of 65536 experts"),
        ({"anything": [0] * 2**18}, "more than the limit of 131072 values"),
        (nested(20), "nested more than 16 deep"),
    ],
)
def test_a_huge_config_is_refused(read, change, message):
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        read(MOE | change)


def test_a_large_number_that_is_no_size_is_not_refused(read):
    notes = {"max_pixels": 2**24, "num_parameters": 7 * 10**9, "saved_at": 1_700_000_000}
    assert not read(DENSE | notes).unsupported


def test_building_stops_at_the_limit_of_modules(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MODULES", 50)
    with pytest.raises(ValueError, match="more than the limit of 50 modules"):
        read(DENSE | {"num_hidden_layers": 1000})
    assert len(torch.nn.ModuleList(torch.nn.Identity() for _ in range(60))) == 60


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "mine"}, "has no such model"),
        ({"architectures": ["Starcoder2ForCausalLMEagle3"]}, "has no class"),
        ({"model_type": "detr", "backbone": "some/backbone"}, "generates no text"),
        ({"hidden_size": "wide"}, "transformers cannot build it"),
        ({"attn_implementation": "some/kernel", "_attn_implementation": "some/kernel"}, None),
    ],
)
def test_the_folders_code_is_never_run(read, tmp_path, change, reason):
    (tmp_path / "mine.py").write_text("raise SystemExit(1)")
    classes = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    model = read(DENSE | {"auto_map": classes} | change)
    if reason is None:
        assert model.layers
    else:
        assert (model.layers, reason in model.unsupported["model"]) == ((), True)


@pytest.mark.parametrize(
    "tower",
    [
        {"model_type": "dpt", "backbone": "some/backbone"},
        {"model_type": "timm_wrapper", "architecture": "hf-hub:some/tower"},
        {"model_type": "timm_wrapper", "model_args": {"checkpoint_path": "weights.pkl"}},
    ],
)
def test_a_tower_is_never_fetched(read, monkeypatch, tower):
    lookups = []
    monkeypatch.setattr("huggingface_hub.HfApi.repo_exists", lambda *args: lookups.append(args))
    model = read({"model_type": "llava", "text_config": DENSE, "vision_config": tower})
    assert not lookups
    assert "which is never fetched" in model.unsupported["model"]


def test_no_kernel_is_fetched_for_a_gpu(read, monkeypatch):
    code, fetched = code_of("rwkv"), []
    monkeypatch.setattr(
        transformers.integrations.hub_kernels, "get_kernel", lambda *a, **_: fetched.append(a)
    )
    monkeypatch.setattr(code, "rwkv_cuda_kernel", None)
    for name in "ninja", "torch_cuda", "kernels":
        monkeypatch.setattr(code, f"is_{name}_available", lambda: True)
    assert read(SIZES | {"model_type": "rwkv"}).layers
    assert not fetched


def test_no_kernel_is_fetched_by_an_import(read, monkeypatch):
    """GPT-Neo's module does this as it is imported."""
    fetched, code = [], code_of("starcoder2")
    monkeypatch.setitem(sys.modules, "kernels", module := ModuleType("kernels"))
    module.get_kernel = fetched.append
    build = code.Starcoder2MLP.__init__

    def fetch_and_build(self, config):
        with suppress(FileNotFoundError):
            module.get_kernel("some/kernel")
        build(self, config)

    monkeypatch.setattr(code.Starcoder2MLP, "__init__", fetch_and_build)
    assert read(DENSE).layers
    module.get_kernel("later")
    assert fetched == ["later"]


def test_without_transformers_only_unknown_families_are_refused(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "needs transformers" in read(DENSE).unsupported["model"]
    assert not read(DENSE | {"model_type": "mistral"}).unsupported
