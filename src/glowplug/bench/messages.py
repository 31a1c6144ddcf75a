"""What a worker process and its parent say to each other: lines of JSON on one socket.

The parent sends a `Request`. The worker answers with any number of `Value`s and then `Done`. In
between it says what it is running, so that the parent knows what to blame if the process dies.
"""

import json
from typing import Any

import msgspec


class Message(msgspec.Struct, tag=True):
    """On the socket, the field `type` holds the name of the subclass."""


class Request(Message):
    """Call a method of the worker's service."""

    method: str
    arguments: dict[str, Any]


class Value(Message):
    """What the method returned, or one thing that it yielded."""

    value: Any


class Done(Message):
    """The call has ended, with an exception if there is an `error`.

    A new worker also sends one to say that it is ready.
    """

    error: str | None = None


class Running(Message):
    """A fault from now on is due to the work `name`, which launches the binaries in `variants`."""

    name: str | None = None
    variants: list[str] = msgspec.field(default_factory=list)


class AsyncLaunch(Message):
    """A binary was launched and not waited for, so it is a suspect for any later fault."""

    variant: str


class Fault(Message):
    """The process can do no more work, and is about to exit."""

    description: str


_AnyMessage = Request | Value | Done | Running | AsyncLaunch | Fault


# The text goes through `json`, since msgspec's own encoder turns NaN and infinity into null.
def encode(message: Message) -> bytes:
    fields = {"type": type(message).__name__, **msgspec.structs.asdict(message)}
    return json.dumps(fields).encode() + b"\n"


def decode(line: bytes) -> Message:
    return msgspec.convert(json.loads(line), _AnyMessage)
