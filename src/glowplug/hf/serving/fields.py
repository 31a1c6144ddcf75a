"""Sort the fields of a request: each takes effect, has no bearing on the answer, or is refused.

transformers' server would ignore many of them in silence.
"""

import inspect
import json
from typing import Any

from transformers import PreTrainedTokenizerBase

# transformers' handlers act on these.
_PASSED_ON = (
    *("model", "messages", "prompt", "input", "instructions", "tools", "chat_template_kwargs"),
    *("stream", "stream_options", "seed"),
)
# A later one of the same meaning wins.
_SETTINGS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "stop_strings": "stop",
    "stop": "stop",
    "max_new_tokens": "max_tokens",
    "max_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "do_sample": "do_sample",
}
_WITHOUT_BEARING = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
    *("transformers_version", "_from_model_config", "bos_token_id", "pad_token_id"),
)
# These are taken only with the value that asks for nothing.
_NEUTRAL_VALUES = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "logprobs": False,
    "top_logprobs": 0,
    "logit_bias": {},
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "response_format": {"type": "text"},
    "text": {"format": {"type": "text"}},
    "modalities": ["text"],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "background": False,
    "include": [],
    "truncation": "disabled",
}
_TYPES = {
    **dict.fromkeys(("model", "prompt", "instructions", "generation_config"), str),
    **dict.fromkeys(("chat_template_kwargs", "stream_options"), dict),
    **dict.fromkeys(("messages", "tools"), list),
    **dict.fromkeys(("stream", "do_sample"), bool),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
# `chat_template_kwargs` is for a template's variables. These would reach the tokenizer.
_TOKENIZER_OPTIONS = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}
_TOKENIZER_OPTIONS -= {"documents"}


def sort_fields(body: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the fields for transformers' handler, and the settings for generating.

    Raises:
        ValueError: A field is malformed, or asks for what the server cannot do.
    """
    fields = _typed(body)
    fields = _typed(_read_generation_config(fields.pop("generation_config", "{}"))) | fields
    if fields.get("tool_choice") == "none":
        del fields["tool_choice"]
        fields.pop("tools", None)
    for name, value in fields.items():
        if name in _NEUTRAL_VALUES:
            if value != _NEUTRAL_VALUES[name]:
                neutral = json.dumps(_NEUTRAL_VALUES[name])
                raise ValueError(f"this server does not support {name}, other than {neutral}")
        elif name not in (*_PASSED_ON, *_SETTINGS, *_WITHOUT_BEARING):
            raise ValueError(f"this server does not support the field {name!r:.60}")

    passed_on = {name: fields[name] for name in _PASSED_ON if name in fields}
    # Some releases stream on one route unless they are told not to.
    passed_on.setdefault("stream", False)
    settings = {meaning: fields[name] for name, meaning in _SETTINGS.items() if name in fields}
    return _with_checked_prompt(passed_on), settings


def _with_checked_prompt(fields: dict[str, Any]) -> dict[str, Any]:
    """Check all that goes to the chat template and the tokenizer."""
    try:
        json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeError:
        raise ValueError("the request's text has half of a surrogate pair") from None
    if not all(isinstance(tool, dict) for tool in fields.get("tools", ())):
        raise ValueError("tools must be a list of objects")
    if options := _TOKENIZER_OPTIONS.intersection(fields.get("chat_template_kwargs", ())):
        raise ValueError(f"chat_template_kwargs cannot set {min(options)}")
    if "messages" in fields:
        fields = fields | {"messages": list(map(_checked_message, fields["messages"]))}
    if isinstance(fields.get("input"), list):
        fields = fields | {"input": list(map(_checked_item, fields["input"]))}
    return fields


def _typed(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that are not null."""
    for name, kind in _TYPES.items():
        if not isinstance(fields.get(name), kind | None):
            raise ValueError(f"{name} must be a {kind.__name__}, got {fields[name]!r:.60}")
    return {name: value for name, value in fields.items() if value is not None}


def _read_generation_config(text: str) -> dict[str, Any]:
    """transformers' own clients send their settings as JSON within this field."""
    try:
        config = json.loads(text)
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise ValueError(f"generation_config must hold a JSON object, got {text!r:.60}")
    return config


def _checked_item(item: Any) -> dict[str, Any]:
    """Besides messages, a response's input may list bare parts, tool calls and their outputs."""
    if not isinstance(item, dict) or "role" in item or "type" not in item:
        return _checked_message(item)
    if str(item["type"]).startswith("input_"):
        _check_text([item])
    return item


def _checked_message(message: Any) -> dict[str, Any]:
    """Return the message without its null fields, on which some releases fail."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"a message must be an object with a role, got {message!r:.60}")
    if not isinstance(message.get("content"), str | None):
        _check_text(message["content"])
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or not all(map(_is_tool_call, calls)):
        raise ValueError(f"each tool call needs a function with arguments, got {calls!r:.60}")
    return {name: value for name, value in message.items() if value is not None}


def _is_tool_call(call: Any) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    return isinstance(function, dict) and "arguments" in function


def _check_text(parts: Any) -> None:
    if not isinstance(parts, list) or not all(map(_is_text, parts)):
        raise ValueError(f"this server takes only text, got {parts!r:.60}")


def _is_text(part: Any) -> bool:
    is_part = isinstance(part, dict) and part.get("type") in _TEXT_PARTS
    return is_part and isinstance(part.get("text"), str)
