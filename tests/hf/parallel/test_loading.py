"""`load(group=)` on real ranks gives what one rank gives, or raises on all."""

import copy
import json
import pickle
import shutil
import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import glowplug as gp
from glowplug._util.graph_capture import garbage_collection_paused
from glowplug.errors import UnsupportedWarning
from glowplug.models import read_model
from glowplug.parallel.exchange import exchange_of
from tests.hf.exports import exported, small_model, stock_load, write
from tests.hf.parallel.support import IDS, bytes_of, check_outputs, load, outputs_of, saved
from tests.hf.support import CHECKPOINTS, error, tiny
from tests.parallel.support import fake_group, on_ranks, outcome_of
from tests.support import needs_shared


def run_each(group, cases):
    results = []
    for folder, options in cases:
        model = load(folder, group, **options)
        results.append((outputs_of(model), bytes_of(model.get_decoder())))
    return results


def check_against_one_rank(size, cases):
    """Return each case's largest share of the decoder's bytes."""
    by_case = zip(*on_ranks(size, run_each, cases), strict=True)
    shares = []
    for case, of_ranks, (expected, whole_bytes) in zip(
        cases, by_case, run_each(None, cases), strict=True
    ):
        check_outputs([outputs for outputs, _ in of_ranks], expected, case)
        shares.append(max(own_bytes for _, own_bytes in of_ranks) / whole_bytes)
    return shares


def test_a_dense_and_an_moe_model_match_stock_transformers_on_two_ranks(tmp_path):
    # Two ranks do not divide this vocabulary.
    cases = [(saved(tmp_path / name, name, vocab_size=97), {}) for name in ("llama", "qwen3_moe")]
    for (folder, _), *of_ranks in zip(cases, *on_ranks(2, run_each, cases), strict=True):
        expected = outputs_of(stock_load(folder))
        check_outputs([outputs for outputs, _ in of_ranks], expected, folder.name)


@needs_shared
@pytest.mark.slow
def test_the_producers_checkpoints_match_one_rank_with_under_60_percent_of_its_bytes():
    assert len(CHECKPOINTS) == 6
    shares = check_against_one_rank(2, [(folder, {}) for folder in CHECKPOINTS])
    assert max(shares) < 0.6, shares


@pytest.mark.slow
def test_four_ranks_match_one_with_copies_of_kv_heads(tmp_path):
    moe = saved(tmp_path / "moe", "gpt_oss", vocab_size=97)
    cases = [
        (saved(tmp_path / "dense", "llama", vocab_size=90, mlp_bias=True), {}),
        (saved(tmp_path / "joined", "phi3"), {}),
        (saved(tmp_path / "norm over all heads", "olmo2"), {}),
        (moe, {}),
        (moe, {"expert_parallel": True}),
    ]
    check_against_one_rank(4, cases)


def with_stored_head(tied, folder):
    tensors = load_file(tied / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1] += 1
    return write(folder, tensors, json.loads((tied / "config.json").read_text()))


def with_own_plan(folder):
    """StableLM has no plan, and here has a norm of its own for each head."""
    tensors, config = exported(small_model("stablelm", qk_layernorm=True), folder)
    styles = {"q": "colwise", "k": "colwise", "v": "colwise", "o": "rowwise"}
    plan = {f"layers.*.self_attn.{name}_proj": style for name, style in styles.items()}
    return write(folder, tensors, config | {"base_model_tp_plan": plan})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::glowplug.errors.UnsupportedWarning")
def test_what_stays_transformers_own_is_split_too(tmp_path):
    llama = saved(tmp_path / "llama", "llama", vocab_size=97, mlp_bias=True)
    cases = [
        (llama, {"ignore": ["*.self_attn", "*.down_proj"]}),
        (llama, {"quantize_head": "fp8_channel", "activations": "a16"}),
        (saved(tmp_path / "moe", "gpt_oss"), {"ignore": ["*.experts", "*.self_attn"]}),
        (with_stored_head(llama, tmp_path / "head that differs in one rank's rows"), {}),
        (saved(tmp_path / "norm for each head", "cohere", use_qk_norm=True), {}),
        (saved(tmp_path / "scaled and capped", "gemma2", final_logit_softcapping=0.5), {}),
        (saved(tmp_path / "only a tp_plan", "starcoder2"), {}),
        (with_own_plan(tmp_path / "a user's tp_plan"), {}),
    ]
    check_against_one_rank(2, cases)


def fail_on_one_rank(group, good, other_config, other_weights, corrupt):
    is_odd = group.rank() == 1

    def check(error_type, message, folder=good, **options):
        with pytest.raises(error_type, match=message) as raised:
            load(folder, group, **options) if is_odd else load(good, group)
        return str(raised.value)

    check(ValueError, "same page_size: rank 0 has 64, and rank 1 has 32", page_size=32)
    check(ValueError, "same dtype", dtype="bf16")
    check(ValueError, "same expert_parallel", expert_parallel=True)
    check(ValueError, "same rms_norm_eps in config.json", other_config)
    check(ValueError, "same checkpoint", other_weights)
    messages = [
        check(ValueError, "nvfp5", quantize="nvfp5"),
        check(TypeError, "expert_parallel", expert_parallel="yes"),
        check(ValueError, "no model folder", good / "absent"),
        check(ValueError, "model.safetensors", corrupt),
    ]
    assert is_odd or all(message.startswith("rank 1: ") for message in messages)

    def run_out(*args):
        raise torch.OutOfMemoryError("no memory")

    for step in "_swap_layers", "install":
        with pytest.MonkeyPatch.context() as patch:
            if is_odd:
                patch.setattr(f"glowplug.hf.filling.{step}", run_out)
            check(RuntimeError, "no memory" if is_odd else "rank 1: .*no memory")
    logits = load(good, group)(IDS).logits

    with pytest.MonkeyPatch.context() as patch:
        if is_odd:
            patch.setattr("glowplug.hf.loading._from_pretrained", run_out)
        check(RuntimeError, "no memory" if is_odd else "rank 1.*no memory")
    return logits


@pytest.mark.slow
def test_a_rank_that_differs_or_fails_raises_on_all(tmp_path):
    good = saved(tmp_path / "good", "llama")
    other_config = saved(tmp_path / "config", "llama", rms_norm_eps=0.1)
    corrupt = shutil.copytree(good, tmp_path / "corrupt")
    (corrupt / "model.safetensors").write_bytes(b"damaged")
    folders = good, other_config, saved(tmp_path / "weights", "llama"), corrupt
    for logits in on_ranks(2, fail_on_one_rank, *folders):
        assert error(logits, stock_load(good)(IDS).logits) < 1e-5


def use_as_a_module(group, folder, tmp_path):
    model = load(folder, group)
    outputs_of(model)
    with garbage_collection_paused():
        dropped = weakref.ref(model.model)
        del model
        assert dropped() is None

    model = load(folder, group, quantize="fp8_channel", activations="a16")
    logits = model(IDS).logits
    assert model.get_input_embeddings().num_embeddings == model.config.vocab_size == 97
    # 97 is the row that pads the last rank's share.
    for token in -1, 97, 1000:
        with pytest.raises(IndexError):
            model(torch.tensor([[5, token]]))

    assert torch.equal(copy.deepcopy(model)(IDS).logits, logits)
    state = copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter.zero_()
    model.load_state_dict(state)
    assert torch.equal(model(IDS).logits, logits)
    for keep_weights in True, False:
        gp.sleep(model, keep_weights=keep_weights)
        gp.wake(model)
        if not keep_weights:
            gp.WeightManager(model).reload(folder)
        assert torch.equal(model(IDS).logits, logits)

    for refused in (
        lambda: model.save_pretrained(tmp_path / "out"),
        lambda: model.resize_token_embeddings(128),
        lambda: model.model.resize_token_embeddings(128),
        lambda: model.generate_batch([[1, 2]]),
        lambda: gp.convert(model, "fp8_tensor"),
    ):
        with pytest.raises(ValueError, match="split over ranks cannot"):
            refused()
    with pytest.raises((TypeError, pickle.PicklingError), match="split over ranks"):
        pickle.dumps(model)
    assert not (tmp_path / "out").exists()
    assert 0 < error(model.to(torch.float16)(IDS).logits, logits) < 0.02


@pytest.mark.slow
def test_a_split_model_works_as_a_module_or_refuses(tmp_path):
    folder = saved(tmp_path / "model", "mixtral", vocab_size=97, intermediate_size=33)
    on_ranks(2, use_as_a_module, folder, tmp_path)


def config_only(folder, model):
    model.config.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("size", "changes", "options", "message"),
    [
        (3, {}, {}, r"layers.0.self_attn cannot be split over 3 .*num_heads=4.*work: 1, 2, 4$"),
        (4, {"intermediate_size": 98}, {}, r"layers.0.mlp.down_proj .*k=98.*work: 1, 2$"),
        (4, {}, {"quantize": "nvfp4"}, r"down_proj .*cuts nvfp4's blocks of 16.*work: 1, 2$"),
    ],
)
def test_a_shape_that_cannot_be_split_is_refused_before_the_weights_are_looked_for(
    size, changes, options, message, tmp_path
):
    folder = config_only(tmp_path, tiny("llama", **changes))
    with fake_group(size) as group, pytest.raises(ValueError, match=message):
        load(folder, group, **options)


def test_a_refusal_names_the_split_of_experts_that_works(tmp_path):
    folder = config_only(tmp_path, tiny("mixtral", intermediate_size=33))
    message = "intermediate_size=33. It works with expert_parallel=True. Numbers .* work: 1$"
    with fake_group(2) as group, pytest.raises(ValueError, match=message):
        load(folder, group, expert_parallel=False)


def test_warmup_leaves_ignored_experts_whole_as_loading_does(tmp_path):
    folder = config_only(tmp_path, tiny("mixtral", intermediate_size=33, num_local_experts=3))
    (experts,) = read_model(folder, tp=2, ignore="*.experts").ignored
    with fake_group(2) as group, pytest.warns(UnsupportedWarning, match="every rank holds all"):
        model = load(folder, group, device="meta", ignore="*.experts")
    spec, loaded = experts.spec, model.model.layers[0].mlp.experts.down_proj
    assert (spec.num_experts, spec.hidden_size, spec.intermediate_size) == loaded.shape


@pytest.mark.filterwarnings("ignore::glowplug.errors.UnsupportedWarning")
@pytest.mark.parametrize(("is_tied", "rows"), [(True, 128), (False, 64)])
def test_warmup_builds_the_head_that_a_rank_of_gemma_4_has(is_tied, rows, tmp_path):
    """Its code reads the embedding's weight, which therefore stays whole."""
    folder = config_only(tmp_path, small_model("gemma4_text", tie_word_embeddings=is_tied))
    with fake_group(2) as group:
        head = load(folder, group, device="meta", quantize_head="fp8_channel").lm_head
    layers = read_model(folder, tp=2, dtype=torch.float32, quantize_head="fp8_channel").layers
    assert head.spec in [each.spec for each in layers]
    assert head.spec.n == rows


def test_a_model_without_a_plan_is_refused(tmp_path):
    folder = config_only(tmp_path, small_model("gpt2"))
    with fake_group(2) as group, pytest.raises(ValueError, match="GPT2LMHeadModel cannot be split"):
        load(folder, group)


def test_an_unknown_format_is_refused_as_on_one_rank(tmp_path):
    folder = saved(tmp_path, "qwen3_moe", quantization_config={"quant_method": "gptq", "bits": 3})
    alone = outcome_of(load, folder, None)
    assert alone.startswith("ValueError")
    assert "3-bit GPTQ" in alone
    with fake_group(2) as group:
        assert outcome_of(load, folder, group) == alone


def test_a_group_of_one_is_an_ordinary_load(tmp_path):
    with fake_group(1) as group:
        model = load(saved(tmp_path, "llama"), group)
    assert exchange_of(model) is None
    assert error(model(IDS).logits, stock_load(tmp_path)(IDS).logits) < 1e-5


def test_the_report_says_what_stays_whole(tmp_path):
    folder = config_only(tmp_path, tiny("mixtral"))
    with fake_group(2) as group, pytest.warns(UnsupportedWarning, match="every rank holds all"):
        model = load(folder, group, device="meta", ignore="model.layers.1.mlp.experts")
    (path,) = model.glowplug_report.whole
    assert path == "model.layers.1.mlp.experts"
    assert "ignore pattern" in model.glowplug_report.whole[path]


@pytest.mark.filterwarnings("error::glowplug.errors.UnsupportedWarning")
def test_compiling_blocks_without_fusion_warns(tmp_path):
    with fake_group(2) as group:
        model = load(config_only(tmp_path, tiny("llama")), group, device="meta")
        gp.blocks.regionally_compile(model, backend=gp.blocks.Fusion(model))
        with pytest.warns(UnsupportedWarning, match="may order its collectives differently"):
            gp.blocks.regionally_compile(model)


def test_adapters_are_refused(tmp_path):
    peft = pytest.importorskip("peft")
    with fake_group(2) as group:
        model = load(config_only(tmp_path, tiny("llama")), group, device="meta")
        with pytest.raises(ValueError, match="split over ranks cannot take adapters"):
            peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    assert not any("lora" in name for name, _ in model.named_modules())


@pytest.mark.parametrize(
    ("bound", "local_rank", "num_gpus", "given", "expected"),
    [
        (2, "1", 4, None, 2),
        (None, "1", 4, None, 1),
        (None, "1", 1, None, 0),
        (None, None, 4, None, 3),
        (2, "1", 4, 0, 0),
    ],
)
def test_each_rank_takes_its_own_gpu(bound, local_rank, num_gpus, given, expected, monkeypatch):
    from glowplug.hf.parallel import joining

    current = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: num_gpus)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: num_gpus - 1)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(joining, "resolve_device", lambda index: torch.device("cuda", index))
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if local_rank is not None:
        monkeypatch.setenv("LOCAL_RANK", local_rank)
    device = joining.take_device(SimpleNamespace(bound_device_id=bound), given)
    assert current == [device] == [torch.device("cuda", expected)]
