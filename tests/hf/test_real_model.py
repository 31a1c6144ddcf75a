"""SmolLM2-135M-Instruct: greedy tokens, perplexity and `glowplug generate`."""

import json
import re
import runpy
import shutil
import sys

import pytest
import torch

import glowplug as gp
from tests.hf.real import SMOL, smol_folder
from tests.hf.support import tiny, transformers
from tests.support import ROOT

PROMPTS = "Once upon a time, in a village by the sea,", "Gravity is", "def fibonacci(n):\n    if"
FP8 = "fp8_tensor", "fp8_channel", "fp8_block", "mxfp8"


@pytest.fixture(scope="module")
def smol():
    return smol_folder()


@pytest.fixture(scope="module")
def tokenizer(smol):
    return transformers.AutoTokenizer.from_pretrained(smol, padding_side="left")


@pytest.fixture(scope="module")
def stock(smol):
    return transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)


@pytest.mark.full
def test_32_greedy_tokens_are_stock_transformers_alone_and_in_a_padded_batch(stock, tokenizer):
    model = gp.hf.load(SMOL, dtype=torch.float32, device="cpu")
    assert (len(model.glowplug_report.converted), model.glowplug_report.unsupported) == (240, {})
    for prompts in PROMPTS[:1], PROMPTS:
        batch = tokenizer(list(prompts), padding=True, return_tensors="pt")
        assert batch.attention_mask.all() == (len(prompts) == 1)
        ours, theirs = (
            each.generate(**batch, min_new_tokens=32, max_new_tokens=32, do_sample=False)
            for each in (model, stock)
        )
        assert ours.shape[1] == batch.input_ids.shape[1] + 32
        assert torch.equal(ours, theirs)


@pytest.fixture
def perplexity(smol, monkeypatch, capsys):
    """Run the script, and return each row's figures."""

    def run(*options):
        monkeypatch.setattr(sys, "argv", ["perplexity.py", smol, *map(str, options)])
        runpy.run_path(str(ROOT / "scripts" / "perplexity.py"), run_name="__main__")
        rows = capsys.readouterr().out.splitlines()[2:]
        return [[float(x) for x in re.findall(r"\| (\d+\.\d+)", row)] for row in rows]

    return run


def test_fp8_weights_stay_within_3_percent_on_a_third_of_the_text(perplexity):
    options = "--formats", "fp8_channel", "--activations", "a16", "--tokens", 384
    (base,), (fp8,) = perplexity(*options, "--dtype", "float32")
    assert 10 < base < 30
    assert base != fp8 < 1.03 * base


@pytest.mark.full
def test_each_fp8_format_stays_within_3_percent_on_the_whole_text(perplexity):
    (base,), *rows = perplexity("--formats", *FP8)
    assert [len(row) for row in rows] == [2] * len(FP8)
    assert max(map(max, rows)) < 1.03 * base


@pytest.mark.full
def test_a_search_lowers_the_perplexity_of_both_fp4_formats(perplexity):
    options = "--formats", "nvfp4", "mxfp4", "--activations", "a16", "--method"
    (_, *by_max), (_, *by_search) = (perplexity(*options, method) for method in ("max", "search"))
    assert [new < old for (new,), (old,) in zip(by_search, by_max, strict=True)] == [True, True]


@pytest.mark.parametrize("options", [("--tokens", 1), ("--text", "no such file")])
def test_the_script_refuses_bad_input(perplexity, capsys, options):
    with pytest.raises(SystemExit, match="2"):
        perplexity(*options)
    assert capsys.readouterr().err.startswith("error: ")


def continuation(stock, tokenizer, text, count):
    batch = tokenizer(text, return_tensors="pt")
    output = stock.generate(**batch, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(output[0, batch.input_ids.shape[1] :], skip_special_tokens=True)


def test_the_command_streams_stocks_text_and_then_its_figures(glowplug, stock, tokenizer):
    options = "--prompt", PROMPTS[0], "--max-new-tokens", 5, "--dtype", "float32"
    status, out, err = glowplug("generate", SMOL, *options)
    assert (status, out) == (0, continuation(stock, tokenizer, PROMPTS[0], 5) + "\n")
    figures = r"On cpu: load \S+ s, warmup \S+ s, first token \S+ s, then \S+ tokens/s, 0 late"
    assert re.search(figures, err)


def test_the_command_chats_and_prints_json(glowplug, smol, stock, tokenizer):
    turn = [{"role": "user", "content": "What is the capital of Italy?"}]
    options = "--prompt", turn[0]["content"], "--max-new-tokens", 20, "--dtype", "float32"
    status, out, err = glowplug("generate", smol, *options, "--chat", "--json")
    result = json.loads(out)
    text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    assert (status, result["text"]) == (0, continuation(stock, tokenizer, text, 20))
    assert "Rome" in result["text"]
    assert result["text"] in err
    assert (result["late_compiles"], result["device"]) == (0, "cpu")
    assert result["prompt_tokens"] == len(tokenizer(text).input_ids)
    assert min(result[key] for key in ("load_seconds", "first_token_seconds", "tokens_per_second"))


@pytest.fixture
def folder(tmp_path):
    """A tiny model, whose tokenizer has control characters in every word and no chat template."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {f"\x1b[{i}m\r\x07\u202eé\xa0\u200d\t\n": i for i in range(1, 96)}
    words |= {"hello": 0, "beyond": 96}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="hello"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    tiny("llama", tie_word_embeddings=False).save_pretrained(tmp_path)
    return tmp_path


def test_a_seed_repeats_a_sample(glowplug, folder):
    def sample(seed):
        options = "--temperature", 2, "--seed", seed, "--quantize", "nvfp4", "--max-new-tokens", 8
        return json.loads(glowplug("generate", folder, "--prompt", "hello", *options, "--json")[1])

    assert sample(1)["text"] == sample(1)["text"] != sample(2)["text"]


def test_control_characters_are_spelled_out_on_a_terminal_and_kept_in_json(glowplug, folder):
    command = "generate", folder, "--prompt", "hello", "--max-new-tokens"
    plain, (_, data, progress) = glowplug(*command, 4)[1], glowplug(*command, 1, "--json")
    for shown in plain, progress:
        assert "m\\r\\x07\\u202eé\xa0\u200d\t\n" in shown
        assert not set(shown + data) & set("\x1b\x07\u202e")
    assert "\r" not in plain
    assert json.loads(data)["text"].startswith("\x1b[")
    assert json.loads(data)["tokens_per_second"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--prompt", ""), "the prompt is empty"),
        (("--prompt", "\udcff"), "not valid UTF-8"),
        (("--prompt", "beyond"), "the token 96, which the model lacks"),
        (("--chat",), "needs a chat template"),
        (("--max-new-tokens", 0), "--max-new-tokens must be between 1"),
        (("--max-new-tokens", 2**31 - 1), "--max-new-tokens"),
        (("--temperature", -1), "--temperature must be positive"),
        (("--temperature", "nan"), "--temperature must be positive"),
        (("--temperature", 1e-40), "--temperature"),
        (("--seed", -1), "--seed must be between 0"),
        (("--quantize", "int3"), "int3"),
        (("--dtype", "int8"), "int8"),
        (("--device", "cuda:99"), "there is no cuda:99"),
        (("--device", "meta:0"), "no values"),
        (("--backend", "triton"), "triton"),
    ],
    ids=ascii,
)
def test_bad_input_gets_a_message(glowplug, folder, options, message):
    status, out, err = glowplug("generate", folder, "--prompt", "hello", *options)
    assert (status, out) == (2, "")
    assert message in err.rpartition("error: ")[2]


def test_a_folder_that_lacks_something_gets_a_message(glowplug, folder):
    def error():
        status, out, err = glowplug("generate", folder, "--prompt", "hello")
        assert (status, out) == (2, "")
        return err

    (folder / "model.safetensors").unlink()
    assert "safetensors" in error()
    (folder / "tokenizer.json").write_text("{")
    assert "cannot load the tokenizer" in error()
    (folder / "tokenizer.json").unlink()
    assert "has no tokenizer" in error()
    shutil.rmtree(folder)
    assert "no model folder or hub id" in error()


@pytest.mark.full
def test_an_fp8_head_stays_within_3_percent(perplexity):
    (base,), (fp8,) = perplexity(
        "--formats", "--head-formats", "fp8_channel", "--activations", "a16"
    )
    assert base != fp8 < 1.03 * base


def test_the_command_passes_on_the_method_and_the_patterns(glowplug, folder, monkeypatch):
    load, loaded = gp.hf.load, []

    def load_and_keep(*arguments, **options):
        loaded.append(load(*arguments, **options))
        return loaded[0]

    monkeypatch.setattr(gp.hf, "load", load_and_keep)
    flags = "--quantize", "nvfp4", "--method", "search", "--ignore", "*.up_proj", "--ignore", "*.1"
    assert glowplug("generate", folder, "--prompt", "hello", "--max-new-tokens", 1, *flags)[0] == 0
    first, second = (block.mlp for block in loaded[0].model.layers)
    assert first.down_proj.unpack()["weight"].method == "search"
    assert type(first.up_proj) is type(second.down_proj) is torch.nn.Linear
