"""Latent attention through b12x's real host code and compiler. Nothing of b12x's is launched."""

import pytest
import torch

import glowplug as gp
from glowplug.errors import NoBackendError
from tests.backends.b12x.conftest import capturing
from tests.backends.b12x.test_compiles import assert_built_for_sm120, nothing_compiles
from tests.latent import LatentBatch
from tests.support import assert_rows_close

MIXED = [(1, 300), (0, 20), (5, 70), (3, 2)]


def latent(heads=16, backend="b12x"):
    return gp.LatentAttention(heads, 512, 64, scale=0.05, device="cuda:0", backend=backend)


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ((16, 512, 64), {}, "it would take this layer"),
        ((16, 256, 64), {}, "a latent of 512 and a RoPE key of 64; they are 256 and 64"),
        ((16, 512, 64), {"kv_dtype": "fp8"}, "only with FP8 queries"),
        ((16, 512, 64), {"dtype": "float16"}, "needs bfloat16"),
        ((16, 512, 64), {"page_size": 8}, "page_size to be a multiple of 16"),
    ],
)
def test_a_refusal_gives_its_reason(sizes, options, reason, monkeypatch):
    monkeypatch.setenv("GLOWPLUG_B12X", "0")
    with pytest.raises(NoBackendError, match=reason):
        gp.select(gp.LatentAttentionSpec(*sizes, scale=0.1, **options), "sm120", "b12x")


@pytest.mark.dry_run_compiles
@pytest.mark.parametrize(
    ("heads", "max_tokens"), [(16, 1), pytest.param(20, 300, marks=pytest.mark.full)]
)
def test_nothing_compiles_after_warmup(record, heads, max_tokens):
    layer = latent(heads)
    gp.warm_up(layer, max_tokens=max_tokens, max_seq_len=2000)
    record.launches.clear()
    with nothing_compiles():
        for tokens in {1, min(3, max_tokens), max_tokens}:
            for length in tokens, 2000:
                out = layer(*LatentBatch.make(layer, [(tokens, length)]).inputs)
                assert out.shape == (tokens, heads, 512)
    assert_built_for_sm120(record)


@pytest.mark.dry_run_compiles
def test_unpinned_it_takes_only_warm_decode_in_a_graph(record):
    layer = latent(backend="auto")
    assert layer.backend == "b12x"
    gp.warm_up(layer, max_tokens=2, max_seqs=1, max_seq_len=2000)

    def runs_on_b12x(sequences):
        record.launches.clear()
        with nothing_compiles():
            layer(*LatentBatch.make(layer, sequences).inputs)
        return any(path is not None for _, path in record.launches)

    assert not runs_on_b12x([(1, 100)])
    with capturing():
        assert runs_on_b12x([(1, 100)])
        assert not runs_on_b12x([(2, 100)])
        assert not runs_on_b12x([(1, 100), (1, 100)])
        assert not runs_on_b12x([(1, 2100)])


@pytest.mark.dry_run_values
@pytest.mark.full
def test_b12x_is_handed_each_token_with_the_keys_that_it_sees(record, monkeypatch):
    """The batch takes three passes."""
    monkeypatch.setattr("glowplug.backends.b12x.latent_attention._MAX_PASS_TOKENS", 4)
    layer = latent()
    gp.warm_up(layer, max_tokens=11, max_seq_len=2000)
    batch = LatentBatch.make(layer, MIXED, padding=2)
    q, *others = batch.inputs
    strided = torch.stack([q, q], dim=1)[:, 0]
    assert_rows_close(layer(strided, *others), batch.expected)
