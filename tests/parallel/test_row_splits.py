"""A `RowSplit` says which rows a rank takes of a padded vocabulary, or of joined matrices."""

import pytest
import torch
from torch import nn

import glowplug as gp
from glowplug.formats import FORMATS
from glowplug.parallel.shards import RowSplit
from tests.support import BF16, uneven
from tests.weights.support import export

K = 128
# A split among 4 ranks, and the rows of the whole that each holds. None stands for padding.
SPLITS = {
    "vocabulary": (
        RowSplit((200,), (80,), (4,)),
        [range(80), range(80, 160), [*range(160, 200), *[None] * 40], [None] * 80],
    ),
    "qkv_proj": (
        RowSplit((192, 96, 96), (48, 48, 48), (4, 2, 2)),
        [
            [row for first in firsts for row in range(first, first + 48)]
            for firsts in [(0, 192, 288), (48, 192, 288), (96, 240, 336), (144, 240, 336)]
        ],
    ),
}


def pick(whole, rows):
    return torch.stack([whole[0] * 0 if row is None else whole[row] for row in rows])


def split_model(name, layer):
    layer.glowplug_row_split = SPLITS[name][0]
    return nn.ModuleDict({name: layer})


@pytest.mark.parametrize("name", SPLITS)
@pytest.mark.parametrize("form", FORMATS)
def test_a_linear_takes_its_rows_of_a_quantized_weight(name, form):
    split, rows_of_ranks = SPLITS[name]
    n = sum(split.whole_parts)
    whole, bias = gp.quantize(uneven(n, K, dtype=BF16), form), torch.randn(n, dtype=BF16)
    source = export(name, whole) | {f"{name}.bias": bias}
    for rank, rows in enumerate(rows_of_ranks):
        empty = torch.empty(len(rows), K, dtype=BF16, device="meta")
        model = split_model(name, gp.Linear(empty, empty[:, 0]))
        manager = gp.WeightManager(model, shard=(rank, 4))
        manager.load(source, "cpu")
        assert manager.reload(source).graphs_valid
        assert torch.equal(
            model[name].unpack()["weight"].dequantize(), pick(whole.dequantize(), rows)
        )
        assert torch.equal(model[name].bias, pick(bias, rows))


@pytest.mark.parametrize("name", SPLITS)
def test_a_plain_module_takes_its_rows(name):
    split, rows_of_ranks = SPLITS[name]
    whole = nn.Linear(K, sum(split.whole_parts))
    table = gp.quantize(whole.weight, "nvfp4")
    for rank, rows in enumerate(rows_of_ranks):
        model = split_model(name, nn.Linear(K, len(rows)))
        manager = gp.WeightManager(model, shard=(rank, 4))
        manager.reload(whole.state_dict(prefix=f"{name}."))
        manager.reload({key: tensor.clone() for key, tensor in model.state_dict().items()})
        assert torch.equal(model[name].weight, pick(whole.weight, rows))
        assert torch.equal(model[name].bias, pick(whole.bias, rows))
        manager.reload(export(name, table), partial=True)
        assert torch.equal(model[name].weight, pick(table.dequantize(), rows))


@pytest.mark.parametrize("make", [nn.Embedding, lambda n, k: gp.Linear(torch.ones(n, k))])
def test_what_does_not_fit_a_row_split_is_refused(make):
    model = split_model("vocabulary", make(80, K))
    # 4 ranks could split these rows evenly.
    with pytest.raises(ValueError, match="must have 200 rows, got 320"):
        gp.WeightManager(model, shard=(0, 4)).reload({"vocabulary.weight": torch.ones(320, K)})
    with pytest.raises(ValueError, match=r"vocabulary(.weight)? must .*\[200, 256\]"):
        gp.WeightManager(model, shard=(0, 4)).reload({"vocabulary.weight": torch.ones(200, 256)})
    with pytest.raises(ValueError, match="split into 4 pieces, and the manager has 1 shard"):
        gp.WeightManager(model).reload({"vocabulary.weight": torch.ones(200, K)})
