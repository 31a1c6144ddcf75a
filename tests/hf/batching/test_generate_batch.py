"""Continuous batching on the CPU, against the `generate` of stock transformers."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import glowplug as gp
from glowplug.errors import UnsupportedWarning
from tests.hf.batching.support import (
    allow_async_batching,
    config,
    generation,
    one_by_one,
    pad_as_for_cuda_graphs,
    random_prompts,
    record_steps,
    tokens_of,
    worst_logprob_error,
)
from tests.hf.support import FAMILIES, tiny, transformers

full = pytest.mark.full


def converted(family="llama", **options):
    """Return a model on Glowplug, prompts, and what stock transformers answers to them."""
    stock, prompts = tiny(family), random_prompts()
    expected = one_by_one(stock, prompts)
    return gp.hf.convert(stock, **{"page_size": 4} | options), prompts, expected


@pytest.mark.parametrize(
    ("family", "is_padded"),
    [
        pytest.param(family, is_padded, marks=() if (family, is_padded) in quick else full)
        for quick in [{("gpt_oss", True), ("gemma2", False)}]
        for family in FAMILIES
        for is_padded in (False, True)
    ],
)
def test_a_batch_gives_the_tokens_of_stock_transformers(family, is_padded, monkeypatch):
    model, prompts, expected = converted(family)
    padding = pad_as_for_cuda_graphs(monkeypatch) if is_padded else {}
    steps = record_steps(model, monkeypatch)
    results = model.generate_batch(prompts, generation(), config(**padding), warmup=False)
    assert tokens_of(results) == expected

    real_tokens = [int((step.slots >= 0).sum()) for step in steps]
    # The shared prefix was computed once, even with a sliding window.
    assert sum(real_tokens) <= sum(map(len, prompts + expected)) - len(prompts) - 8
    assert (sum(real_tokens) < sum(len(step.slots) for step in steps)) == is_padded
    # Decode steps had the whole block table, and none used the model's own pages.
    assert (steps[-1].max_query_len, steps[-1].page_table.shape[1]) == (1, 12)
    assert model.get_decoder().forward.pool.capacity == 0


def test_generate_works_before_during_and_after_and_the_cache_is_freed():
    model, prompts, expected = converted(page_size=48)
    model.generation_config.max_new_tokens = 5
    assert one_by_one(model, prompts[:1]) == expected[:1]
    with model.continuous_batching_context_manager() as manager:
        manager.add_request(prompts[3])
        assert one_by_one(model, prompts[:1]) == expected[:1]
        assert manager.get_result(timeout=60).generated_tokens == expected[3]
        cache = weakref.ref(manager.batch_processor.cache)
    gc.collect()
    assert cache() is None
    assert model.generation_config.eos_token_id is None
    assert one_by_one(model, prompts[:1]) == expected[:1]


@full
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {"max_blocks_per_request": 0},
        {"max_blocks_per_request": 2},
        {"block_size": 4, "max_blocks_per_request": 9},
        {"allow_block_sharing": False},
        {"num_blocks": 7},
        {"num_blocks": 7, "cpu_offload_space": 0.001},
        {"scheduler_type": "prefill_first"},
        {"max_requests_per_batch": 2},
    ],
    ids=str,
)
def test_other_configs(changes, fuse, monkeypatch):
    if "cpu_offload_space" in changes and not torch.cuda.is_available():
        # The offloaded blocks are in pinned memory.
        empty = torch.empty
        monkeypatch.setattr(torch, "empty", lambda *a, **k: empty(*a, **k | {"pin_memory": False}))
    model, prompts, expected = converted("qwen3", fuse=fuse)
    assert tokens_of(model.generate_batch(prompts, generation(), config(**changes))) == expected


@full
def test_the_warmup_of_padded_batches_runs(monkeypatch):
    model, prompts, expected = converted()
    options = pad_as_for_cuda_graphs(monkeypatch)
    outcomes = []
    model.register_forward_pre_hook(lambda *_: outcomes.append(False))
    model.register_forward_hook(lambda *_: outcomes.__setitem__(-1, True))
    with model.continuous_batching_context_manager(
        generation(), continuous_batching_config=config(**options)
    ) as manager:
        # One prefill, and decode steps of 1, 2, 4 and 8. transformers only logs their errors.
        assert outcomes == [True] * 5
        manager.add_request(prompts[3])
        assert manager.get_result(timeout=60).generated_tokens == expected[3]


@full
def test_forked_requests_continue_their_parent():
    model, prompts, expected = converted("gemma2", kv_dtype="float32")
    options = generation(do_sample=True, top_k=1, num_return_sequences=3)
    with model.continuous_batching_context_manager(
        options, continuous_batching_config=config()
    ) as manager:
        manager.add_request(prompts[3])
        assert [manager.get_result(timeout=60).generated_tokens for _ in "abc"] == [expected[3]] * 3


def test_an_fp8_cache_stays_fp8(monkeypatch):
    model = gp.hf.convert(tiny("llama"), page_size=4, kv_dtype="fp8")
    prompts, steps = random_prompts(), record_steps(model, monkeypatch)
    results = model.generate_batch(prompts, generation(), config(return_logprobs=True))
    assert {pages.k.dtype for pages in steps[0].pages.values()} == {torch.float8_e4m3fn}
    assert worst_logprob_error(model, prompts, results) < 1e-2


@full
def test_a_persistent_manager_is_used_again_and_can_be_destroyed():
    model, prompts, expected = converted()
    results = model.generate_batch(prompts, generation(), config(), persistent_manager=True)
    assert tokens_of(results) == expected
    manager = model.init_continuous_batching()
    assert manager is model.init_continuous_batching()
    assert (
        tokens_of(model.generate_batch(prompts, generation(), persistent_manager=True)) == expected
    )
    model.destroy_cached_continuous_batching_manager()
    assert model.init_continuous_batching() is not manager


@full
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_model_batches_with_default_sizes(duplicate):
    model, prompts, expected = converted()
    assert tokens_of(duplicate(model).generate_batch(prompts, generation())) == expected


@full
def test_a_switched_adapter_is_never_run_on_an_old_manager():
    peft = pytest.importorskip("peft")
    stock, prompts = tiny("llama"), random_prompts()
    base = gp.hf.convert(copy.deepcopy(stock), quantize="fp8_channel", page_size=4)
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, lora).eval()

    def answers():
        results = model.generate_batch(prompts, generation(), config(), persistent_manager=True)
        assert tokens_of(results) == one_by_one(base, prompts)
        return tokens_of(results)

    adapted = answers()
    with model.disable_adapter():
        assert answers() != adapted

    def switch_while_running():
        with model.continuous_batching_context_manager(generation()) as manager:
            model.base_model.disable_adapter_layers()
            manager.add_request(prompts[0])
            assert "adapters have changed" in manager.get_result(timeout=60).error

    with pytest.raises(RuntimeError, match="adapters have changed"):
        switch_while_running()


@full
@pytest.mark.parametrize("change", ["reload", "load_state_dict", "cast"])
def test_a_persistent_manager_never_shares_the_prefixes_of_other_weights(change):
    model, prompts, _ = converted(quantize="fp8_channel")

    def run():
        results = model.generate_batch(prompts, generation(), config(), persistent_manager=True)
        assert tokens_of(results) == one_by_one(model, prompts)
        return model.init_continuous_batching()

    manager = run()
    # Another model's layers are no reason for a new manager.
    other = gp.hf.convert(tiny("llama"), quantize="fp8_channel")
    assert run() is manager
    other.get_input_embeddings().weight.data.neg_()
    if change == "reload":
        gp.WeightManager(model).reload(other.state_dict())
    elif change == "load_state_dict":
        model.load_state_dict(other.state_dict())
    else:
        model.half()
    assert run() is not manager


@full
@pytest.mark.parametrize(
    ("change", "shares", "message"),
    [("reload", True, "were reloaded"), ("reload", False, None), ("cast", False, "moved or cast")],
)
def test_a_running_manager_notices_other_weights(change, shares, message):
    model, prompts, _ = converted(quantize="fp8_channel")
    weights = copy.deepcopy(model.state_dict())
    weights["model.embed_tokens.weight"].neg_()
    manager = model.init_continuous_batching(generation(), config(allow_block_sharing=shares))
    manager.start()
    try:
        manager.add_request(prompts[3])
        before = manager.get_result(timeout=60).generated_tokens
        if change == "reload":
            gp.WeightManager(model).reload(weights)
        else:
            model.half()
        manager.add_request(prompts[3])
        result = manager.get_result(timeout=60)
    finally:
        manager.stop()
    if message is None:
        assert before != result.generated_tokens == one_by_one(model, prompts[3:4])[0]
    else:
        assert message in result.error


@full
def test_async_batching_survives_a_request_that_is_cancelled_in_flight(monkeypatch):
    model, prompts, expected = converted()
    options = config(**allow_async_batching(monkeypatch), **pad_as_for_cuda_graphs(monkeypatch))
    assert tokens_of(model.generate_batch(prompts, generation(), options)) == expected

    with model.continuous_batching_context_manager(
        generation(), continuous_batching_config=options
    ) as manager:
        # Its first step completes a block, which is freed before that step's results are read.
        model.register_forward_hook(lambda *_: manager.cancel_request("gone"))
        manager.add_request(prompts[2], request_id="gone")
        manager.add_request(prompts[3])
        assert manager.get_result(timeout=60).generated_tokens == expected[3]


@full
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_quantized_checkpoint_from_from_pretrained_batches(family, tmp_path):
    gp.hf.convert(tiny(family), quantize="fp8_channel").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=gp.hf.GlowplugConfig(page_size=4), dtype=torch.float32
    )
    prompts = random_prompts()
    results = model.generate_batch(prompts, generation(), config())
    assert tokens_of(results) == one_by_one(model, prompts)


def test_an_error_in_the_worker_reaches_the_caller():
    model = gp.hf.convert(tiny("llama"), page_size=4)
    hook = model.model.norm.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.generate_batch([[3, 4]], generation(), config())
    hook.remove()
    assert model(torch.tensor([[3, 4, 5]])).logits.shape == (1, 3, 96)


@full
def test_a_wrapper_that_drops_keywords_is_refused():
    model = gp.hf.convert(tiny("llama"), page_size=4)
    forward = model.forward
    model.forward = lambda input_ids, position_ids, **_: forward(input_ids, None, position_ids)
    with pytest.raises(ValueError, match="pass its keyword arguments on"):
        model.generate_batch([[3, 4]], generation(), config())


@full
def test_dependent_launch_is_checked_on_pages_of_its_own(monkeypatch):
    from glowplug.decoder import LaunchChoice
    from glowplug.hf import dependent_launch

    def check(step, set_inputs, device):
        set_inputs(0)
        return LaunchChoice(bool(step().isfinite().all()), "checked")

    monkeypatch.delenv("GLOWPLUG_PDL", raising=False)
    monkeypatch.setattr(dependent_launch, "why_unavailable", lambda _: None)
    monkeypatch.setattr(dependent_launch, "check_dependent_launch", check)
    model = gp.hf.convert(tiny("llama"), cache_tokens=2**20)
    paged_decoder = model.get_decoder().forward
    paged_decoder.prepare_for_external_graphs()
    assert paged_decoder.state.dependent_launch.enabled
    assert paged_decoder.pool.capacity == 0


@pytest.mark.parametrize(
    ("prompt", "message"), [([], "empty"), ([96], "token 96"), ([-1], "token -1"), ("a", "ids")]
)
def test_a_bad_prompt_is_refused_before_it_joins_a_batch(prompt, message):
    model = gp.hf.convert(tiny("llama"), page_size=4)
    with pytest.raises((TypeError, ValueError), match=message):
        model.generate_batch([[3, 4], prompt], generation(), config())
    manager = model.init_continuous_batching(generation(), config())
    with pytest.raises((TypeError, ValueError), match=message):
        manager.add_request(prompt)


@full
def test_prompts_may_be_tensors():
    model, prompts, expected = converted()
    results = model.generate_batch(list(map(torch.tensor, prompts)), generation(), config())
    assert tokens_of(results) == expected


def test_bad_configs_are_refused_before_a_thread_starts():
    model = gp.hf.convert(tiny("llama"), page_size=16)
    with pytest.raises(ValueError, match="multiple of the model's page_size, 16; got 24"):
        model.init_continuous_batching(generation(), config(24))
    with pytest.raises(ValueError, match="use_cuda_graph must be False"):
        model.init_continuous_batching(generation(), config(16, use_cuda_graph=True))
    model.config._attn_implementation = "sdpa"
    with pytest.raises(ValueError, match="cannot be changed"):
        model.init_continuous_batching(generation(), config(16))


@full
@pytest.mark.filterwarnings("ignore::glowplug.errors.UnsupportedWarning")
def test_a_model_that_keeps_its_attention_warns_or_is_refused():
    stock, prompts = tiny("arcee"), random_prompts()
    stock.set_attn_implementation("sdpa")
    expected = one_by_one(stock, prompts)
    model = gp.hf.convert(stock, ignore="*.self_attn")
    assert not any(isinstance(module, gp.PagedAttention) for module in model.modules())
    with pytest.warns(UnsupportedWarning, match="runs transformers' own"):
        results = model.generate_batch(prompts, generation(), config(max_blocks_per_request=0))
    assert tokens_of(results) == expected

    hybrid = gp.hf.convert(tiny("lfm2", layer_types=["conv", "full_attention"]))
    with pytest.raises(ValueError, match="state is not keys and values"):
        hybrid.generate_batch(prompts, generation(), config())


@full
def test_a_stock_model_is_left_to_transformers(monkeypatch):
    from glowplug.hf.batching import methods

    monkeypatch.setattr(transformers, "__version__", "9.0.0")
    monkeypatch.setattr(methods, "warm_up", None)
    stock, prompts = tiny("llama"), random_prompts()
    results = stock.generate_batch(prompts, generation(), config(max_blocks_per_request=0))
    assert tokens_of(results) == one_by_one(stock, prompts)
