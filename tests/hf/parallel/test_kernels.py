"""On a given number of ranks, a token's logits have the same bits in any batch."""

import warnings

import pytest
import torch

import glowplug as gp
from glowplug.errors import UnsupportedWarning
from tests.hf.invariance.support import logits_of, ways_that_differ
from tests.hf.invariance.test_kernels import TorchSums
from tests.hf.parallel.support import saved
from tests.hf.support import padded
from tests.invariance import use_exact_tiles
from tests.parallel.support import interpret, on_ranks
from tests.support import INTERPRETING

pytestmark = [
    pytest.mark.kernel,
    pytest.mark.skipif(not INTERPRETING, reason="its ranks run the interpreter"),
]


def compare_ways(group, folder, options):
    interpret()
    use_exact_tiles(pytest.MonkeyPatch())
    warnings.simplefilter("error", UnsupportedWarning)
    options |= {"quantize": "fp8_channel", "backend": "triton", "batch_invariant": True}
    model = gp.hf.load(folder, group=group, device="cpu", **options)
    ids, mask = padded(15, 3).values()
    with TorchSums() as sums:
        by_way = {
            "in a batch": logits_of(model, ids, mask, [15]),
            "alone": logits_of(model, ids[1:, -3:], mask[1:, -3:], [2, 1]),
        }
    return ways_that_differ(by_way), sorted(sums.found), by_way["alone"]


@pytest.mark.parametrize(
    ("size", "family", "options"),
    [
        pytest.param(2, "llama", {}, marks=pytest.mark.slow),
        pytest.param(4, "qwen3_moe", {"expert_parallel": True}, marks=pytest.mark.full),
        pytest.param(4, "olmo2", {"ignore": "*.down_proj"}, marks=pytest.mark.full),
    ],
)
def test_logits_have_the_same_bits_in_any_batch(size, family, options, tmp_path):
    folder = saved(tmp_path, family, num_hidden_layers=1, vocab_size=97)
    results = on_ranks(size, compare_ways, folder, options, timeout=500)
    for ways, torchs_own_sums, logits in results:
        assert (ways, torchs_own_sums) == ([], [])
        assert torch.equal(logits, results[0][2])
