"""Start `glowplug serve` in a process of its own, on a free port of this machine."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.hf.support import tiny, transformers

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

COMMAND = "from glowplug.cli import main; main()"


def save_tiny_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(96)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_tiny_chat_model(folder, family="llama", **changes):
    tokenizer = save_tiny_tokenizer(folder)
    model = tiny(family, **{"max_position_embeddings": 128} | changes)
    model.save_pretrained(folder)
    return model, tokenizer


class Served:
    def __init__(self, model, log, *flags, command=COMMAND):
        self.model, self._log = str(model), log
        arguments = [sys.executable, "-c", command, "serve", self.model, "--port", "0", *flags]
        with open(log, "w") as file:
            self.process = subprocess.Popen(
                arguments, stdout=file, stderr=file, start_new_session=True
            )

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, condition, seconds=600):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.log
            time.sleep(0.1)

    def client(self):
        """Wait until the server is ready."""
        self.wait_for(lambda: "/v1\n" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        url = self.log.partition(" at http")[2].split()[0]
        assert url.startswith("://127.0.0.1:")
        http_client = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"http{url}", api_key="-", max_retries=0, http_client=http_client
        )

    def processes(self):
        """Return the command line of each living process of the server's session, by its id."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                state, _, _, session, *_ = (folder / "stat").read_text().rpartition(")")[2].split()
                if int(session) == self.process.pid and state != "Z":
                    found[int(folder.name)] = (folder / "cmdline").read_text()
        return found

    def wait_until_gone(self):
        """Return the exit status, once no process is left."""
        status = self.process.wait(120)
        self.wait_for(lambda: not self.processes(), seconds=30)
        return status


@contextmanager
def serving(model, log, *flags, **options):
    served = Served(model, log, *flags, **options)
    try:
        yield served
    finally:
        with suppress(ProcessLookupError):
            os.killpg(served.process.pid, signal.SIGKILL)
        served.process.wait()


def streamed_answer(client, model, question, **options):
    messages = [{"role": "user", "content": question}]
    chunks = client.chat.completions.create(model=model, messages=messages, stream=True, **options)
    return [chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices]


def generated_answer(model, tokenizer, question, max_new_tokens):
    messages = [{"role": "user", "content": question}]
    batch = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    ids = batch["input_ids"].to(model.device)
    output = model.generate(
        ids, attention_mask=ids.new_ones(ids.shape), max_new_tokens=max_new_tokens, do_sample=False
    )
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
