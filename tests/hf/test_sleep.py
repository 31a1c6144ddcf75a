"""`sleep` and `wake` on transformers models: the KV cache, graphs, adapters and managers."""

import copy
import weakref

import pytest
import torch

import glowplug as gp
from tests.cache.starts import Start
from tests.hf.batching.support import config, generation, one_by_one, random_prompts, tokens_of
from tests.hf.support import cache_of, padded, tiny
from tests.hf.test_generation import CACHE, graphs, stand_in_for_cuda
from tests.sleeping.support import growth

full = pytest.mark.full


@pytest.fixture
def events(monkeypatch):
    """The captures so far, and the batch size of each replay."""
    return stand_in_for_cuda(monkeypatch)


def quantized(family="llama", **options):
    """Return a model, and the trainer's weights that it was made from."""
    stock = tiny(family)
    weights = copy.deepcopy(stock.state_dict())
    return gp.hf.convert(stock, quantize="fp8_channel", page_size=4, **options), weights


def warm(model):
    gp.warm_up(model, cudagraph_capture_sizes=[2], max_seq_len=16)


def logits_of(model, batch):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**batch, **options).logits)


@pytest.mark.parametrize("keep_weights", [True, False])
@pytest.mark.parametrize("family", ["gpt_oss", pytest.param("qwen3_moe", marks=full)])
def test_only_the_host_copy_is_left_and_wake_captures_again(
    family, keep_weights, events, tensor_bytes
):
    (model, weights), batch = quantized(family), padded(9, 5)
    warm(model)
    # This grows the pool beyond its size at warmup.
    logits_of(model, padded(20, 5))
    expected = logits_of(model, batch)
    pool = model.model.forward.pool
    pool_bytes, awake_bytes = pool.capacity * pool.page_bytes, tensor_bytes()

    report = gp.sleep(model, keep_weights)
    freed_bytes = awake_bytes - (tensor_bytes() - report.host_bytes)
    assert report.held == ()
    assert freed_bytes > report.freed_bytes + pool_bytes

    events.clear()
    gp.wake(model)
    assert events == ["capture"]
    if not keep_weights:
        with pytest.raises(gp.ReloadError, match="dropped"):
            logits_of(model, batch)
        gp.WeightManager(model).reload(weights)
    assert torch.equal(logits_of(model, batch), expected)
    assert events == ["capture", 2, 2]


def growth_of_cycles(keep_weights, count):
    events = stand_in_for_cuda(pytest.MonkeyPatch())
    (model, weights), batch = quantized(), padded(5, 3)
    warm(model)
    manager = gp.WeightManager(model)

    def cycle():
        gp.sleep(model, keep_weights)
        gp.wake(model)
        with manager.updating() as update:
            update.add(weights)
        model.generate(**batch, max_new_tokens=2)
        events.clear()

    return growth(cycle, count)


@pytest.mark.parametrize(
    ("keep_weights", "count"),
    [
        pytest.param(False, 2, marks=pytest.mark.slow),
        pytest.param(False, 100, marks=full),
        pytest.param(True, 100, marks=full),
    ],
)
def test_cycles_leave_memory_flat(keep_weights, count):
    assert Start(growth_of_cycles, keep_weights, count).result() == {}


def test_a_loaded_model_refuses_all_use_and_saves_nothing(tmp_path, events):
    tiny("llama").save_pretrained(tmp_path / "dense")
    model = gp.hf.load(tmp_path / "dense", quantize="nvfp4", quantize_head="fp8_channel")
    warm(model)
    batch = padded(5, 3)
    ids, expected = batch["input_ids"], logits_of(model, batch)
    assert gp.sleep(model, keep_weights=False).held == ()
    assert (model.device.type, model.dtype) == ("cpu", torch.bfloat16)
    for use in (
        lambda: model.generate(**batch, max_new_tokens=2),
        lambda: model.forward(ids[:, :1]),
        lambda: model.model.forward(ids),
        lambda: model.generate_batch([[3, 4]], generation(), config()),
        lambda: model.save_pretrained(tmp_path / "saved"),
        lambda: gp.WeightManager(model).reload(tmp_path / "dense"),
        lambda: copy.deepcopy(model),
        model.half,
    ):
        with pytest.raises(gp.AsleepError):
            use()
    with pytest.raises(gp.WarmupError, match="asleep"):
        warm(model)
    gp.wake(model)
    with pytest.raises(gp.ReloadError, match="dropped"):
        model.save_pretrained(tmp_path / "saved")
    assert not list(tmp_path.glob("saved/*"))
    gp.WeightManager(model).reload(tmp_path / "dense")
    events.clear()
    assert torch.equal(logits_of(model, batch), expected)
    assert events == [2, 2]


def test_a_live_cache_holds_no_memory_and_works_again_once_reset():
    (model, _), ids = quantized(), torch.randint(2, 96, (1, 5))
    output = model(ids)
    cache = cache_of(output)
    keys = weakref.ref(model.model.forward.pool.layers[0].k)
    gp.sleep(model)
    assert keys() is None
    gp.wake(model)
    with pytest.raises(ValueError, match="the model has slept; call its reset"):
        model(ids[:, :1], **{CACHE: cache})
    cache.reset()
    assert torch.equal(model(ids, **{CACHE: cache}).logits, output.logits)
    assert model.model.forward.pool.used == 2


def test_a_capture_that_runs_out_of_memory_leaves_the_model_asleep(
    events, monkeypatch, tensor_bytes
):
    (model, _), batch = quantized(), padded(5, 3)
    warm(model)
    expected = logits_of(model, batch)
    gp.sleep(model)
    asleep_bytes = tensor_bytes()

    def run_out(recorder, run):
        run()
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(graphs.CudaRecorder, "__call__", run_out)
        with pytest.raises(torch.OutOfMemoryError) as failure:
            gp.wake(model)
    assert failure.tb is not None
    assert tensor_bytes() == asleep_bytes
    with pytest.raises(gp.AsleepError):
        logits_of(model, batch)
    events.clear()
    gp.wake(model)
    assert torch.equal(logits_of(model, batch), expected)
    assert events == ["capture", 2, 2]


def test_a_graph_does_not_run_over_a_part_that_sleeps(events):
    (model, _), batch = quantized(), padded(5, 3)
    warm(model)
    expected = logits_of(model, batch)
    for part in model.model.layers[1], model.lm_head:
        gp.sleep(part)
        with pytest.raises(gp.AsleepError):
            model(batch["input_ids"][:, :1])
        gp.wake(part)
        assert torch.equal(logits_of(model, batch), expected)


def test_adapters_survive_dropping_and_their_optimizer_keeps_them():
    from tests.hf.adapter_support import lora, peft

    (base, weights), batch = quantized(), padded(5, 3)
    model = peft.get_peft_model(base, lora(["q_proj", "v_proj"]))
    expected = logits_of(model, batch)
    trained = [p for name, p in model.named_parameters() if "q_proj.lora_A" in name]
    assert len(gp.sleep(model, keep_weights=False).held) == len(trained) == 2
    gp.wake(model)
    with pytest.raises(gp.ReloadError):
        logits_of(model, batch)
    gp.WeightManager(base).reload(weights)
    assert torch.equal(logits_of(model, batch), expected)
    assert {id(p) for p in trained} < {id(p) for p in model.parameters()}


def test_a_running_manager_prevents_sleep_and_a_stopped_one_is_retired():
    (model, _), prompts = quantized(), random_prompts((3,))[:1]
    expected = one_by_one(model, prompts)
    with model.continuous_batching_context_manager(
        generation(), continuous_batching_config=config(), persistent_manager=True
    ) as manager:
        with pytest.raises(RuntimeError, match="stop the manager first"):
            gp.sleep(model)
        manager.add_request(prompts[0])
        assert [manager.get_result(timeout=60).generated_tokens] == expected
    kv_cache = weakref.ref(manager.batch_processor.cache)
    assert gp.sleep(model).held == ()
    assert kv_cache() is None
    gp.wake(model)
    with pytest.raises(RuntimeError, match="has slept"):
        manager.start()
    assert tokens_of(model.generate_batch(prompts, generation(), config())) == expected


@full
def test_fused_blocks_compile_nothing_after_wake_offline():
    stock = tiny("qwen3_moe").bfloat16()
    weights = copy.deepcopy(stock.state_dict())
    model = gp.hf.convert(stock, quantize="fp8_channel")
    with gp.offline("sm90"):
        gp.warm_up(model.to("meta"), max_tokens=4)
        late_compiles = gp.counters()["late_compiles"]
        with gp.freeze():
            for keep_weights in True, False, True:
                cache = gp.hf.PagedCache()
                for count in 4, 1:
                    model(torch.empty(1, count, dtype=torch.long, device="meta"), **{CACHE: cache})
                assert not model.glowplug_report.unfused
                assert gp.sleep(model, keep_weights).held == ()
                gp.wake(model)
                gp.WeightManager(model).reload(weights)
    assert gp.counters()["late_compiles"] == late_compiles
