"""Tokenize a prompt and stream the reply, for `glowplug generate`."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, TextStreamer

from glowplug.hf.hub import find_folder

_VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "tekken.json",
    "spiece.model",
)


def load_tokenizer(model: str) -> Any:
    """Return the tokenizer of a folder or a hub id, without running any code that comes with it."""
    folder, hub_id = find_folder(model)
    # Without a vocabulary, transformers makes up a tokenizer that knows no words.
    if hub_id is None and not any(os.path.isfile(folder / name) for name in _VOCABULARY_FILES):
        raise ValueError(f"{folder} has no tokenizer, such as {_VOCABULARY_FILES[0]}")
    try:
        return AutoTokenizer.from_pretrained(hub_id or folder, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"cannot load the tokenizer of {model}: {error!s:.300}") from error


def encode(tokenizer: Any, prompt: str, chat: bool) -> Tensor:
    """Return the prompt's token ids as `[1, positions]`. With `chat`, it is a user's message."""
    try:
        prompt.encode()
    except UnicodeError:
        raise ValueError("the prompt is not valid UTF-8") from None
    if chat:
        if not tokenizer.chat_template:
            raise ValueError("--chat needs a chat template, and the model has none")
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    # A chat template writes the special tokens itself.
    token_ids = tokenizer(prompt, add_special_tokens=not chat)["input_ids"]
    if not token_ids:
        raise ValueError("the prompt is empty")
    return torch.tensor([token_ids])


class TokenClock(TextStreamer):
    """A streamer for `generate` that passes new text to `show`, and times the tokens."""

    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._show = show
        # `generate` calls `put` with the prompt first, and then with each new token.
        self._put_times: list[float] = []

    def put(self, value: Tensor) -> None:
        self._put_times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text)

    @property
    def first_token_seconds(self) -> float:
        prompt_time, first_token_time = self._put_times[:2]
        return first_token_time - prompt_time

    @property
    def tokens_per_second(self) -> float | None:
        """The rate of decoding after the first token, or None if there was only one."""
        token_times = self._put_times[1:]
        if len(token_times) == 1:
            return None
        return (len(token_times) - 1) / (token_times[-1] - token_times[0])
