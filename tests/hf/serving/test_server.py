"""`glowplug serve`, with the real `openai` client."""

import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

import glowplug as gp
from tests.hf.real import smol_folder
from tests.hf.serving.support import (
    generated_answer,
    openai,
    save_tiny_chat_model,
    serving,
    streamed_answer,
)
from tests.hf.support import transformers

# The client calls `/v1/completions` deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
full = pytest.mark.full
ON_CPU = "--device", "cpu", "--dtype", "float32", "--cache-tokens", "4096"


@pytest.fixture(scope="module")
def tiny_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    stock, tokenizer = save_tiny_chat_model(folder)
    # Neither process may run a folder's code.
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("raise SystemExit('the code of the folder has run')")
    with serving(folder, tmp_path_factory.mktemp("log") / "log", *ON_CPU) as served:
        client = served.client()

        def check_greedy_answer(question="w5 w6 w7", **options):
            found = "".join(
                streamed_answer(client, served.model, question, max_tokens=6, **options)
            )
            assert found.split() == generated_answer(stock, tokenizer, question, 6).split()

        yield served, client, check_greedy_answer


@full
def test_each_request_samples_in_its_own_way(tiny_server):
    served, client, check_greedy_answer = tiny_server

    def sample(_):
        return "".join(streamed_answer(client, served.model, "w5", max_tokens=9, temperature=2))

    with ThreadPoolExecutor(4) as pool:
        samples = pool.map(sample, range(4))
        check_greedy_answer(temperature=0)
        assert len(set(samples)) == 4
    # The model's default is greedy.
    check_greedy_answer()
    check_greedy_answer(temperature=2, top_p=0)
    check_greedy_answer(temperature=1e-30)


@full
def test_the_other_endpoints_answer(tiny_server):
    served, client, _ = tiny_server
    assert [model.id for model in client.models.list()] == [served.model]
    completion = client.completions.create(model=served.model, prompt="w3 w4", max_tokens=4)
    assert len(completion.choices[0].text.split()) == 4
    response = client.responses.create(model=served.model, input="w3 w4", max_output_tokens=4)
    assert response.output_text.split() == completion.choices[0].text.split()
    # An answer ends with the model's context.
    long = client.completions.create(model=served.model, prompt="w3 " * 120, max_tokens=500)
    assert (long.usage.completion_tokens, long.choices[0].finish_reason) == (8, "length")
    chat = client.chat.completions.create(
        model=served.model, messages=[{"role": "user", "content": "w3 w4"}], max_completion_tokens=4
    )
    assert chat.choices[0].message.content == completion.choices[0].text


@full
def test_an_answer_ends_before_its_stop_string(tiny_server):
    served, client, check_greedy_answer = tiny_server
    options = {"model": served.model, "max_tokens": 40}
    whole = client.completions.create(prompt="w5 w6", **options).choices[0].text
    # It begins within one token, and ends within the next.
    words = whole.split()
    stop = f"{words[3][-1]} {words[4][:2]}"
    expected = whole.partition(stop)[0]
    num_tokens = len((expected + stop).split())
    assert 0 < num_tokens <= 5

    completion = client.completions.create(prompt="w5 w6", stop=stop, **options)
    messages = [{"role": "user", "content": "w5 w6"}]
    chat = client.chat.completions.create(messages=messages, stop=["never", stop], **options)
    assert (completion.choices[0].text, chat.choices[0].message.content) == (expected, expected)
    for answer in completion, chat:
        assert answer.choices[0].finish_reason == "stop"
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (2, num_tokens)
    assert "".join(streamed_answer(client, question="w5 w6", stop=stop, **options)) == expected

    # What was held back comes out when the answer ends in another way.
    choice = client.completions.create(prompt="w5 w6", stop=words[-1] + "!", **options).choices[0]
    assert (choice.text, choice.finish_reason) == (whole, "length")
    check_greedy_answer()


@full
def test_clients_that_leave_or_share_an_id_do_not_disturb_others(tiny_server):
    served, client, check_greedy_answer = tiny_server
    options = {"model": served.model, "prompt": "w3", "extra_headers": {"x-request-id": "same"}}
    with client.completions.create(stream=True, **options) as stream:
        next(iter(stream))

    def count_tokens(limit):
        answer = client.completions.create(max_tokens=limit, timeout=60, **options)
        return answer.usage.completion_tokens

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(count_tokens, [30, 20, 10])) == [30, 20, 10]
    check_greedy_answer()


@full
def test_tied_tokens_a_small_cache_and_no_chat_template(tmp_path):
    save_tiny_chat_model(tmp_path, max_position_embeddings=2048, tie_word_embeddings=False)
    (tmp_path / "chat_template.jinja").unlink()
    weights = load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"].zero_()
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    flags = "--device", "cpu", "--cache-tokens", "1024", "--max-tokens", "128"
    with serving(tmp_path, tmp_path / "log", *flags) as served:
        client, options = served.client(), {"model": served.model, "max_tokens": 6}
        with pytest.raises(openai.BadRequestError, match="chat_template"):
            streamed_answer(client, question="w5", **options)
        with pytest.raises(openai.BadRequestError, match="1500 tokens") as refused:
            client.completions.create(prompt="w3 " * 1500, stream=True, **options)
        max_len = int(refused.value.message.partition("at most ")[2].split()[0])
        # The longest request fits. Of equally good tokens, it gets the first.
        answer = client.completions.create(prompt="w3 " * (max_len - 6), timeout=120, **options)
        assert answer.choices[0].text.split() == ["w0"] * 6


@full
def test_no_request_loads_or_unloads_a_model(tiny_server, tmp_path):
    served, client, check_greedy_answer = tiny_server
    save_tiny_chat_model(tmp_path)
    processes, other = served.processes(), str(tmp_path)
    with pytest.raises(openai.BadRequestError, match="pinned"):
        streamed_answer(client, other, "w5")
    with pytest.raises(openai.BadRequestError, match="pinned"):
        client.completions.create(model=other, prompt="w5")
    with pytest.raises(openai.BadRequestError, match="pinned"):
        client.responses.create(model=other, input="w5")
    root = str(client.base_url).removesuffix("/v1/")
    for path in "/load_model", "/reset", "/v1/audio/transcriptions", "/v1/systemone":
        with pytest.raises(openai.NotFoundError):
            client.post(root + path, body={"model": other}, cast_to=object)
    assert client.get(root + "/health", cast_to=object) == {"status": "ok"}
    check_greedy_answer()
    assert served.processes() == processes


@full
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": "w3 " * 128}, "128 tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 1, "top_p": 7}, "top_p"),
        ({"max_tokens": -3}, "max_"),
        ({"frequency_penalty": 1}, "frequency_penalty"),
        ({"prompt": None}, "needs the field prompt"),
    ],
)
def test_a_bad_request_is_refused_and_the_server_goes_on(tiny_server, options, message, stream):
    served, client, check_greedy_answer = tiny_server
    options = {"model": served.model, "prompt": "w3", "max_tokens": 2, "stream": stream} | options
    with pytest.raises(openai.BadRequestError) as refused:
        list(client.completions.create(**options))
    assert message in str(refused.value.body)
    check_greedy_answer()


@full
def test_ctrl_c_stops_the_server(tiny_server):
    served, _, check_greedy_answer = tiny_server
    check_greedy_answer()
    # A terminal sends it to the whole group.
    os.killpg(served.process.pid, signal.SIGINT)
    assert served.wait_until_gone() == 0
    assert served.log.endswith("Stopped.\n")
    assert "Traceback" not in served.log


@full
def test_sigterm_while_the_model_loads_leaves_no_process(tmp_path):
    save_tiny_chat_model(tmp_path)
    hold_up = "import time, glowplug.hf; glowplug.hf.load = lambda *a, **k: time.sleep(600)"
    command = f"{hold_up}; from glowplug.cli import main; main()"
    with serving(tmp_path, tmp_path / "log", *ON_CPU, command=command) as served:
        served.wait_for(lambda: "Loading and" in served.log)
        if hasattr(transformers.ContinuousBatchingConfig, "page_size"):
            served.wait_for(lambda: "spawn_main" in str(served.processes()))
        served.process.terminate()
        assert served.wait_until_gone() == 130
        assert served.log.endswith("Interrupted.\n")


@full
def test_the_server_exits_when_the_model_fails(tmp_path):
    save_tiny_chat_model(tmp_path)
    # Sampling from NaN raises, in the batching thread.
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.norm.weight"] *= float("nan")
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with serving(tmp_path, tmp_path / "log", *ON_CPU) as served:
        with pytest.raises(openai.APIError):
            streamed_answer(served.client(), served.model, "w5")
        assert served.wait_until_gone() == 1
        assert served.log.endswith("error: the model has stopped, with the error above\n")


@full
def test_a_model_that_cannot_be_served_gives_one_line(tmp_path):
    save_tiny_chat_model(tmp_path, "diffllama")
    with serving(tmp_path, tmp_path / "log", *ON_CPU) as served:
        assert served.wait_until_gone() == 2
        assert served.log.splitlines()[-1].startswith(f"error: cannot serve {tmp_path}")
        assert "Traceback" not in served.log


QUESTIONS = [
    "What is the capital of France?",
    "Name three colours.",
    "Write a haiku about rain.",
    "What is 12 times 12?",
    "Explain gravity in one sentence.",
    "Translate 'good morning' into Spanish.",
    "Who wrote Hamlet, and what is it about?",
    "Give me a Python function that adds two numbers.",
]


@full
def test_smollm2_streams_the_answers_of_generate_to_eight_clients(tmp_path):
    folder = smol_folder()
    with serving(folder, tmp_path / "log", *ON_CPU) as served:
        client = served.client()

        def ask(question):
            return streamed_answer(client, served.model, question, max_tokens=16, temperature=0)

        with ThreadPoolExecutor(len(QUESTIONS)) as pool:
            answers = list(pool.map(ask, QUESTIONS))
        served.process.terminate()
        assert served.wait_until_gone() == 0
        assert served.log.endswith("Stopped.\n")

    model = gp.hf.load(folder, device="cpu", dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = [generated_answer(model, tokenizer, question, 16) for question in QUESTIONS]
    assert ["".join(pieces) for pieces in answers] == expected
    assert "Paris" in expected[0]
    assert all(sum(map(bool, pieces)) > 1 for pieces in answers)


def test_a_busy_port_is_refused_before_anything_loads(glowplug):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        status, _, err = glowplug("serve", "unread", "--port", port)
    message = f"error: cannot listen on 127.0.0.1, port {port}: Address already in use\n"
    assert (status, err) == (1, message)


def test_a_missing_package_is_named(glowplug, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    status, _, err = glowplug("serve", "unread", "--port", 0)
    assert (status, err) == (1, "error: serving needs uvicorn: pip install 'glowplug[serve]'\n")


@pytest.mark.parametrize(
    "flags", [("--port", 65536), ("--max-seqs", 0), ("--device", "meta"), ("--method", "best")]
)
def test_bad_flags_are_refused(glowplug, flags):
    status, _, err = glowplug("serve", "unread", *flags)
    assert (status, "Loading" in err) == (2, False)


def test_a_newer_transformers_is_refused(glowplug, monkeypatch, tmp_path):
    from glowplug.hf.batching import versions

    monkeypatch.setattr(versions.transformers, "__version__", "5.28.0")
    monkeypatch.delenv(versions.VARIABLE, raising=False)
    status, _, err = glowplug("serve", tmp_path, "--port", 0)
    assert (status, versions.VARIABLE in err) == (1, True)
