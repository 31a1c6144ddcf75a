"""End an answer at a stop string, which transformers' continuous batching does not know."""

import asyncio
from collections.abc import Sequence
from typing import Any


class StopFinder:
    """Passes a text on piece by piece, up to the first stop string that it completes."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = stop_strings
        self._held = ""
        self.has_stopped = False

    def feed(self, piece: str) -> str:
        """Return the new text that cannot be part of a stop string."""
        text = self._held + piece
        matches = [
            (start + len(stop), start)
            for stop in self._stop_strings
            if (start := text.find(stop)) >= 0
        ]
        if matches:
            _, start = min(matches)
            self._held, self.has_stopped = "", True
            return text[:start]
        start = 0
        while not any(stop.startswith(text[start:]) for stop in self._stop_strings):
            start += 1
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        """Return what was held back because it may have begun a stop string."""
        held, self._held = self._held, ""
        return held


class StoppingStreamer:
    """Stands in for a streamer of the server, and filters what that puts into its queue.

    The answer comes as plain strings. Reasoning, tool calls and errors have classes of their own,
    and None ends the stream.
    """

    def __init__(self, queue: asyncio.Queue[Any], streamer: Any, stop: Sequence[str]) -> None:
        self._streamer = streamer
        self._finder = StopFinder(stop)
        self._tokens_at_stop: int | None = None
        self._pass_on = queue.put_nowait
        queue.put_nowait = self._put  # type: ignore[method-assign]

    @property
    def total_tokens(self) -> int:
        """The tokens that come before the cancellation takes effect do not count."""
        return int(self._tokens_at_stop or self._streamer.total_tokens)

    def cancel(self) -> None:
        self._streamer.cancel()

    def _put(self, item: Any) -> None:
        if self._finder.has_stopped:
            return
        is_answer = type(item) is str
        if text := self._finder.feed(item) if is_answer else self._finder.flush():
            self._pass_on(text)
        if not is_answer:
            self._pass_on(item)
        elif self._finder.has_stopped:
            self._tokens_at_stop = self._streamer.total_tokens
            self._pass_on(None)
            self.cancel()
