"""Join a streamed answer into a whole one. Both are in OpenAI's format."""

import json
from collections.abc import AsyncIterable
from typing import Any


class StreamError(Exception):
    """The stream has ended with an error."""


async def join_stream(events: AsyncIterable[str]) -> dict[str, Any]:
    """Return the completion that server-sent events spell out, for a chat or for a prompt."""
    chunks = []
    async for text in events:
        # `splitlines` would also split at characters that JSON leaves unescaped.
        for event in filter(None, text.split("\n\n")):
            chunk = json.loads(event.removeprefix("data: "))
            if "error" in chunk:
                raise StreamError(chunk["error"])
            chunks.append(chunk)

    last = chunks[-1]
    pieces = [piece for chunk in chunks for piece in chunk["choices"]]
    choice = {"index": 0, "finish_reason": pieces[-1]["finish_reason"]}
    if last["object"] == "text_completion":
        choice["text"] = "".join(piece["text"] for piece in pieces)
    else:
        choice["message"] = _join_message([piece["delta"] for piece in pieces])
    return last | {"object": last["object"].removesuffix(".chunk"), "choices": [choice]}


def _join_message(deltas: list[dict[str, Any]]) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant"}
    message["content"] = "".join(delta.get("content", "") for delta in deltas)
    if reasoning := "".join(delta.get("reasoning_content", "") for delta in deltas):
        message["reasoning_content"] = reasoning
    # transformers sends each call in one piece.
    if calls := [call for delta in deltas for call in delta.get("tool_calls", ())]:
        message["tool_calls"] = [
            {name: value for name, value in call.items() if name != "index"} for call in calls
        ]
    return message
