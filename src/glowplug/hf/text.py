"""Text in and out, for `glowplug generate`."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, TextStreamer

from glowplug.hf.hub import find_folder

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "spiece.model")


def load_tokenizer(model: str) -> Any:
    folder, repo = find_folder(model)
    # Without any, transformers makes up a tokenizer that knows no words.
    if not repo and not any(os.path.isfile(folder / name) for name in _VOCABULARIES):
        raise ValueError(f"{folder} has no tokenizer, such as {_VOCABULARIES[0]}")
    try:
        return AutoTokenizer.from_pretrained(repo or folder, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"cannot load the tokenizer of {model}: {error!s:.300}") from error


def encode(tokenizer: Any, prompt: str, chat: bool) -> Tensor:
    try:
        prompt.encode()
    except UnicodeError:
        raise ValueError("the prompt is not valid UTF-8") from None
    if chat and not tokenizer.chat_template:
        raise ValueError("--chat needs a chat template, and the model has none")
    if chat:
        turn = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    if not (ids := tokenizer(prompt, add_special_tokens=not chat)["input_ids"]):
        raise ValueError("the prompt is empty")
    return torch.tensor([ids])


class TokenClock(TextStreamer):
    """Shows the new text as it comes, and times its tokens."""

    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._show = show
        self._times: list[float] = []

    def put(self, value: Tensor) -> None:
        self._times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text)

    @property
    def first_token_seconds(self) -> float:
        """The first call of `put` is for the prompt."""
        return self._times[1] - self._times[0]

    @property
    def tokens_per_second(self) -> float | None:
        later = len(self._times) - 2
        return later / (self._times[-1] - self._times[1]) if later else None
