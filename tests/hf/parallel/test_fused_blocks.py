"""The fused blocks of a model that `gp.hf.load` has split, on real ranks and on meta tensors."""

import pytest
import torch

import glowplug as gp
from glowplug.parallel.exchange import exchange_of
from glowplug.parallel.thresholds import Thresholds, set_thresholds
from tests.parallel.support import fake_group, interpret, on_ranks, recorded_collectives

pytest.importorskip("transformers")

from tests.hf.parallel.support import saved
from tests.hf.support import error
from tests.hf.test_launch_counts import (
    launched,  # noqa: F401  (a fixture)
    launches_per_block,
    run_every_size,
    save_config,
)

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

IDS = torch.randint(3, 90, (1, 6), generator=torch.Generator().manual_seed(0))


def prefill_and_decode(model):
    """Return the logits of 5 tokens and then of one more, and the collectives of each step."""
    cache, logits, collectives = gp.hf.PagedCache(), [], []
    for ids in IDS.split(5, 1):
        with torch.no_grad(), recorded_collectives(exchange_of(model)) as started:
            logits.append(model(ids, past_key_values=cache).logits)
        collectives.append([name for name, _ in started])
    return torch.cat(logits, 1), collectives


def run_fused(group, folder):
    interpret()
    options = {"device": "cpu", "dtype": torch.float16, "backend": "triton"}
    with torch.no_grad():
        expected = gp.hf.load(folder, device="cpu", dtype=torch.float32, backend="torch")(
            IDS
        ).logits
    model = gp.hf.load(folder, group=group, **options)
    blocks = len(model.model.layers)
    assert len(model.glowplug_report.fused) == blocks, model.glowplug_report.unfused
    for thresholds, collective in (
        (Thresholds(), "all_reduce"),
        (Thresholds(sequence_parallel=2), "reduce_scatter"),
        (Thresholds(sequence_parallel=2, async_tp=2), "all_to_all"),
    ):
        set_thresholds(group, thresholds)
        logits, (prefill, decode) = prefill_and_decode(model)
        assert error(logits, expected) < 1e-2
        assert prefill.count(collective) >= 2 * blocks
        # The others are those of the embedding and the head.
        assert decode.count("all_reduce") - 2 * blocks in (0, 1)
        assert len(decode) <= 2 * blocks + 2

    if group.rank() == 1:
        model.model.layers[1].register_forward_hook(lambda *_: None)
    logits, (prefill, _) = prefill_and_decode(model)
    assert error(logits, expected) < 1e-2
    assert "all_to_all" not in prefill


@pytest.mark.kernel
@pytest.mark.parametrize(
    "family",
    [
        pytest.param("llama", marks=pytest.mark.slow),
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("gemma2", "qwen3_moe", "gpt_oss")
        ),
    ],
)
def test_every_way_to_communicate_matches_one_rank(family, tmp_path):
    on_ranks(2, run_fused, saved(tmp_path, family))


@pytest.mark.slow
def test_a_dense_block_takes_two_more_launches(tmp_path, launched):  # noqa: F811
    with gp.offline("rtx5090"):
        whole = launches_per_block("llama", tmp_path, launched)
        with fake_group(2) as group:
            split = launches_per_block("llama", tmp_path, launched, group=group)
    assert split - whole == {"sum_splits": 2}


@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        pytest.param("llama", "fp8_channel", marks=pytest.mark.slow),
        pytest.param("llama", "nvfp4", marks=pytest.mark.full),
        pytest.param("qwen3-moe", "fp8_block", marks=pytest.mark.full),
    ],
)
def test_the_config_lists_all_that_a_rank_launches(name, quantize, tmp_path, launched):  # noqa: F811
    folder = save_config(tmp_path, name, num_blocks=2)
    report = gp.warm_up(folder, target="sm120", dry_run=True, quantize=quantize, tp=4)
    listed = {binary for unit in report.units for binary in unit.binaries}
    with gp.offline("rtx5090"), fake_group(4, rank=3) as group:
        model = gp.hf.load(folder, device="meta", quantize=quantize, group=group)
        run_every_size(model)
        assert len(model.glowplug_report.fused) == 2
        own_report = gp.warm_up(model, dry_run=True)
    assert {binary.name for binary in launched} <= listed
    assert {binary for unit in own_report.units for binary in unit.binaries} == listed
