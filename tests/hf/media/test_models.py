"""Multimodal models against transformers' own, on prompts with images and in the decode after."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import glowplug as gp
from glowplug._util.graph_capture import garbage_collection_paused
from tests.hf.fused.conftest import block_calls  # noqa: F401
from tests.hf.media.support import (
    CASES,
    UNFUSED,
    cache_argument,
    generated_logits,
    prompt,
    prompt_logits,
    stock_model,
)
from tests.hf.parallel.support import PROMPTS, load
from tests.hf.support import error, padded, tiny, transformers
from tests.hf.test_generation import replays  # noqa: F401
from tests.parallel.support import on_ranks

MAIN_CASES = ("gemma3", "gemma4", "qwen3_vl")
MARKS = dict.fromkeys(MAIN_CASES, ()) | dict.fromkeys(
    ("gemma4-shared", "qwen2_5_vl", "llava"), pytest.mark.slow
)
EVERY_CASE = [pytest.param(case, marks=MARKS.get(case, pytest.mark.full)) for case in CASES]


def pair(case, **options):
    stock = stock_model(case)
    return gp.hf.convert(copy.deepcopy(stock), **options), stock


def assert_same_logits(model, stock, inputs):
    assert error(prompt_logits(model, inputs), prompt_logits(stock, inputs)) < 1e-4
    assert error(generated_logits(model, inputs), generated_logits(stock, inputs)) < 1e-4


@pytest.mark.parametrize("case", EVERY_CASE)
def test_logits_match_with_paged_attention(case):
    model, stock = pair(case, fuse=False)
    assert not model.glowplug_report.unsupported
    assert model.config.text_config._attn_implementation == "glowplug"
    assert model.config.vision_config._attn_implementation == "eager"
    assert_same_logits(model, stock, prompt(case))


@pytest.mark.parametrize("case", EVERY_CASE)
def test_logits_match_with_fused_blocks(case, request):
    calls = request.getfixturevalue("block_calls")
    model, stock = pair(case)
    assert_same_logits(model, stock, prompt(case))
    # Two blocks, in one prefill and eight steps of `generate`.
    assert len(calls) == (0 if case in UNFUSED else 2 * 9)
    assert len(model.glowplug_report.fused) == (0 if case in UNFUSED else 2)


@pytest.mark.parametrize("case", EVERY_CASE)
@pytest.mark.usefixtures("block_calls")
def test_decode_after_images_runs_on_graphs(case, request):
    events = request.getfixturevalue("replays")
    model, stock = pair(case, cache_tokens=1024)
    gp.warm_up(model, cudagraph_capture_sizes=[4], max_seq_len=64)
    # After a prompt that ends in an image, the axes of multimodal RoPE differ in decode too.
    inputs = prompt(case, ("tIttI", "tItt"))
    assert error(generated_logits(model, inputs), generated_logits(stock, inputs)) < 1e-4
    assert events == ["capture"] + [4] * 7

    ours, theirs = (each.generate(**inputs, max_new_tokens=8) for each in (model, stock))
    assert torch.equal(ours, theirs)
    assert events == ["capture"] + [4] * 14


@pytest.mark.parametrize("case", MAIN_CASES)
def test_a_loop_that_gives_no_positions(case, request):
    events = request.getfixturevalue("replays")
    model, stock = pair(case, cache_tokens=1024)
    gp.warm_up(model, cudagraph_capture_sizes=[1], max_seq_len=64)
    inputs, logits = prompt(case, ["tItt"]), []
    for each in model, stock:
        cache = cache_argument(each(**inputs, use_cache=True))
        logits.append(torch.cat([each(torch.tensor([[7]]), **cache).logits for _ in range(3)]))
    assert error(*logits) < 1e-4
    assert events == ["capture", 1, 1, 1]


@pytest.mark.parametrize(
    ("case", "argument", "expected"),
    [("gemma3", "token_type_ids", [True, True]), ("gemma4", "mm_token_type_ids", [True, False])],
)
def test_only_the_tokens_types_make_attention_go_both_ways(case, argument, expected):
    model, stock = pair(case)
    layers = [each for each in model.modules() if isinstance(each, gp.PagedAttention)]
    assert [layer.spec.bidirectional for layer in layers] == expected
    inputs = prompt(case)
    both_ways = prompt_logits(model, inputs)
    with pytest.raises(ValueError, match="types have 1 rows"):
        model(**inputs | {argument: inputs[argument][:1]})
    del inputs[argument]
    assert error(prompt_logits(model, inputs), prompt_logits(stock, inputs)) < 1e-4
    assert error(prompt_logits(model, inputs), both_ways) > 0.01


@pytest.mark.parametrize("case", ["gemma3", "gemma4"])
def test_an_image_after_cached_text_and_padding_inside_an_image(case):
    # A window of paged attention counts tokens, and one of transformers' counts padding too.
    stock = stock_model(case, sliding_window=64)
    model = gp.hf.convert(copy.deepcopy(stock))
    inputs = prompt(case, ("ttttItt", "ttttIt"))
    inputs["attention_mask"][1, 8] = 0
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    logits = []
    for each in model, stock:
        first = each(input_ids=ids[:, :3], attention_mask=mask[:, :3], use_cache=True)
        second = each(**inputs | {"input_ids": ids[:, 3:]}, **cache_argument(first))
        logits.append(second.logits[mask[:, 3:].bool()])
    assert error(*logits) < 1e-4


def test_the_inner_model_takes_its_arguments_by_position():
    model, stock = pair("gemma3")
    inputs = prompt("gemma3")
    mask = inputs["attention_mask"]
    arguments = inputs["input_ids"], inputs["pixel_values"], mask, None, None
    ours, theirs = (each.model(*arguments, inputs["token_type_ids"])[0] for each in (model, stock))
    assert error(ours[mask.bool()], theirs[mask.bool()]) < 1e-4
    # Without its hook, the wrapper drops the padding mask. That must not pass in silence.
    with pytest.raises(ValueError, match="takes no other kind"):
        model.model.forward(*arguments)


@pytest.mark.full
@pytest.mark.parametrize("case", [*MAIN_CASES, "gemma4-shared"])
def test_beams_and_speculation(case):
    model, stock = pair(case)
    for rows, options in (
        (("tItt", "ttItt"), {"num_beams": 2}),
        (("ttIttt",), {"prompt_lookup_num_tokens": 3}),
    ):
        inputs = prompt(case, rows) | options | {"max_new_tokens": 8}
        inputs["suppress_tokens"] = list(range(80, 96))
        assert torch.equal(model.generate(**inputs), stock.generate(**inputs))


@pytest.mark.parametrize("case", ["gemma3", "gemma4-shared"])
def test_gradients_reach_the_tower(case):
    inputs, gradients = prompt(case), []
    for model in pair(case):
        pixels = inputs["pixel_values"].clone().requires_grad_()
        logits = prompt_logits(model, inputs | {"pixel_values": pixels})
        gradients.append(torch.autograd.grad(logits.square().sum(), pixels)[0])
    assert error(*gradients) < 1e-3


def test_packed_sequences_with_four_axes():
    model, stock = pair("qwen3_vl")
    positions = torch.tensor([0, 1, 2, 3, 0, 1, 2]).expand(4, 1, -1)
    inputs = {"input_ids": padded(7)["input_ids"], "position_ids": positions, "use_cache": False}
    assert error(model(**inputs).logits, stock(**inputs).logits) < 1e-4


def test_blocks_that_share_a_cache_have_no_layer_or_pages_of_their_own():
    model, _ = pair("gemma4-shared", kv_dtype=torch.float8_e4m3fn)
    for each in model, copy.deepcopy(model):
        layers = [block.self_attn.paged for block in each.get_decoder().layers]
        assert layers[2:] == layers[:2]
        assert sum(isinstance(module, gp.PagedAttention) for module in each.modules()) == 2


@pytest.mark.usefixtures("block_calls")
def test_a_hook_unfuses_one_block_of_gemma_4():
    model, stock = pair("gemma4")
    model.get_decoder().layers[1].mlp.register_forward_hook(lambda *_: None)
    assert_same_logits(model, stock, prompt("gemma4"))
    assert len(model.glowplug_report.fused) == 1


def test_gemma_4_without_its_wrapper():
    stock = tiny("gemma4_text", **CASES["gemma4-shared"][1])
    model, batch = gp.hf.convert(copy.deepcopy(stock)), padded(9, 4)
    assert not model.glowplug_report.unsupported
    assert error(generated_logits(model, batch), generated_logits(stock, batch)) < 1e-4


def test_copies_work_and_a_deleted_model_is_freed_at_once():
    model, stock = pair("gemma3")
    inputs = prompt("gemma3")
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert error(prompt_logits(twin, inputs), prompt_logits(stock, inputs)) < 1e-4
    gc.collect()
    with garbage_collection_paused():
        decoder = weakref.ref(model.get_decoder())
        del model, twin
        assert decoder() is None


@pytest.mark.slow
@pytest.mark.parametrize("case", [*MAIN_CASES, "gemma4-shared"])
def test_load_save_and_reload(case, tmp_path):
    stock, inputs = stock_model(case), prompt(case)
    stock.save_pretrained(tmp_path / "dense")
    options = {"device": "cpu", "dtype": torch.float32}
    model = gp.hf.load(tmp_path / "dense", **options)
    assert_same_logits(model, stock, inputs)
    other = stock_model(case)
    other.save_pretrained(tmp_path / "other")
    gp.WeightManager(model).reload(tmp_path / "other")
    assert_same_logits(model, other, inputs)

    options |= {"kv_dtype": torch.float8_e4m3fn}
    quantized = gp.hf.load(tmp_path / "dense", quantize="fp8_channel", **options)
    quantized.save_pretrained(tmp_path / "saved")
    saved = gp.hf.load(tmp_path / "saved", **options)
    assert torch.equal(generated_logits(saved, inputs), generated_logits(quantized, inputs))


@pytest.mark.full
def test_qwen_3_5_keeps_its_tower_only_with_the_class_for_images(tmp_path):
    stock = stock_model("qwen3_5")
    stock.save_pretrained(tmp_path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path, quantization_config=gp.hf.GlowplugConfig(), dtype=torch.float32
    )
    assert not model.glowplug_report.unsupported
    assert_same_logits(model, stock, prompt("qwen3_5"))

    text_model = gp.hf.load(tmp_path, device="cpu", dtype=torch.float32)
    assert type(text_model).__name__ == "Qwen3_5ForCausalLM"
    assert_same_logits(text_model, stock, PROMPTS)


@pytest.mark.full
@pytest.mark.parametrize("case", MAIN_CASES)
def test_a_second_turn_brings_an_image(case):
    model, stock = pair(case)
    inputs, logits = prompt(case, ["ttttttItt"]), []
    for each in model, stock:
        first = each(input_ids=inputs["input_ids"][:, :4], use_cache=True)
        logits.append(generated_logits(each, inputs, **cache_argument(first)))
    assert error(*logits) < 1e-4


def run_on_rank(group, folder, inputs):
    return generated_logits(load(folder, group), inputs)


@pytest.mark.full
@pytest.mark.parametrize("case", ["gemma4-shared", "qwen3_vl"])
def test_two_ranks_match_stock(case, tmp_path):
    stock, inputs = stock_model(case), prompt(case, ("tItIt", "ttt"))
    stock.save_pretrained(tmp_path)
    for logits in on_ranks(2, run_on_rank, tmp_path, inputs):
        assert error(logits, generated_logits(stock, inputs)) < 1e-4


@pytest.mark.full
@pytest.mark.parametrize("case", ["gemma3", "qwen3_vl"])
def test_under_torch_compile(case):
    model, stock = pair(case)
    inputs = prompt(case)
    model.compile(backend="eager")
    assert error(prompt_logits(model, inputs), prompt_logits(stock, inputs)) < 1e-4


@pytest.mark.full
@pytest.mark.parametrize("case", [*MAIN_CASES, "gemma4-shared", "llava"])
def test_continuous_batching_of_text(case):
    model, stock = pair(case)
    prompts = [list(range(2, 14)), [5, 9, 4]]
    config = transformers.GenerationConfig(max_new_tokens=6, eos_token_id=-1, do_sample=False)
    results = model.generate_batch(prompts, config, progress_bar=False)
    for ids, result in zip(prompts, results.values(), strict=True):
        expected = stock.generate(torch.tensor([ids]), max_new_tokens=6)[0, len(ids) :]
        assert result.generated_tokens == expected.tolist()
