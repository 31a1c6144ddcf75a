"""`LatentAttention` as a module, on the torch back end."""

import copy

import pytest
import torch

import glowplug as gp
from tests.latent import LatentBatch
from tests.support import BF16, FP8, assert_rows_close

SEQUENCES = [(1, 40), (7, 19), (0, 3), (3, 2), (1, 0)]


def latent(**options):
    return gp.LatentAttention(3, 24, 8, **{"scale": 0.3, "page_size": 4} | options)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"dtype": torch.float32}, 1e-5), ({}, 1e-2), ({"kv_dtype": FP8, "k_scale": 0.4}, 1e-2)],
)
def test_a_ragged_batch_matches_the_oracle(options, tolerance):
    layer = latent(**options)
    batch = LatentBatch.make(layer, SEQUENCES, padding=2)
    out = layer(*batch.inputs)
    assert out.dtype == layer.dtype
    assert_rows_close(out, batch.expected, tolerance)


def test_the_write_skips_slots_outside_the_cache_and_saturates_fp8():
    layer = latent(kv_dtype=FP8, k_scale=0.5)
    cache = torch.zeros(2, 4, 32, dtype=FP8)
    latents = torch.tensor([1.0, 2.0, 3.0, 1000.0], dtype=BF16)[:, None].expand(4, 24)
    layer.write(latents, -latents[:, :8], cache, torch.tensor([5, -1, 8, 0]))
    expected = torch.zeros(8, 32)
    expected[5], expected[0] = 2, 448
    expected[:, 24:] *= -1
    assert torch.equal(cache.float().flatten(0, 1), expected)


def test_empty_calls_give_zeros():
    layer = latent()
    q, cache, table, lengths, starts = LatentBatch.make(layer, [(2, 5)]).inputs
    assert layer(q[:0], cache, table, lengths, starts).shape == (0, 3, 24)
    assert torch.equal(layer(q, cache[:0], table, lengths, starts), q.new_zeros(2, 3, 24))
    layer.write(q[:, 0, :24], q[:, 0, 24:], cache[:0], torch.arange(2))


def test_bad_arguments_name_their_cause():
    with pytest.raises(ValueError, match="k_scale applies only to an FP8 cache"):
        latent(k_scale=2.0)
    with pytest.raises(ValueError, match="scale"):
        latent(scale=float("nan"))
    layer = latent()
    q, cache, *metadata = LatentBatch.make(layer, [(2, 5)]).inputs
    with pytest.raises(ValueError, match=r"^q "):
        layer(q[..., :24], cache, *metadata)
    with pytest.raises(ValueError, match=r"^cache "):
        layer(q, cache[..., :24], *metadata)
    with pytest.raises(ValueError, match=r"^k_rope "):
        layer.write(q[:, 0, :24], q[:1, 0, 24:], cache, torch.arange(2))
    with pytest.raises(RuntimeError, match="no backward pass"):
        layer(q.requires_grad_(), cache, *metadata).sum().backward()


def test_its_scale_is_saved_and_reloaded_in_place():
    layer = latent(kv_dtype=FP8, k_scale=0.5)
    state, scale = copy.deepcopy(layer.state_dict()), layer.k_scale
    gp.WeightManager(layer).reload({"k_scale": torch.tensor(3.0)})
    assert scale == 3
    with pytest.raises(ValueError, match="k_scale"):
        gp.WeightManager(layer).reload({"k_scale": torch.tensor(-1.0)})
    layer.load_state_dict(state)
    assert (layer.k_scale is scale, scale) == (True, 0.5)
    assert layer.half().spec.kv_dtype == FP8
    assert latent().half().spec.kv_dtype == torch.float16


@pytest.mark.slow
def test_it_compiles_as_one_graph():
    layer = latent(kv_dtype=FP8, k_scale=0.5)
    q, cache, table, lengths, starts = LatentBatch.make(layer, [(2, 4)]).inputs

    def step(cache):
        layer.write(q[:, 0, :24], q[:, 1, 24:], cache, 4 * table[0, 0] + torch.arange(2, 4))
        return layer(q, cache, table, lengths, starts, 2)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(cache.clone()), step(cache))
