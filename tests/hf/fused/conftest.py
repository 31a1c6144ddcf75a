import pytest

from glowplug.decoder import DecoderBlock


@pytest.fixture
def block_calls(monkeypatch):
    """Make models on a CPU use their `DecoderBlock`s, which then compute in plain torch.

    Gives the attention layer of each block that has run so far.
    """
    calls, forward = [], DecoderBlock.forward

    def record(self, *arguments):
        calls.append(self.attention)
        return forward(self, *arguments)

    monkeypatch.setattr(DecoderBlock, "why_unfused", lambda self: None)
    monkeypatch.setattr(DecoderBlock, "forward", record)
    return calls
