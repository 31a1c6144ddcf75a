"""Ragged calls of `GatedDeltaNet`, and their check against the reference."""

from dataclasses import asdict
from itertools import accumulate

import torch

import glowplug as gp
from glowplug.ops import OPS
from glowplug.ops.delta_net import DeltaNetCall, random_states, reference
from glowplug.ops.samples import CallSize, RandomTensors
from tests.support import assert_rows_close


def indices(values):
    return torch.tensor(list(values), dtype=torch.int32)


def layer_of(spec, device="cpu", backend="torch"):
    return gp.GatedDeltaNet(**asdict(spec), device=device, backend=backend)


def ragged_call(spec, lengths, *, before=0, after=0, **changes):
    """Sequences with these numbers of tokens, which update their slots in place.

    `before` and `after` count tokens of no sequence. One more slot belongs to no sequence either.
    """
    random = RandomTensors(torch.device("cpu"))
    op, num_slots = OPS["delta_net"], len(lengths) + 1
    call = op.sample_inputs(spec, CallSize(before + sum(lengths) + after), random)
    history, state = random_states(spec, num_slots, random)
    slots = torch.randperm(num_slots)[1:].int()
    call = call._replace(
        history=history,
        state=state,
        slots=slots,
        cu_seqlens_q=indices(accumulate(lengths, initial=before)),
        max_query_len=max(lengths),
        new_slots=changes.get("slots", slots),
    )
    return call._replace(**changes)


def on_device(call, device):
    """Copy the tensors, so that the call's own states stay as they are."""
    copies = (each.to(device, copy=True) if torch.is_tensor(each) else each for each in call)
    return DeltaNetCall._make(copies)


def check_call(layer, call, tolerance=2e-2, prepare=lambda call: call):
    """Compare each head of each token, and of each slot. `prepare` may change the strides."""
    expected, history, state = reference(layer.spec, call)
    moved = prepare(on_device(call, layer.device))
    out = layer(*moved)
    assert out.dtype == layer.dtype
    assert_rows_close(out, expected, tolerance)
    assert moved.history.cpu().equal(history)
    assert_rows_close(moved.state.flatten(2), state.flatten(2), tolerance)
    is_untouched = (state == call.state).flatten(1).all(1)
    assert moved.state.cpu()[is_untouched].equal(state[is_untouched])
    return out


def cut(call, start, end):
    """Return the call of some tokens of a call's only sequence. It shares the states."""
    inputs = {name: getattr(call, name)[start:end] for name in "qkvzba"}
    offsets = indices([0, end - start]).to(call.q.device)
    return call._replace(**inputs, cu_seqlens_q=offsets, max_query_len=end - start)
