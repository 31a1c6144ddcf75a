"""The capture and replay of warmup's check, on any GPU. It needs no b12x."""

import pytest
import torch

from glowplug.backends.b12x.trials.graphs import capture_and_replay

pytestmark = pytest.mark.gpu


def test_a_replay_sees_changed_tensors_but_not_changed_host_values():
    x, factors = torch.ones(5, device="cuda"), [2]

    def change_inputs():
        x.fill_(3)
        factors[0] = 100

    assert capture_and_replay(lambda: x * factors[0], change_inputs).tolist() == [6] * 5


def test_a_call_that_raises_leaves_the_stream_usable():
    x, stream = torch.ones(5, device="cuda"), torch.cuda.current_stream()

    def fail():
        x.add_(1)
        raise ValueError("no kernel")

    with pytest.raises(ValueError, match="no kernel"):
        capture_and_replay(fail, x.zero_)
    assert torch.cuda.current_stream() == stream
    assert x.sum().item() == 5
