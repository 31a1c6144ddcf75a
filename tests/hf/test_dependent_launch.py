"""How the setting, `GLOWPLUG_PDL` and warmup's check decide a model's dependent launch."""

import copy

import pytest
import torch

import glowplug as gp
from glowplug.jit.dependent import launch_mode
from tests.decoder.fake_gpu import FakeGpu
from tests.hf.support import cache_of, tiny

# Only now, since `tests.hf.support` skips this file where transformers is missing.
# isort: split
from glowplug.hf import graphs
from glowplug.hf.dependent_launch import resolve_pdl

# Whether each capture of the check is dependent.
CHECK = [True, False]


@pytest.fixture(autouse=True)
def _no_variable(monkeypatch):
    monkeypatch.delenv("GLOWPLUG_PDL", raising=False)


@pytest.fixture
def gpu(monkeypatch):
    gpu = FakeGpu().install(monkeypatch)

    def recorder(device):
        return gpu.capture

    recorder.supports = lambda device: True
    monkeypatch.setattr(graphs, "CudaRecorder", recorder)
    return gpu


def converted(**options):
    return gp.hf.convert(tiny("llama").bfloat16(), page_size=4, **options)


def warm_up(model, sizes=(1, 2)):
    gp.warm_up(model, cudagraph_capture_sizes=list(sizes), max_seq_len=32)
    return model.glowplug_report.dependent_launch


def on_attention(monkeypatch, change):
    """Pass each result of attention through `change`, along with the call's arguments."""
    forward = gp.PagedAttention.forward
    monkeypatch.setattr(
        gp.PagedAttention,
        "forward",
        lambda *arguments, **options: change(forward(*arguments, **options), arguments),
    )


@pytest.mark.parametrize(
    ("setting", "variable", "expected"),
    [
        ("auto", "", "auto"),
        ("auto", "Auto", "auto"),
        ("auto", "ON", "on"),
        ("auto", " 1 ", "on"),
        ("auto", "oFF", "off"),
        ("auto", "0", "off"),
        ("on", "0", "on"),
        (True, "0", "on"),
        ("off", "1", "off"),
        (False, "1", "off"),
    ],
)
def test_the_variable_decides_where_the_setting_is_auto(monkeypatch, setting, variable, expected):
    monkeypatch.setenv("GLOWPLUG_PDL", variable)
    assert resolve_pdl(setting) == expected


def test_a_bad_variable_stops_warmup(gpu, monkeypatch):
    model = converted()
    monkeypatch.setenv("GLOWPLUG_PDL", "maybe")
    with pytest.raises(gp.WarmupError, match="GLOWPLUG_PDL 'maybe'; choose from auto, on, off, 1"):
        warm_up(model)


def test_a_bad_variable_is_refused_before_any_weight_is_touched(monkeypatch, tmp_path):
    stock = tiny("llama")
    stock.config.save_pretrained(tmp_path)
    monkeypatch.setenv("GLOWPLUG_PDL", "maybe")
    for function, model in (gp.hf.load, tmp_path), (gp.hf.convert, stock):
        with pytest.raises(ValueError, match="GLOWPLUG_PDL 'maybe'"):
            function(model)
    assert not any(isinstance(module, gp.Linear) for module in stock.modules())


@pytest.mark.parametrize(
    ("pdl", "variable", "sentence"),
    [
        (True, "0", "on: the setting pdl turns it on, without a check"),
        ("off", "1", "off: the setting pdl turns it off"),
        ("auto", "1", "on: GLOWPLUG_PDL turns it on, without a check"),
    ],
)
def test_on_and_off_need_no_check(gpu, monkeypatch, pdl, variable, sentence):
    monkeypatch.setenv("GLOWPLUG_PDL", variable)
    assert warm_up(converted(pdl=pdl)) == sentence
    assert gpu.captures == [sentence.startswith("on")] * 2


def test_on_has_no_effect_before_sm90(gpu, monkeypatch):
    gpu.install(monkeypatch, "sm89")
    assert "off: it needs SM90 or later" in warm_up(converted(pdl="on"))
    assert gpu.captures == [False, False]


@pytest.mark.parametrize("kv_dtype", [None, "fp8"])
def test_auto_checks_one_batch_size_once_and_graphs_follow_it(gpu, kv_dtype):
    model = converted(kv_dtype=kv_dtype)
    assert model.glowplug_report.dependent_launch is None
    assert warm_up(model).endswith("is no slower (90.0 us with it, 100.0 us without)")
    assert gpu.captures == [*CHECK, True, True]
    gpu.captures.clear()
    assert warm_up(model, sizes=[4]).startswith("on")
    assert gpu.captures == [True]
    assert copy.deepcopy(model).glowplug_report.dependent_launch is None
    assert model.glowplug_report.dependent_launch.startswith("on")


@pytest.mark.parametrize("fault", ["slower", "other bits", "capture failed"])
def test_a_step_that_fails_the_check_is_captured_without_it(gpu, monkeypatch, fault):
    def spoil(output, arguments):
        if launch_mode.dependent and fault == "capture failed":
            raise RuntimeError("not supported")
        return output.roll(1, -1) if launch_mode.dependent and fault == "other bits" else output

    on_attention(monkeypatch, spoil)
    gpu.times_us[True] = 101.0 if fault == "slower" else 90.0
    model = converted()
    assert fault in warm_up(model)
    assert gpu.captures == [*CHECK, False, False]
    assert model.model.forward.pool.used == 0


def test_the_check_attends_to_real_pages_and_leaves_the_users_alone(gpu, monkeypatch):
    model = converted(cache_tokens=32)
    cache = cache_of(model(torch.arange(2, 12)[None], use_cache=True))
    pool = model.model.forward.pool
    held = [page for page in range(pool.capacity) if pool.ref_counts(page)]
    free = [page for page in range(pool.capacity) if page not in held]

    def held_bytes():
        return torch.stack([t[held].view(torch.uint8) for t in tensors])

    tensors = [tensor for layer in pool.layers for tensor in (layer.k, layer.v)]
    for tensor in tensors:
        tensor[free] = torch.nan
    before, random_state, calls = held_bytes(), torch.get_rng_state(), []

    def note(output, arguments):
        _, _, _, _, page_table, seq_lens, *_ = arguments
        calls.append((page_table[0, :5].tolist(), seq_lens.tolist()))
        return output

    on_attention(monkeypatch, note)
    assert warm_up(model).startswith("on")
    pages, lengths = calls[0]
    assert (sorted(pages), lengths) == (free, [20])
    assert torch.equal(held_bytes(), before)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (pool.used, pool.capacity, cache.get_seq_length()) == (3, 8, 10)


def test_a_full_cache_puts_the_check_off_until_the_next_warmup(gpu):
    model = converted(cache_tokens=8)
    output = model(torch.arange(2, 10)[None], use_cache=True)
    assert warm_up(model) == "off: the KV cache has no free page to check it on"
    del output
    gpu.captures.clear()
    assert warm_up(model).startswith("on")
    assert gpu.captures == [*CHECK, True, True]


def test_a_cast_model_must_be_checked_again(gpu):
    model = converted()
    warm_up(model)
    model.half()
    assert "off: the model has moved or been cast" in model.glowplug_report.dependent_launch
    gpu.captures.clear()
    assert warm_up(model).startswith("on")
    assert gpu.captures == [*CHECK, True, True]


def test_a_hook_sees_nothing_of_the_check(gpu):
    model = converted()
    model.model.layers[0].register_forward_hook(lambda *_: pytest.fail("the hook has fired"))
    assert warm_up(model) == "off: hooks kept it from its check"
