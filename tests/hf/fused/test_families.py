"""Each family's features and loop against transformers' own forward, in plain torch."""

import copy

import pytest
import torch

import glowplug as gp
from glowplug.decoder.unfused import rms_norm
from glowplug.ops.block import NORMS, Norm
from tests.hf.fused.support import BLOCKS, CASES, prefill_and_decode, stock_model
from tests.hf.media import support as media
from tests.hf.support import error, padded, transformers
from tests.hf.test_generation import replays  # noqa: F401
from tests.support import assert_rows_close

FAMILIES = pytest.importorskip("glowplug.hf.fused.families", exc_type=ImportError).FAMILIES
pytestmark = pytest.mark.filterwarnings("error::glowplug.errors.UnsupportedWarning")


def test_every_family_has_a_case():
    tested = {model_type.removesuffix("_text") for model_type, _ in CASES.values()}
    tested |= {media.CASES[case][0] for case in media.FUSED_FAMILIES}
    assert tested == {family.folder for family in FAMILIES}


@pytest.mark.parametrize("case", CASES)
def test_a_family_gives_the_logits_of_stock_transformers(case, block_calls):
    stock = stock_model(case)
    model = gp.hf.convert(copy.deepcopy(stock), page_size=4)
    assert (model.glowplug_report.fused, model.glowplug_report.unfused) == (BLOCKS, {})
    assert_rows_close(prefill_and_decode(model), prefill_and_decode(stock), 1e-4)
    assert len(block_calls) == 2 * 3
    ids = torch.randint(2, 96, (1, 3))
    assert type(model.model(ids)) is type(stock.model(ids))


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.folder)
def test_a_familys_norm_rounds_as_its_kind_does(family):
    """In float32, which the test above uses, two of the kinds are the same."""
    module = getattr(getattr(transformers.models, family.folder), f"modeling_{family.folder}")
    name = family.class_path("RMSNorm").rpartition(".")[2]
    norm = getattr(module, name)(64, eps=1e-5).requires_grad_(False)
    norm.weight.normal_()
    norm, x = norm.bfloat16(), torch.randn(16, 64, dtype=torch.bfloat16)
    for kind in NORMS:
        share_equal = (rms_norm(x, Norm(norm.weight, kind, 1e-5)) == norm(x)).float().mean()
        assert (share_equal > 0.99) == (kind == family.norm)


@pytest.mark.parametrize("case", ["qwen3_moe", "gemma3", "phi3"])
def test_a_loaded_model_is_fused_unless_told_not_to_be(case, tmp_path, block_calls):
    stock = stock_model(case)
    stock.save_pretrained(tmp_path)
    expected = prefill_and_decode(stock)

    model = gp.hf.load(tmp_path, dtype=torch.float32, device="cpu", fuse=False)
    assert model.glowplug_report.unfused == dict.fromkeys(BLOCKS, "fuse=False was given")
    assert error(prefill_and_decode(model), expected) < 1e-4
    assert not block_calls

    model = gp.hf.load(tmp_path, dtype=torch.float32, device="cpu")
    assert model.glowplug_report.fused == BLOCKS
    assert error(prefill_and_decode(model), expected) < 1e-4
    assert block_calls


def test_generate_runs_the_fused_blocks(block_calls):
    stock, batch = stock_model("qwen3"), padded(7, 2, 4)
    model = gp.hf.convert(copy.deepcopy(stock))
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(**batch, **options), stock.generate(**batch, **options))
    assert len(block_calls) == 2 * 4


INPUTS = {
    "embeddings": lambda: {"inputs_embeds": torch.randn(2, 5, 64)},
    "strided embeddings": lambda: {"inputs_embeds": torch.randn(64, 5, 2).permute(2, 1, 0)},
    "one row of positions": lambda: {
        "input_ids": torch.randint(2, 96, (3, 4)),
        "position_ids": torch.arange(20, 24)[None],
    },
    "positions of each row": lambda: {
        **padded(5, 2),
        "position_ids": torch.tensor([[7, 8, 9, 10, 11], [0, 0, 0, 0, 1]]),
    },
    "packed sequences": lambda: {
        "input_ids": torch.randint(2, 96, (2, 5)),
        "position_ids": torch.tensor([[0, 1, 2, 0, 1], [0, 0, 1, 2, 3]]),
        "use_cache": False,
    },
}


@pytest.mark.parametrize("name", INPUTS)
def test_each_kind_of_input(name, block_calls):
    stock, inputs = stock_model("granite"), INPUTS[name]()
    model, before = gp.hf.convert(copy.deepcopy(stock)), copy.deepcopy(inputs)
    found, expected = model(**inputs).logits, stock(**inputs).logits
    is_token = inputs.get("attention_mask", torch.ones(found.shape[:2])).bool()
    assert_rows_close(found[is_token], expected[is_token], 1e-4)
    assert found.isfinite().all()
    assert len(block_calls) == 2
    torch.testing.assert_close(inputs, before, rtol=0, atol=0)


def test_graphs_are_captured_from_the_fused_blocks(block_calls, replays):  # noqa: F811
    stock, batch = stock_model("gemma3"), padded(5, 1, 2)
    model = gp.hf.convert(copy.deepcopy(stock), cache_tokens=256)
    gp.warm_up(model, cudagraph_capture_sizes=[4], max_seq_len=64)
    assert len(block_calls) == 2
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(**batch, **options), stock.generate(**batch, **options))
    assert replays == ["capture", 4, 4, 4]
