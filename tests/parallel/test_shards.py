"""Which part of a tensor a rank holds."""

import pytest
import torch

from glowplug.parallel.shards import Shard


@pytest.mark.parametrize(
    ("own_shape", "expected"),
    [
        ((8, 12), None),
        ((2, 12), (-2, slice(6, 8))),
        ((8, 3), (-1, slice(9, 12))),
        # Two parts for four ranks: the last two ranks hold the second.
        ((4, 12), (-2, slice(4, 8))),
    ],
)
def test_the_split_follows_from_the_shapes(own_shape, expected):
    shard = Shard(index=3, count=4)
    assert shard.locate("w", (8, 12), own_shape) == expected
    assert shard.take("w", torch.ones(8, 12), own_shape).shape == own_shape


@pytest.mark.parametrize("own_shape", [(4, 6), (8, 4), (3, 12), (16, 12), (0, 12), (96,)])
def test_an_uneven_split_is_refused(own_shape):
    with pytest.raises(ValueError, match=r"w must be .*4 ranks split into that, got \[8, 12\]"):
        Shard(index=3, count=4).locate("w", (8, 12), own_shape)
