"""The fused blocks of a model that `gp.hf.load` has split, on real ranks."""

import gc

import pytest
import torch

import glowplug as gp
from glowplug.backends.triton.block.split import SplitTritonBlock
from glowplug.parallel.exchange import exchange_of
from glowplug.parallel.thresholds import Thresholds, set_thresholds
from tests.parallel.support import interpret, needs_interpreter, on_ranks, recorded_collectives

pytest.importorskip("transformers")

from tests.hf.parallel.support import saved
from tests.hf.support import error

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


def run_fused(group, folder, dtype, tolerance):
    interpret()
    options = {"device": "cpu", "dtype": dtype, "backend": "triton"}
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
        assert error(logits, expected) < tolerance
        assert prefill.count(collective) >= 2 * blocks
        # The others are those of the embedding and the head.
        assert decode.count("all_reduce") - 2 * blocks in (0, 1)
        assert len(decode) <= 2 * blocks + 2

    if group.rank() == 1:
        model.model.layers[1].register_forward_hook(lambda *_: None)
    logits, (prefill, _) = prefill_and_decode(model)
    assert error(logits, expected) < tolerance
    assert "all_to_all" not in prefill


@pytest.mark.kernel
@needs_interpreter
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
    # In float16, gpt-oss keeps its norms in float32, and so is not fused.
    precision = (torch.bfloat16, 5e-2) if family == "gpt_oss" else (torch.float16, 1e-2)
    on_ranks(2, run_fused, saved(tmp_path, family), *precision)


@torch.no_grad()
def change_one_rank(group, folder):
    interpret()
    options = {"device": "cpu", "dtype": torch.float16}
    ids, mask = IDS[:, :4].view(2, 2), torch.tensor([[0, 1], [1, 1]])
    expected = gp.hf.load(folder, backend="torch", **options)(ids, mask).logits[mask == 1]
    model = gp.hf.load(folder, group=group, backend="triton", **options)

    def step():
        with recorded_collectives(exchange_of(model)) as started:
            logits = model(ids, mask, past_key_values=gp.hf.PagedCache()).logits
        assert error(logits[mask == 1], expected) < 1e-2
        return [name for name, _ in started]

    # An unfused block sums the padded positions too.
    with model.model.layers[1].register_forward_hook(lambda *_: None) as hook:
        if group.rank() == 0:
            hook.remove()
        step()

    set_thresholds(group, Thresholds(sequence_parallel=2))
    assert "reduce_scatter" in step()
    # As when a back end has failed its check on one rank, after the ranks have compared.
    if group.rank() == 1:
        (plan,) = (each for each in gc.get_objects() if type(each) is SplitTritonBlock)
        plan.operand_layouts = "others"
    assert "reduce_scatter" not in step()
    with pytest.warns(gp.FallbackWarning, match="quantize activations differently"):
        assert "reduce_scatter" not in step()


@pytest.mark.slow
@pytest.mark.kernel
@needs_interpreter
def test_a_change_on_one_rank_leaves_all_in_step(tmp_path):
    on_ranks(2, change_one_rank, saved(tmp_path, "llama"), timeout=60)
