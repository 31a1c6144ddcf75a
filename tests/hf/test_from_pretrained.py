"""`from_pretrained` with a `GlowplugConfig`, against stock transformers and against `load`."""

import copy
import gc
import json
import logging
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import glowplug as gp
from glowplug._util.graph_capture import garbage_collection_paused
from glowplug.errors import UnsupportedWarning
from tests.hf.support import CHECKPOINTS, error, tiny, transformers
from tests.hf.test_models import EXACT, assert_alike, edit, layers_of, resident_bytes
from tests.support import python
from tests.weights.support import differing

pytestmark = pytest.mark.filterwarnings("error::glowplug.errors.UnsupportedWarning")


def from_pretrained(name, config=None, auto="AutoModelForCausalLM", **options):
    config = config or gp.hf.GlowplugConfig(activations="a16")
    options = {"dtype": torch.float32, "device_map": "cpu"} | options
    if not transformers.utils.is_accelerate_available():
        pytest.skip("device_map needs accelerate")
    return getattr(transformers, auto).from_pretrained(name, quantization_config=config, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, stock = tmp_path_factory.mktemp("llama"), tiny("llama")
    stock.save_pretrained(folder)
    return folder, stock


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
def test_a_quantized_checkpoint_gives_its_stored_logits(folder, caplog):
    config = gp.hf.GlowplugConfig(activations="a16", kv_dtype=torch.float32, strict=True)
    model = from_pretrained(folder, config)
    expected = load_file(folder / "expected.safetensors")
    assert error(model(expected["input_ids"]).logits, expected["logits"]) < 1e-3
    assert "bf16" not in {getattr(layer.spec, "format", None) for layer in layers_of(model)}
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.full
def test_a_config_serves_many_loads_and_survives_json(saved):
    folder, _ = saved
    options = {"quantize": "MXFP4", "method": "search", "ignore": "*.down_proj", "kv_dtype": "fp8"}
    config = gp.hf.GlowplugConfig(**options, backend=("triton", "torch"))
    before = copy.deepcopy(config)
    as_json = json.loads(config.to_json_string())
    assert gp.hf.GlowplugConfig.from_dict(as_json) == config

    expected = gp.hf.load(folder, **options, **EXACT)
    assert type(expected.model.layers[0].mlp.down_proj) is torch.nn.Linear
    assert differing(expected, gp.hf.load(folder, **options | {"method": "max"}, **EXACT))
    for each in config, config, as_json:
        assert not differing(from_pretrained(folder, each), expected)
    assert config == before


@pytest.mark.full
def test_a_models_own_config_loads_it_again(saved, tmp_path):
    folder, stock = saved
    model = from_pretrained(folder, gp.hf.GlowplugConfig(quantize="mxfp8"))
    stock.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu")
    assert not differing(again, model)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"quantize": "int3"}, ValueError, "unknown format"),
        ({"method": "best"}, ValueError, "method"),
        ({"strict": "yes"}, TypeError, "strict"),
        ({"ignore": [3]}, TypeError, "ignore"),
        ({"cache_tokens": 0}, ValueError, "cache_tokens"),
        ({"quant_method": "awq"}, ValueError, "quant_method"),
        ({"quantise": "nvfp4"}, TypeError, "quantise"),
    ],
)
def test_a_bad_config_is_refused_at_once(options, kind, message):
    with pytest.raises(kind, match=message):
        gp.hf.GlowplugConfig(**options)


def test_one_device_is_taken_and_several_are_refused(saved):
    folder, stock = saved
    default = "cuda" if torch.cuda.is_available() else "cpu"
    for device_map in None, "auto":
        assert from_pretrained(folder, device_map=device_map).device.type == default
    assert_alike(from_pretrained(folder, device_map={"model": "cpu", "lm_head": "cpu"}), stock)
    on_meta = from_pretrained(folder, device_map="meta")
    assert len(layers_of(on_meta)) == 16
    assert all(tensor.is_meta for tensor in (*on_meta.parameters(), *on_meta.buffers()))
    for other in "disk", "meta":
        with pytest.raises(ValueError, match=f"one device, and device_map names cpu, {other}"):
            from_pretrained(folder, device_map={"model": "cpu", "lm_head": other})


def test_the_users_attention_is_kept_and_reported(saved):
    folder, stock = saved
    with pytest.warns(UnsupportedWarning, match="attn_implementation='eager'") as caught:
        model = from_pretrained(folder, attn_implementation="eager")
    assert caught.pop(UnsupportedWarning).filename == __file__
    assert len(model(torch.tensor([[3, 4]]), output_attentions=True).attentions) == 2
    assert_alike(model, stock)
    with pytest.raises(ValueError, match=r"strict=True.*not paged"):
        from_pretrained(folder, gp.hf.GlowplugConfig(strict=True), attn_implementation="sdpa")
    assert len(layers_of(from_pretrained(folder, attn_implementation="glowplug"))) == 16


@pytest.mark.full
def test_arguments_that_change_the_config_count(saved):
    folder, _ = saved
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=1)
    assert_alike(from_pretrained(folder, num_hidden_layers=1), stock.requires_grad_(False))


def test_strict_refuses_what_would_be_slow_but_not_what_is_ignored(tmp_path):
    tiny("llama", intermediate_size=40).save_pretrained(tmp_path)
    options = {"quantize": "nvfp4", "strict": True, "device": "cpu"}
    with pytest.raises(ValueError, match=r"strict=True.*down_proj and 1 more .nvfp4 needs K"):
        gp.hf.load(tmp_path, **options)
    assert not gp.hf.load(tmp_path, **options, ignore="*.down_proj").glowplug_report.unsupported


def test_strict_refuses_a_fall_to_the_torch_back_end_on_a_gpu(tmp_path):
    # No kernel takes attention heads this wide.
    tiny("llama", head_dim=1024, num_hidden_layers=1).config.save_pretrained(tmp_path)
    with gp.offline("sm90"), warnings.catch_warnings():
        warnings.simplefilter("ignore", gp.FallbackWarning)
        with pytest.raises(ValueError, match=r"self_attn.paged runs on the slow torch back end"):
            gp.hf.load(tmp_path, device="meta", strict=True)
        gp.hf.load(tmp_path, device="meta", strict=True, backend="torch")


@pytest.mark.full
def test_strict_still_holds_when_the_model_meets_its_gpu(tmp_path):
    tiny("llama", head_dim=1024, num_hidden_layers=1).config.save_pretrained(tmp_path)
    model = gp.hf.load(tmp_path, device="meta", strict=True)
    with pytest.raises(gp.WarmupError, match=r"strict=True, and .* slow torch back end"):
        gp.warm_up(model, target="sm90")


@pytest.mark.full
@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
def test_a_warmup_from_the_config_has_every_binary_of_the_model(folder):
    def binaries(model):
        report = gp.warm_up(model, target="sm90", dry_run=True)
        return {binary for unit in report.units for binary in unit.binaries}

    with gp.offline("sm90"):
        model = from_pretrained(folder, gp.hf.GlowplugConfig(), dtype="auto", device_map="meta")
        assert set() < binaries(model) <= binaries(str(folder))


@pytest.fixture
def load_report(caplog):
    """transformers' log, which users see by default."""
    logging.getLogger("transformers").addHandler(caplog.handler)
    yield caplog
    logging.getLogger("transformers").removeHandler(caplog.handler)


@pytest.mark.full
def test_a_block_too_many_is_reported_as_in_stock(saved, load_report):
    folder, _ = saved
    options = {"num_hidden_layers": 1, "output_loading_info": True}
    _, info = from_pretrained(folder, **options)
    assert (
        "does not use 13 of the checkpoint's tensors, such as model.layers.1." in load_report.text
    )
    assert info == transformers.AutoModelForCausalLM.from_pretrained(folder, **options)[1]


@pytest.mark.full
@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification"])
def test_a_new_task_head_is_initialized_but_a_lost_one_is_an_error(
    task, saved, tmp_path, load_report
):
    folder, _ = saved
    auto, options = f"AutoModelFor{task}", {"num_labels": 50, "output_loading_info": True}
    model, info = from_pretrained(folder, auto=auto, **options)
    assert "need training, such as score." in load_report.text
    stock, stock_info = getattr(transformers, auto).from_pretrained(folder, **options)
    assert info == stock_info
    assert model.score.weight.std() == pytest.approx(stock.config.initializer_range, rel=0.1)
    stock.requires_grad_(False).score.load_state_dict(model.score.state_dict())
    ids = torch.tensor([[3, 4, 5]])
    assert error(model(ids).logits, stock(ids).logits) < 1e-4

    stock.score = torch.nn.Identity()
    stock.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks 'score\."):
        from_pretrained(tmp_path, auto=auto)


@pytest.mark.full
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_loaded_models_config_can_be_passed_on(family, tmp_path):
    tiny(family).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, gp.hf.GlowplugConfig(quantize="mxfp8"))
    again = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, config=model.config, device_map="cpu"
    )
    assert not differing(again, model)
    config = gp.hf.GlowplugConfig(ignore="*.experts" if family == "mixtral" else None)
    dense = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, config=model.config, quantization_config=config, device_map="cpu"
    )
    assert_alike(
        dense, transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    )


@pytest.mark.full
def test_loads_in_several_threads_do_not_disturb_each_other(saved):
    folder, _ = saved
    dtypes = [torch.float32, torch.bfloat16, torch.float16] * 4

    def load(dtype):
        return gp.hf.load(folder, device="cpu", dtype=dtype)

    with ThreadPoolExecutor(3) as executor:
        models = list(executor.map(load, dtypes))
    assert torch.get_default_dtype() == torch.float32
    for dtype, model in zip(dtypes, models, strict=True):
        assert {parameter.dtype for parameter in model.parameters()} == {dtype}
        assert not differing(model, load(dtype))


@pytest.mark.full
def test_on_a_release_that_cannot_be_wrapped_only_load_works(saved, monkeypatch):
    from glowplug.hf import early_hooks

    folder, stock = saved
    assert not early_hooks._wrap("get_hf_quantizer", lambda step: None, "a_renamed_parameter")
    monkeypatch.setattr(early_hooks, "_is_installed", False)
    with pytest.raises(RuntimeError, match=f"transformers {transformers.__version__}; use"):
        from_pretrained(folder)
    assert_alike(gp.hf.load(folder, **EXACT), stock)


@pytest.mark.full
def test_dtype_auto_follows_the_config_and_then_the_weights(tmp_path):
    tiny("llama").half().save_pretrained(tmp_path)
    assert gp.hf.load(tmp_path, device="cpu").dtype == torch.bfloat16
    for stated in "float32", None:
        edit(tmp_path, dtype=stated)
        model = gp.hf.load(tmp_path, device="cpu", dtype="auto")
        assert {model.dtype, layers_of(model)[0].dtype} == {getattr(torch, stated or "float16")}
    assert model.float().dtype == torch.float32


def test_only_safetensors_files_are_read(saved, tmp_path):
    _, stock = saved
    stock.config.save_pretrained(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(b"\x80\x02 not even a whole pickle")
    for load in from_pretrained, gp.hf.load:
        with pytest.raises(ValueError, match="pickled weights are never loaded"):
            load(tmp_path)
    config = gp.hf.GlowplugConfig()
    with pytest.raises(ValueError, match="convert takes a model in memory"):
        type(stock).from_pretrained(
            None, config=stock.config, state_dict=stock.state_dict(), quantization_config=config
        )


def test_a_load_without_the_config_is_stock(saved):
    folder, stock = saved
    from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert not layers_of(model)
    assert not differing(model, stock)


@pytest.mark.full
def test_a_loaded_model_can_be_copied_and_is_freed_at_once(saved):
    folder, stock = saved
    model = from_pretrained(folder)
    twin = copy.deepcopy(model)
    gc.collect()
    gone = weakref.ref(model.model)
    with garbage_collection_paused():
        del model
        assert gone() is None
    assert_alike(twin, stock)


@pytest.mark.full
def test_load_works_in_any_mode_of_torch(saved):
    folder, stock = saved
    for mode in torch.inference_mode(), torch.device("meta"):
        with mode:
            model = gp.hf.load(folder, **EXACT)
        assert_alike(model, stock)


def peak_beyond_model(folder):
    """Quantize a checkpoint, and return the most bytes that were held beside the packed model."""
    config = gp.hf.GlowplugConfig(quantize="fp8_block")
    # A first load, of one block, brings in the libraries' code, which counts as resident too.
    from_pretrained(folder, config, dtype=torch.bfloat16, num_hidden_layers=1)
    gc.collect()
    # This resets the high-water mark.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    model = from_pretrained(folder, config, dtype=torch.bfloat16)
    packed_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return resident_bytes("VmHWM") - before - packed_bytes


@pytest.mark.full
def test_quantizing_holds_little_more_than_one_dense_block(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
    with torch.device("meta"):
        shapes = tiny("llama", **sizes)
    shapes.config.save_pretrained(tmp_path)
    tensors = {n: torch.ones(p.shape, dtype=torch.bfloat16) for n, p in shapes.named_parameters()}
    save_file(tensors, tmp_path / "model.safetensors")
    del tensors
    block_bytes = sum(p.nbytes for p in shapes.model.layers[0].parameters())

    # In a new process, since memory that other tests have freed would change the peak.
    program = f"import {__name__} as tests; print(tests.peak_beyond_model({str(tmp_path)!r}))"
    # With a fixed threshold, glibc returns each freed tensor's memory at once.
    beyond_model = int(python("-c", program, MALLOC_MMAP_THRESHOLD_=2**17).stdout)
    print(f"{beyond_model >> 20} MiB beyond the packed model at the peak")
    # Quantizing works in float32, which is also the dtype that `block_bytes` counts in.
    assert beyond_model < block_bytes
