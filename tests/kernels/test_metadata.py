"""Lengths, offsets, page ids, slots and expert ids stay on the device, so they may be anything.

The interpreter and the simulator refuse every access outside a launch's tensors.
"""

import pytest
import torch

import glowplug as gp
from tests.support import Batch, assert_rows_close

backends = pytest.mark.parametrize("backend", ["triton", "torch"])


@backends
@pytest.mark.parametrize("filler", [-1, 0])
@pytest.mark.parametrize(
    "sequences",
    [
        [(1, 600), (1, 9)],
        [(0, 0), (0, 3), (5, 600), (2, 2)],
        [(0, 0), (70, 90), (1, 600), (30, 30)],
    ],
    ids=["decode", "verify", "prefill"],
)
def test_offsets_may_be_padded_as_engines_pad_them(device, backend, sequences, filler):
    layer = gp.PagedAttention(4, 2, 64, device=device, backend=backend)
    batch = Batch.make(layer.spec, [*sequences, *[(0, 0)] * 6], padding=3)
    expected = batch.expected(layer)
    batch.cu_seqlens_q[len(sequences) + 1 :] = filler
    out = layer(*batch.on(device), max_query_len=max(new for new, _ in sequences))
    assert_rows_close(out, expected)
    assert not out[-3:].any()
    assert torch.equal(batch.expected(layer), expected)
