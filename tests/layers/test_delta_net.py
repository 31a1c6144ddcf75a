"""`GatedDeltaNet` on the torch back end."""

import copy
from dataclasses import replace

import pytest
import torch

import glowplug as gp
from tests.delta_net import check_call, cut, indices, layer_of, on_device, ragged_call

SPEC = gp.DeltaNetSpec(2, 4, 8, 12, conv_size=3, dtype=torch.float32)


@pytest.mark.parametrize("lengths", [[1, 1, 1], [1, 63, 0, 64, 65, 2, 130]], ids=str)
def test_any_mix_of_lengths(lengths):
    check_call(layer_of(SPEC), ragged_call(SPEC, lengths, before=1, after=2), tolerance=1e-3)


@pytest.mark.parametrize("slots", [[0, 1, -1, 9], [-1, -1, -1, -1]], ids=str)
def test_skipped_sequences_and_other_slots(slots):
    call = ragged_call(SPEC, [5, 1, 3, 1], slots=indices(slots), new_slots=indices([4, -1, 2, 3]))
    check_call(layer_of(SPEC), call, tolerance=1e-3)


def test_nan_in_one_sequence_reaches_no_other():
    call = ragged_call(SPEC, [3, 70, 2], after=1)
    expected = layer_of(SPEC)(*on_device(call, "cpu"))
    for each in call.inputs:
        each[3:73] = each[75] = torch.nan
    out = layer_of(SPEC)(*call)
    assert out[:3].equal(expected[:3])
    assert out[73:].equal(expected[73:])


def test_a_sequence_in_parts():
    layer, call = layer_of(SPEC), ragged_call(SPEC, [80])
    whole = layer(*on_device(call, "cpu"))
    parts = [layer(*cut(call, *ends)) for ends in ((0, 1), (1, 2), (2, 2), (2, 79), (79, 80))]
    torch.testing.assert_close(torch.cat(parts), whole, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("v", lambda v: v[:, :, :-1], r"v must be \[3, 2, 24\]"),
        ("a", lambda a: a[1:], r"a must be \[3, 2, 2\]"),
        ("conv", lambda conv: conv.T, r"conv must be \[80, 3\]"),
        ("a_log", torch.Tensor.half, "a_log must be float32"),
        ("state", lambda state: state[1:], r"state must be \[3, 4, 8, 12\]"),
        ("state", lambda state: state.mT.contiguous().mT, "must be contiguous"),
        ("slots", torch.Tensor.long, "slots must be int32"),
        ("new_slots", lambda slots: slots[1:], r"new_slots must be \[2\]"),
        ("cu_seqlens_q", lambda starts: starts[1:], r"cu_seqlens_q must be \[3\]"),
        ("max_query_len", lambda _: 0, "max_query_len"),
    ],
)
def test_a_bad_argument_changes_nothing(name, change, message):
    call = ragged_call(SPEC, [1, 2])
    history = call.history.clone()
    with pytest.raises((TypeError, ValueError), match=message):
        layer_of(SPEC)(*call._replace(**{name: change(getattr(call, name))}))
    assert call.history.equal(history)


def test_bad_sizes():
    with pytest.raises(ValueError, match="multiple of num_key_heads"):
        gp.GatedDeltaNet(2, 3, 8, 8)
    with pytest.raises(ValueError, match="conv_size"):
        gp.GatedDeltaNet(2, 2, 8, 8, conv_size=1)


def test_it_follows_moves_casts_and_copies():
    layer = copy.deepcopy(layer_of(SPEC, "meta").to("cpu").half())
    assert (layer.device.type, layer.state_dict()) == ("cpu", {})
    check_call(layer, ragged_call(replace(SPEC, dtype=torch.float16), [3]))


def test_there_is_no_backward_pass():
    call = ragged_call(SPEC, [3])
    out = layer_of(SPEC)(*call._replace(norm=call.norm.requires_grad_()))
    assert not call.state.requires_grad
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.slow
def test_it_is_one_node_under_torch_compile():
    layer = layer_of(SPEC)
    layer.compile(fullgraph=True, backend="aot_eager")
    check_call(layer, ragged_call(SPEC, [1, 5]), tolerance=1e-3)
