"""The values of Gated DeltaNet's kernels."""

from dataclasses import replace

import pytest
import torch

from glowplug.ops.delta_net import DeltaNetSpec
from tests.delta_net import check_call, cut, indices, layer_of, on_device, ragged_call
from tests.support import BF16, FP16

pytestmark = pytest.mark.kernel

# In a small head, a result is often a near cancellation, which bfloat16 would leave inexact.
SMALL = DeltaNetSpec(2, 4, 16, 32, dtype=FP16)
ONE_HEAD = DeltaNetSpec(1, 1, 16, 32, dtype=FP16)
TINY = DeltaNetSpec(2, 2, 8, 8, conv_size=2, dtype=FP16)
QWEN = DeltaNetSpec(1, 2, 128, 128)
RAGGED = DeltaNetSpec(1, 3, 24, 72, conv_size=3, eps=0.01, dtype=FP16)


def kernels(launched):
    return [binary.kernel.name for binary in launched]


@pytest.mark.variants
@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        pytest.param("sm90", BF16, marks=pytest.mark.simulated),
        pytest.param("sm120", FP16, marks=pytest.mark.full),
        pytest.param("sm120", BF16, marks=pytest.mark.full),
        pytest.param("sm90", FP16, marks=pytest.mark.full),
        pytest.param("sm89", BF16, marks=pytest.mark.full),
        pytest.param("sm121", BF16, marks=pytest.mark.full),
    ],
)
def test_heads_of_the_published_size(device, launched, target, dtype):
    spec = replace(QWEN, dtype=dtype)
    check_call(layer_of(spec, device, "triton"), ragged_call(spec, [2, 65]))
    parts = "convolve", "prepare", "scan", "norm", "step"
    assert kernels(launched) == [f"delta_{part}" for part in parts]


@pytest.mark.simulated
def test_decode_is_one_launch(device, launched):
    # The last two rows are a graph's padding.
    call = ragged_call(SMALL, [1, 1, 1, 1], slots=indices([3, 0, -1, -1]))
    out = check_call(layer_of(SMALL, device, "triton"), call, tolerance=5e-3)
    assert not out[2:].any()
    assert kernels(launched) == ["delta_step"]


@pytest.mark.parametrize(
    ("spec", "lengths"),
    [
        (ONE_HEAD, [8, 9, 0, 63, 64, 65]),
        pytest.param(SMALL, [2, 129, 3, 1, 128], marks=pytest.mark.full),
        pytest.param(RAGGED, [1, 66], marks=pytest.mark.slow),
        pytest.param(TINY, [5, 20], marks=pytest.mark.full),
        pytest.param(DeltaNetSpec(1, 1, 64, 128, conv_size=7), [3, 70], marks=pytest.mark.full),
    ],
    ids=str,
)
def test_lengths_at_the_edges_of_chunks(device, spec, lengths):
    check_call(layer_of(spec, device, "triton"), ragged_call(spec, lengths, before=2, after=19))


def test_skipped_sequences_and_other_slots(device):
    call = ragged_call(
        ONE_HEAD,
        [20, 1, 20, 1, 20, 1],
        slots=indices([0, 1, 2, 3, -1, 7]),
        new_slots=indices([5, 6, -1, 2**30, 4, 4]),
    )
    for each in call.inputs:
        each[42:] = torch.nan
    call.history[4] = 1
    out = layer_of(ONE_HEAD, device, "triton")(*on_device(call, device))
    assert not out[42:].any()
    call.z[42:] = 0
    check_call(layer_of(ONE_HEAD, device, "triton"), call)


@pytest.mark.slow
@pytest.mark.parametrize("a_log", [-12.0, 6.0])
def test_a_repeated_token_with_no_decay_or_a_total_one(device, a_log):
    """Equal keys make the triangular system as hard as it gets."""
    call = ragged_call(ONE_HEAD, [130])
    call.k[:], call.b[:], call.a_log[:] = call.k[0].clone(), 6.0, a_log
    call.q.copy_(call.k + 0.1 * call.q)
    call.conv[:16] = call.conv[16:32]
    check_call(layer_of(ONE_HEAD, device, "triton"), call)


@pytest.mark.slow
def test_inputs_and_states_that_are_strided_or_unaligned(device):
    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    def prepare(call):
        # As Qwen3-Next's projections give them.
        q, k, v = torch.cat([call.q, call.k, call.v], 2).split(SMALL.input_widths()[:3], 2)
        b, a = torch.stack([call.b, call.a], 3).unbind(3)
        names = "z", "conv", "a_log", "norm", "history", "state", "slots"
        unaligned = {name: shifted(getattr(call, name)) for name in names}
        return call._replace(q=q, k=k, v=v, b=b, a=a, **unaligned)

    check_call(layer_of(SMALL, device, "triton"), ragged_call(SMALL, [10, 1]), prepare=prepare)


@pytest.mark.slow
@pytest.mark.may_race
@pytest.mark.parametrize("offsets", [[0, 20, 0, 0], [-5, 2**31 - 1, 3, 10], [30, 1, 15, -(2**31)]])
def test_no_offsets_lead_outside_the_tensors(device, offsets):
    """The interpreter and the simulator check every address."""
    call = ragged_call(ONE_HEAD, [10, 10, 1], cu_seqlens_q=indices(offsets), max_query_len=21)
    layer_of(ONE_HEAD, device, "triton")(*on_device(call, device))


@pytest.mark.slow
def test_batch_invariant_bits_are_those_of_decode(device):
    spec = replace(ONE_HEAD, batch_invariant=True)
    layer, call = layer_of(spec, device, "triton"), ragged_call(spec, [12])
    whole = check_call(layer, call)
    in_parts = on_device(call, device)
    parts = [layer(*cut(in_parts, *ends)) for ends in ((0, 1), (1, 11), (11, 12))]
    assert torch.cat(parts).equal(whole)
