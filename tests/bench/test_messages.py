"""What a worker process and its parent say to each other."""

import math

import msgspec
import pytest

from glowplug.bench import messages


@pytest.mark.parametrize(
    "message",
    [
        messages.Request("check", {"case": {"tokens": 1}}),
        messages.Value({"error": math.inf, "reason": "two\nlines, and half a pair: \udcff"}),
        messages.Done(),
        messages.Done("no file \udcff"),
        messages.Running("a layer", ["gemm"]),
        messages.AsyncLaunch("gemm"),
        messages.Fault("hang"),
    ],
    ids=lambda message: type(message).__name__,
)
def test_a_message_takes_one_line_and_arrives_unchanged(message):
    line = messages.encode(message)
    assert line.index(b"\n") == len(line) - 1
    assert messages.decode(line) == message


def test_a_malformed_message_is_refused():
    with pytest.raises(msgspec.ValidationError, match="description"):
        messages.decode(b'{"type": "Fault"}\n')
