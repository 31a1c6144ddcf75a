"""The log-sum-exp that the attention kernels store when they are asked to."""

import pytest
import torch

from tests.backends.triton.test_attention import FEATURES, attention
from tests.support import Batch, assert_lse_close, assert_rows_close

pytestmark = pytest.mark.kernel

# Each batch is its sequences, as (new tokens, length), and the kernels that it launches.
BATCHES = {
    "decode": ([(1, 17), (1, 0), (0, 7)], ["attention"]),
    "split": ([(1, 520), (1, 3), (1, 0)], ["attention", "merge_splits"]),
    "verify": ([(7, 520), (5, 2)], ["attention", "merge_splits"]),
    "prefill": ([(70, 60)], ["attention"]),
    "mixed": ([(40, 200), (1, 520), (1, 9)], ["attention", "attention", "merge_splits"]),
}
QUICK = [("plain", "split"), ("plain", "prefill"), ("all", "decode"), ("sinks", "verify")]


def lse_case(feature, name):
    marks = [] if (feature, name) in QUICK else [pytest.mark.full]
    return pytest.param(feature, name, marks=marks)


@pytest.mark.parametrize(
    ("feature", "name"),
    [lse_case(feature, name) for feature in ("plain", *FEATURES) for name in BATCHES],
)
@pytest.mark.triton_version
def test_every_path_gives_the_references_lse(device, launched, feature, name):
    layer = attention(device, 4, 1, **FEATURES.get(feature, {}))
    sequences, kernels = BATCHES[name]
    batch = Batch.make(layer.spec, sequences, padding=3)
    # One padding token before the first sequence, and two after the last.
    batch.cu_seqlens_q += 1
    inputs = *batch.on(device), max(new for new, _ in sequences)
    out, lse = layer.selection.plan.run_with_lse(layer._buffers, *inputs)
    expected_out, expected_lse = batch.expected_with_lse(layer)
    assert_rows_close(out, expected_out)
    assert_lse_close(lse, expected_lse)
    assert (lse[[0, -2, -1]] == -torch.inf).all()
    # A window this short is never split.
    if layer.spec.window is None:
        assert [binary.kernel.name for binary in launched] == kernels


@pytest.mark.full
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"),
    [(2, 2, 256, None), (14, 2, 80, 600), (71, 1, 64, None)],
)
def test_other_shapes_change_neither_the_result_nor_the_binaries(
    device, launched, heads, kv_heads, head_dim, window
):
    layer = attention(device, heads, kv_heads, head_dim, window=window)
    plan = layer.selection.plan
    batch = Batch.make(layer.spec, [(1, 900), (20, 33), (2, 640)], padding=300 // heads)
    inputs = *batch.on(device), 20
    plain = layer(*inputs)
    plain_launches = list(launched)
    out, lse = plan.run_with_lse(layer._buffers, *inputs)
    assert launched == 2 * plain_launches
    assert torch.equal(out, plain)
    assert_lse_close(lse, batch.expected_with_lse(layer)[1])
    into = torch.full_like(plain, torch.nan)
    plan.run_into(into, layer._buffers, *inputs)
    assert torch.equal(into, plain)
